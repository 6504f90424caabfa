"""The names under which plugins declare what they provide, and what they do to memory."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import product

from trainboost import AccelerationPlugin


class Capability(StrEnum):
    """For a plugin's `provides` and `conflicts`."""

    QUANTIZED_WEIGHTS = "quantized_weights"
    STREAMED_WEIGHTS = "streamed_weights"
    """Weights stay on disk. Its provider takes the option `memory_budget`."""
    ACTIVATION_BUDGET = "activation_budget"
    """Activations stay within a budget. Its provider takes the option `activation_budget`."""
    CPU_BFLOAT16 = "cpu_bfloat16"
    """On a CPU without bfloat16 instructions, the kit's `matmul` takes the products that torch would emulate."""
    UNPADDING = "unpadding"
    TOKEN_BUDGET_BATCHES = "token_budget_batches"
    """It chooses the batches, which then depend on the number of ranks."""
    SEVERAL_RANKS = "several_ranks"
    SHARDED_WEIGHTS = "sharded_weights"
    PIPELINE_STAGES = "pipeline_stages"
    """The model then only computes the loss of given labels, and can't generate."""
    EXPERT_PARALLELISM = "expert_parallelism"
    TENSOR_PARALLELISM = "tensor_parallelism"


class Workload(StrEnum):
    """What a method asks of a stack beyond supervised tuning. A plugin lists those it can't serve in `conflicts`."""

    SEQUENCE_LOSS = "sequence_loss"
    """The trainer computes its own loss from whole rows' log-probabilities or rewards, and collates its own batches."""
    ROLLOUTS = "rollouts"
    """Each rank generates from prompts of its own."""
    CLASSIFICATION = "classification"
    """The model has a classifier in place of its LM head."""
    OTHER_MODELS = "other_models"
    """A teacher or a reward model is held beside the one that trains."""


class MemoryEffect(StrEnum):
    """For a plugin's `memory_effects`."""

    LEAN_LAYERS = "lean_layers"
    """Norms, gated MLPs and LoRA keep only their inputs for backward."""
    LEAN_ATTENTION = "lean_attention"
    """Attention keeps no mask, and no copy of its keys for each head."""
    LEAN_EXPERTS = "lean_experts"
    """Experts keep no gathered inputs, and build no adapted weight."""
    CHUNKED_HEAD = "chunked_head"
    """The loss holds `FUSED_HEAD_BYTES` of logits at a time."""
    SHARDED_STATE = "sharded_state"
    """Each rank holds an equal share of the weights, gradients and optimizer state."""
    WEIGHTS_ON_DISK = "weights_on_disk"
    """The weights are read from disk as they are needed, and every layer is recomputed in backward."""
    SHARED_PREFIXES = "shared_prefixes"
    """A prefix that several rows have is computed and saved once."""
    MERGED_PASSES = "merged_passes"
    """A step's microbatches run together, in passes as large as `models.pass_size` allows."""
    GRAPH_POOL = "graph_pool"
    """On a GPU, captured graphs hold the activations of the largest pass in a pool of their own."""


def is_provided(capability: str, plugins: Iterable[AccelerationPlugin]) -> bool:
    return any(capability in plugin.provides for plugin in plugins)


def find_obstacle(workloads: Iterable[str], plugins: Iterable[AccelerationPlugin]) -> str | None:
    """Why these plugins can't serve a job with these workloads, with the cure."""
    reasons = (plugin.conflicts.get(workload) for plugin, workload in product(plugins, workloads))
    return next(filter(None, reasons), None)


RANKS_MANIFEST = "distributed.json"
"""Marks a checkpoint that only a plugin with `SEVERAL_RANKS` can resume. Its key `ranks` says how many saved it."""
