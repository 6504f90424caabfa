"""The fork server imports this. Nothing here may run a backward pass, whose threads would not survive a fork."""

import gc
from contextlib import suppress
from importlib import import_module

from trainboost_devtools.pretend_gpu.installing import install

_LIBRARIES = (
    "torch",
    "transformers.models.llama.modeling_llama",
    "peft",
    "bitsandbytes",
    "trl.trainer.sft_trainer",
    "pytest",
)

install()
gc.disable()
for name in _LIBRARIES:
    with suppress(ImportError):
        import_module(name)
gc.freeze()  # a fork's collections would otherwise walk these objects, and so copy their pages
gc.enable()
