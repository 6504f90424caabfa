"""Where a training step's time goes. Takes a job's flags, as `trainboost train` does."""

import sys
import tempfile
import time
from collections import Counter
from typing import Any
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile, record_function
from transformers import TrainerCallback

from trainboost.kit.native import NativeLibrary
from trainboost_cli.bench import bench_parser, split_settings
from trainboost_cli.flags import read_flags
from trainboost_cli.job import LEAVE_NO_TRACE, make_job, read_values
from trainboost_cli.loading import build_trainer, for_one_process

# The adapters' products run in our own kernels, so these are the base weights'.
_BASE_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"}


class _Profiled(TrainerCallback):
    """Everything after the untimed steps, the trainer's own work included."""

    def __init__(self, untimed: int) -> None:
        self.profiler = profile(activities=[ProfilerActivity.CPU])
        self.seconds, self._start, self._untimed = 0.0, 0.0, untimed

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        if state.global_step == self._untimed:
            self.profiler.start()
            self._start = time.perf_counter()
        elif state.global_step == state.max_steps:
            self.seconds = time.perf_counter() - self._start
            self.profiler.stop()


def main(argv: list[str]) -> None:
    settings, trl_flags = read_flags(bench_parser(), argv)
    race, call = split_settings(settings), NativeLibrary.call

    def named_call(library: NativeLibrary, function: str, *args: Any) -> int:
        with record_function(f"native {function}"):
            return call(library, function, *args)

    with tempfile.TemporaryDirectory() as folder, patch.object(NativeLibrary, "call", named_call):
        values = for_one_process(read_values(settings, trl_flags))
        steps = race["untimed"] + race["steps"]
        trainer, _ = build_trainer(make_job(values, **LEAVE_NO_TRACE, max_steps=steps, output_dir=folder))
        trainer.add_callback(profiled := _Profiled(race["untimed"]))
        trainer.train()
    parts: Counter[str] = Counter()
    for event in profiled.profiler.key_averages():
        parts["base products" if event.key in _BASE_PRODUCTS else event.key] += event.self_cpu_time_total / 1e6
    parts["Python outside any op"] = profiled.seconds - parts.total()  # type: ignore[assignment]
    print(f"{profiled.seconds / race['steps']:.2f} s a step")
    for name, seconds in parts.most_common(24):
        print(f"{seconds / profiled.seconds:6.1%}  {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
