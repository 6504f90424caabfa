"""The fork server imports this. Nothing here may run a backward pass, whose threads would not survive a fork."""

from contextlib import suppress
from importlib import import_module

from trainboost_devtools.pretend_gpu.installing import install

install()
for name in ("torch", "transformers.models.llama.modeling_llama", "peft", "bitsandbytes", "trl.trainer.sft_trainer"):
    with suppress(ImportError):
        import_module(name)
