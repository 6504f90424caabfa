"""Gathers what `save_pretrained` needs for one ordinary model or adapter."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainboost_distributed.patches.shards import read_buffers
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.contracts.head import causal_lm


@contextmanager
def whole_state_dict(specs: ShardSpecs, folder: Path) -> Iterator[dict[str, Tensor]]:
    """Rank 0 gets it, and the others an empty one. Its tensors are mapped from files, so they needn't fit in memory."""
    model, state, is_writer = causal_lm(specs.model), {}, dist.get_rank() == 0
    # PEFT saves frozen embeddings too, if they were adapted or resized.
    ends = specs.within(*filter(None, (model.get_input_embeddings(), model.get_output_embeddings())))
    specs.reshard()
    with ExitStack() as stack:
        if is_writer:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".gathering-", dir=folder)))
            state = read_buffers(specs.model)
        for number, spec in enumerate(specs):
            if model is specs.model or spec.is_trained or spec in ends:
                whole = specs.gather(spec)
                if is_writer and model is specs.model:
                    save_file({"": whole}, scratch / str(number))
                    whole = load_file(scratch / str(number))[""]
                state |= dict.fromkeys(spec.locations if is_writer else (), whole)
        yield state
