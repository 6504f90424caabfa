"""Data parallelism with whole copies: torch's DDP, over the ranks that hold the same part of the model."""

from collections.abc import Collection
from copy import deepcopy

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from trainboost import PatchRecord
from trainboost_distributed.layout import DdpOptions, as_dtype
from trainboost_distributed.ranks import Group
from trainboost_kit.compat.torch import exclude_from_ddp
from trainboost_kit.compat.transformers import set_attention_name
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.structure import has_experts


def replicate(
    model: Model, trainer: Trainer, group: Group, options: DdpOptions, ignored: Collection[str], record: PatchRecord
) -> DistributedDataParallel:
    """The trainer's own `ddp_` arguments hold, unless the section sets the same thing."""
    arguments = trainer.accelerator.ddp_handler.to_kwargs()
    if trainer.args.ddp_find_unused_parameters is None and not may_skip_parameters(model):
        arguments["find_unused_parameters"] = False  # the trainer's default searches the graph at every step
    if "bucket_cap_mb" in options.model_fields_set:
        arguments["bucket_cap_mb"] = options.bucket_cap_mb
    # Every rank has read the same packed weights, and neither gloo nor NCCL can send their 16-bit integers.
    packed = [name for name, weight in model.named_parameters() if not weight.is_floating_point()]
    exclude_from_ddp(model, [*ignored, *packed])
    wrapped = DistributedDataParallel(model, process_group=group, **arguments)
    dtype = as_dtype(options.reduce_dtype)

    def average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        record.calls += 1
        gradients = bucket.buffer()
        sent = gradients.div_(group.size()).to(dtype or gradients.dtype)
        arrived = dist.all_reduce(sent, group=group, async_op=True).get_future()
        return arrived.then(lambda done: gradients.copy_(done.value()[0]))

    wrapped.register_comm_hook(None, average)
    record.patched = [""]
    return wrapped


def may_skip_parameters(model: Model) -> bool:
    """False only if a copy on the meta device shows that a forward pass reaches all of them, whatever the batch."""
    inner = causal_lm(model)
    config = deepcopy(inner.config)
    has_branches = has_experts(config) or config.get_text_config() is not config
    if has_branches or vars(config).get("layerdrop") or len(getattr(model, "peft_config", ())) > 1:
        return True
    try:
        set_attention_name(config, "eager")
        with torch.device("meta"), torch.enable_grad():
            skeleton = type(inner)(config)
            tokens = torch.zeros(1, 4, dtype=torch.long)
            mask = torch.zeros(1, 1, 4, 4)  # ready-made, since making one reads values
            logits = skeleton(input_ids=tokens, attention_mask=mask, use_cache=False).logits
            torch.autograd.grad(logits.sum(), list(skeleton.parameters()))  # it raises for one that is unused
    except Exception:
        return True
    return inner._modules.keys() != skeleton._modules.keys()  # a host may have added a head of its own
