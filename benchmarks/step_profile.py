"""Where a CPU step's time goes. Takes a job's flags. It uses timers, since torch's profiler slows the Python down."""

import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from transformers import TrainerCallback

from trainboost_cli.commands.bench import bench_parser, split_settings
from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
from trainboost_cli.job.flags import read_flags
from trainboost_cli.job.loading import for_one_process
from trainboost_cli.run.building import build_trainer
from trainboost_kit.compat.torch import onednn_linear
from trainboost_kit.kernels.cpu import bfloat16_method
from trainboost_kit.kernels.native import NativeLibrary
from trainboost_kit.kernels.tape import Recorder

# The adapters' products run in our own kernels, so torch's are the base weights'.
_BASE_PRODUCTS = [(owner, name) for owner in (torch, torch.Tensor) for name in ("mm", "addmm")]
_BASE_PRODUCTS += [(torch.Tensor, "addmm_"), (onednn_linear().default, "_op"), (onednn_linear().binary, "_op")]
_OTHERS = "Python, torch's other ops and the trainer"
_PARTS = {  # by a pattern for the names of their functions
    "products with the base weights": "product",
    "LoRA's products, with the gated activation": "^(lora|gated)_(?!norm)",
    "attention": "^attention",
    "norms, RoPE and the loss": "norm|rope|score",
    "our other kernels": f"^(?!{_OTHERS})",
    _OTHERS: "",
}


class _Timers(TrainerCallback):
    """Everything after the untimed steps, the trainer's own work included."""

    def __init__(self, untimed: int) -> None:
        self.parts: defaultdict[str, float] = defaultdict(float)
        self.seconds, self._start, self._latest, self._untimed = 0.0, 0.0, 0.0, untimed

    def timed(self, function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._latest = start = time.perf_counter()
            result = function(*args, **kwargs)
            if self._latest == start:  # a tape's recorder calls it again from inside, and its own time is Python's
                self.parts[name or args[1]] += time.perf_counter() - start
            return result

        return call

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        if state.global_step == self._untimed:
            self.parts.clear()
            self._start = time.perf_counter()
        self.seconds = time.perf_counter() - self._start


def _install(timers: _Timers, patches: ExitStack) -> None:
    timed, add = {}, Recorder.add
    for owner, name in _BASE_PRODUCTS:
        product = getattr(owner, name)
        timed[product] = patches.enter_context(patch.object(owner, name, timers.timed(product, "torch's products")))
    patches.enter_context(patch.object(NativeLibrary, "call", timers.timed(NativeLibrary.call)))

    def add_timed(recorder: Recorder, function: Any, *others: Any) -> Any:
        """torch hands a recorder its own `torch.mm`, whatever that name is bound to."""
        return add(recorder, timed.get(function, function), *others)

    patches.enter_context(patch.object(Recorder, "add", add_timed))


def _print_shares(shares: dict[str, float]) -> None:
    for part, pattern in _PARTS.items():
        found = {name: shares.pop(name) for name in sorted(shares) if re.search(pattern, name)}
        if found:
            details = ", ".join(f"{name} {share:.1%}" for name, share in found.items() if name != part)
            print(f"{sum(found.values()):6.1%}  {part}" + (details and f": {details}"))


def main(argv: list[str]) -> None:
    settings, trl_flags = read_flags(bench_parser(), argv)
    race = split_settings(settings)
    timers = _Timers(race["untimed"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        values = for_one_process(read_values(settings, trl_flags))
        steps = race["untimed"] + race["steps"]
        trainer, _ = build_trainer(make_job(values, **LEAVE_NO_TRACE, max_steps=steps, output_dir=folder))
        _install(timers, patches)
        trainer.add_callback(timers)
        trainer.train()
    timers.parts[_OTHERS] = timers.seconds - sum(timers.parts.values())
    precision = f"bfloat16 ({bfloat16_method()})" if trainer.args.bf16 else trainer.model.dtype
    print(f"{timers.seconds / race['steps']:.2f} s a step, in {precision}")
    _print_shares({name: seconds / timers.seconds for name, seconds in timers.parts.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
