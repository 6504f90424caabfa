"""Between GGUF files and transformers' configs, tensors and tokenizers, in both directions."""

import transformers
from packaging.version import Version

from trainboost import MissingPackageError

if Version(transformers.__version__).release < (5, 27):
    raise MissingPackageError("GGUF files need transformers 5.27 or later. Run: pip install --upgrade transformers")
