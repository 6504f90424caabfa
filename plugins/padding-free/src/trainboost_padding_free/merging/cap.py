"""The cap on a merged pass: fixed before the first step, the same on every rank, and recorded in checkpoints."""

import warnings
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.contracts.head import causal_lm, fused_head, trainer_forward
from trainboost_kit.contracts.placement import placement_of
from trainboost_kit.contracts.recomputation import stated_budget
from trainboost_kit.contracts.trainers import frozen_models, trl_method
from trainboost_kit.host.memory import usable_memory
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.optimizer_memory import OptimizerMemory, measure_optimizer
from trainboost_kit.models.pass_size import PassLimits, sizes_up_to
from trainboost_kit.models.structure import decoder_layers

if TYPE_CHECKING:
    from transformers import Trainer

_VERSION = 1
_NO_ROOM = "memory has no room for a larger pass"
_EFFECT = "It learns the same, but for rounding and dropout's masks."
_BEGAN_UNMERGED = "the run began without merging, and a resume keeps to that"


class MergedPasses(TrainerCallback):
    """Checkpoints keep the caps under this callback's name. A trainer that restores callbacks warns if it has none."""


class PassCap(TrainerCallback):
    """Make one on every rank, since they agree on the cap. `effects` are all the plugins' `memory_effects`."""

    def __init__(self, trainer: "Trainer", effects: Collection[str]) -> None:
        self._trainer, self._effects = trainer, frozenset(effects)
        self.training = 0
        """The most tokens in a pass."""
        self.reason = self.evaluation_reason = ""
        """Why a cap is 0, if it is."""
        for callback in (self, MergedPasses()):
            trainer.remove_callback(type(callback))
            trainer.add_callback(callback)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if state.stateful_callbacks.get(MergedPasses.__name__, {}).get("version", _VERSION) != _VERSION:
            warnings.warn(f"A later trainboost recorded this run's cap, so it gets a new one. {_EFFECT}", stacklevel=1)
        elif state.global_step and "training" not in self._record:
            self._record.update(training=0, evaluation=0)
        recorded = self._record.setdefault("training", None)
        if args.gradient_accumulation_steps == 1:  # a resume in smaller microbatches may then choose its own
            self.training, self.reason = 0, "a step has one microbatch"
            return
        self.training, self.reason = _least_on_any_rank(args, self._choose(recorded, is_training=True))
        if recorded and self.training < recorded:
            warnings.warn(
                f"This run merged microbatches into passes of up to {recorded:,} tokens, and now only "
                f"{self.training:,} fit. {_EFFECT}",
                stacklevel=1,
            )
        self._record["training"] = self.training

    def evaluation(self) -> int:
        """The cap of the evaluation that is about to start. Call it on every rank."""
        own = self._choose(self._record.get("evaluation"), is_training=False)
        tokens, self.evaluation_reason = _least_on_any_rank(self._trainer.args, own)
        if tokens:
            self._record["evaluation"] = tokens
        return tokens

    def lower(self, failed_tokens: int) -> None:
        """Make the cap at most half of a pass that failed."""
        self._record["training"] = self.training = sizes_up_to(min(self.training, failed_tokens // 2))[0]
        self.reason = _NO_ROOM

    @property
    def _record(self) -> dict[str, Any]:
        """Part of the trainer's state, which it saves in each checkpoint and reads back on a resume."""
        states, name = self._trainer.state.stateful_callbacks, MergedPasses.__name__
        if states.get(name, {}).get("version") != _VERSION:
            states[name] = {"version": _VERSION}
        return states[name]

    def _choose(self, recorded: int | None, is_training: bool) -> tuple[int, str]:
        """A recorded cap stays while it fits, since another would draw other dropout masks and round differently."""
        if recorded == 0:
            return 0, _BEGAN_UNMERGED
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):  # it builds a model's skeleton
                limits = self._limits(is_training)
            # With less margin, so that the cap doesn't follow every change in what is free.
            return recorded if recorded and limits.fits(recorded, margin=0.5) else limits.largest(), _NO_ROOM
        except Exception as error:
            return 0, f"the model's memory can't be estimated ({type(error).__name__}: {error})"

    @cached_property
    def _footprints(self) -> list[Footprint]:
        """The model's, and then its teachers'."""
        trainer = self._trainer
        teachers = frozen_models(trainer) if trl_method(trainer.args) == "distillation" else []
        return [Footprint.of_model(each) for each in (causal_lm(trainer.model), *teachers)]

    def _limits(self, is_training: bool) -> PassLimits:
        trainer, args, model = self._trainer, self._trainer.args, causal_lm(self._trainer.model)
        (footprint, *teachers), placement = self._footprints, placement_of(model)
        trained = [each for each in trainer.model.parameters() if each.requires_grad and is_training]
        footprint.trained = sum(each.numel() for each in trained)  # a script may have frozen or unfrozen some
        is_on_cpu, has_scores = args.device.type == "cpu", trainer_forward(model) is not None
        optimizer = measure_optimizer(args, ((each.shape, each.dtype) for each in trained), is_on_cpu)
        if getattr(trainer.optimizer, "state", None):  # as after a resume, so it is no longer among what is free
            optimizer = OptimizerMemory(0, optimizer.scratch)
        is_fused = has_fused_head(model) and (is_training or has_scores)
        # Not the model's own flag, which is also set if `every_n_layers` leaves some layers out.
        recomputes = all(getattr(each, "gradient_checkpointing", False) for each in decoder_layers(model).values())
        step = Step(
            rows=1,
            length=1,
            weight_size=model.dtype.itemsize,
            product_size=2 if args.bf16 or args.fp16 else model.dtype.itemsize,
            optimizer=optimizer,
            accumulates=True,
            effects=self._effects if is_fused else self._effects - {MemoryEffect.CHUNKED_HEAD},
            needs_logits=args.label_smoothing_factor > 0 or not (is_fused or has_scores),
            # An evaluation holds less than a step that recomputes every layer.
            checkpointing=recomputes or not is_training or MemoryEffect.WEIGHTS_ON_DISK in self._effects,
            packed_bits=4 if getattr(model, "is_quantized", False) else None,
            shards=placement.shards,
            replicas=args.world_size // placement.shards,
            has_frozen_pass=trl_method(args) not in (None, "sft", "reward"),
            is_on_cpu=is_on_cpu,
        )
        devices = {args.device, *(each.device for each in model.parameters() if each.device.type == args.device.type)}
        room = placement.room() if placement.room else min(map(usable_memory, devices))
        return PassLimits(footprint, step, room, stated_budget(model), teachers, placement.batches)


def most_on_any_rank(trainer: "Trainer", counts: list[int]) -> list[int]:
    """The largest of the ranks' values for each count. Call it on every rank."""
    if trainer.args.world_size == 1:
        return counts
    most = torch.tensor(counts, device=trainer.args.device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.tolist()


def _least_on_any_rank(args: TrainingArguments, own: tuple[int, str]) -> tuple[int, str]:
    """The smallest of the ranks' caps, with its reason."""
    caps = [own] * args.world_size
    if args.world_size > 1:
        dist.all_gather_object(caps, own)
    return min(caps)


def has_fused_head(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return fused_head(model) is not None and (type(head) is nn.Linear or hasattr(head, "weight_format"))
