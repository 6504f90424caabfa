"""Logs how many tokens each expert got. The counts leave their device only when the trainer logs."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.host.files import write_atomic
from trainboost_moe.patches.experts import ExpertsState, states_of

FILE_NAME = "expert_load.jsonl"


class LoadLog(TrainerCallback):
    def __init__(self, ep_degree: int) -> None:
        self._ep_degree = ep_degree
        self._layers: dict[str, ExpertsState] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, model: Model, **kwargs: Any
    ) -> None:
        """Drops what an earlier run logged past the step that this one starts from."""
        self._layers = states_of(causal_lm(model))
        self._take_counts()
        path = Path(args.output_dir, FILE_NAME)
        if state.is_world_process_zero and path.exists():
            lines = path.read_text().splitlines(keepends=True)
            write_atomic(path, "".join(line for line in lines if 0 < _step_of(line) <= state.global_step))

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        logs: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        counts = self._take_counts() if "loss" in logs or "train_loss" in logs else None
        if "loss" in logs and not counts and any(layer.record.active for layer in self._layers.values()):
            message = f"Compiled experts don't count their tokens, so {FILE_NAME} is not written."
            warnings.warn(message, stacklevel=1)
        if counts and self._ep_degree > 1:
            counts = self._of_all_ranks(counts)
        if not counts or not state.is_world_process_zero:
            return
        imbalance = max(max(layer) * len(layer) / max(1, sum(layer)) for layer in counts.values())
        logs["expert_imbalance"] = state.log_history[-1]["expert_imbalance"] = imbalance
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        with Path(args.output_dir, FILE_NAME).open("a") as file:
            file.write(json.dumps({"step": state.global_step, "tokens": counts}) + "\n")

    def _take_counts(self) -> dict[str, list[int]]:
        counts = {name: layer.load.diff().tolist() for name, layer in self._layers.items() if layer.load is not None}
        for layer in self._layers.values():
            layer.load = None
        return counts

    def _of_all_ranks(self, own: dict[str, list[int]]) -> dict[str, list[int]]:
        """Each run of `ep_degree` ranks holds all the experts, in order."""
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, own)
        copies = len(ranks) // self._ep_degree
        return {name: torch.tensor([each[name] for each in ranks]).view(copies, -1).sum(0).tolist() for name in own}


def _step_of(line: str) -> int:
    """The step of a logged line, or 0 if a crash cut the line short."""
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else 0
    except (ValueError, KeyError, TypeError):
        return 0
