"""Commands for `trainboost`. They import torch only once their flags are found good."""
