"""Correctness and timings on a real GPU. It needs torch, Triton, transformers and PEFT, and no network.

A plugin joins by shipping a `cases` module with `CASES` and, if it patches models, `PATCHING`.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor

from trainboost.files import write_whole
from trainboost.kit.backends import use_backend
from trainboost.testing.cases import DTYPES, Case, Maker, check_case
from trainboost.testing.models import Patching, lora_config, padded_batch, random_examples, tiny_model
from trainboost.testing.parity import assert_parity, gradients

Check = tuple[str, Callable[[], str]]

_FOUR_LAYERS_OF_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_bias": False,
    "mlp_bias": False,
}


def main(packages: Sequence[str], argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu-check", description="Check and time every kernel on this machine's GPU.")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on a CPU; its timings mean nothing")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names hold this text")
    parser.add_argument("--seconds", type=float, default=420, help="start no check after this long (default: 420)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    flags = parser.parse_args(argv)
    if not flags.dry_run and not torch.cuda.is_available():
        parser.exit(2, "gpu-check: torch sees no GPU. Add --dry-run to rehearse on the CPU.\n")
    modules = [import_module(f"{package}.cases") for package in packages]
    device = "cpu" if flags.dry_run else "cuda"
    checks = [(name, check) for name, check in _checks(modules, device) if flags.only in name]
    if not checks:
        parser.error(f"no check's name holds '{flags.only}'")
    machine = "Dry run under Triton's interpreter, with no GPU" if flags.dry_run else torch.cuda.get_device_name()
    print(f"{machine}; torch {torch.__version__}, Triton {import_module('triton').__version__}")

    deadline, results = time.monotonic() + flags.seconds, {}
    emulation = import_module("trainboost.testing.interpreter").interpreted() if flags.dry_run else nullcontext()
    with emulation, use_backend("triton"):  # forced, so that a fallback is a failure
        for name, check in checks:
            results[name] = _outcome(check) if time.monotonic() < deadline else "NOT RUN: out of time; use --only"
            print(f"{name:44} {results[name]}", flush=True)
    if flags.json:
        write_whole(flags.json, json.dumps({"machine": machine, "results": results}, indent=2))
    failed, unrun = (sum(text.startswith(word) for text in results.values()) for word in ("FAILED", "NOT RUN"))
    print(f"{len(results) - failed - unrun} checks held, {failed} did not, {unrun} not run")
    return 1 if failed or unrun else 0


def _outcome(check: Callable[[], str]) -> str:
    try:
        return check()
    except torch.OutOfMemoryError:
        return "NOT RUN: out of memory"
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"


def _checks(modules: Sequence[Any], device: str) -> Iterator[Check]:
    """Correctness first, in case time runs out."""
    cases = [case for module in modules for case in module.CASES]
    patchings = [module.PATCHING for module in modules if hasattr(module, "PATCHING")]
    for case in cases:
        yield f"check {case.name}", partial(_check_op, case, device)
    for family, lora in (("llama", True), ("gemma2", False)):
        yield f"check {family} {'LoRA' if lora else 'full'}", partial(_check_model, patchings, family, lora, device)
    yield "time a LoRA step", partial(_time_step, patchings, device)
    for case in cases:
        yield f"time {case.name}", partial(_time_op, case, device)


def _check_op(case: Case, device: str) -> str:
    # Each shape and dtype compiles afresh, so there is time for only a diagonal of the full grid.
    runs = list(zip(case.awkward_shapes[::-1], DTYPES, strict=False))
    runs = [*runs, (case.model_shape, torch.bfloat16)] if device == "cuda" else runs[-1:]
    errors = {dtype: check_case(case, shape, dtype, device) for shape, dtype in runs}
    return "error " + ", ".join(f"{error:.1e} in {str(dtype)[6:]}" for dtype, error in errors.items())


def _check_model(patchings: Sequence[Patching], family: str, lora: bool, device: str) -> str:
    def build() -> Any:
        model = tiny_model(family)
        return (get_peft_model(model, lora_config()) if lora else model).to(device)

    batch = {name: value.to(device) for name, value in padded_batch(random_examples(3, prefix=20)).items()}
    ours = build()
    readers = [patching(ours) for patching in patchings]
    assert_parity(gradients(ours, batch), gradients(build(), batch))
    records = [record for read in readers for record in read()]
    if idle := [str(record) for record in records if not record.active or record.fallbacks]:
        raise AssertionError("; ".join(idle))
    return f"every gradient equals stock's; ran {', '.join(record.name for record in records)}"


def _time_step(patchings: Sequence[Patching], device: str) -> str:
    shape, tokens = (_FOUR_LAYERS_OF_8B, 4096) if device == "cuda" else ({"num_hidden_layers": 1}, 4)
    with torch.device(device):
        model = get_peft_model(tiny_model(dtype=torch.bfloat16, **shape), lora_config(r=16))
        ids = torch.randint(model.config.vocab_size, (1, tokens))
    step = partial(gradients, model, {"input_ids": ids, "labels": ids, "use_cache": False}, autocast=torch.bfloat16)
    stock = _measure(step, device)
    for patching in patchings:
        patching(model)
    return f"stock {stock}; ours {_measure(step, device)}"


def _time_op(case: Case, device: str) -> str:
    inputs = case.inputs(
        Maker(torch.bfloat16, device), *(case.model_shape if device == "cuda" else case.awkward_shapes[0])
    )
    compiled = torch.compile(case.eager, dynamic=False, backend="inductor" if device == "cuda" else "eager")
    rivals = {"eager": case.eager, "torch.compile": compiled}
    if case.peer is not None and find_spec("liger_kernel"):
        rivals["Liger"] = case.peer
    timings = [f"ours {_measure(_both_ways(case.op, inputs), device)}"]
    for name, function in rivals.items():
        try:
            timings.append(f"{name} {_measure(_both_ways(function, inputs), device)}")
        except Exception as error:  # a rival's failure is not ours
            timings.append(f"{name} raised {type(error).__name__}")
    torch.compiler.reset()
    return "; ".join(timings)


def _both_ways(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], object]:
    leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    upstream: list[Tensor] = []

    def run() -> object:
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        upstream[:] = upstream or [torch.randn_like(out) for out in outputs]
        return torch.autograd.grad(outputs, leaves, upstream)

    return run


def _measure(run: Callable[[], object], device: str) -> str:
    """The median time of forward and backward, and their memory above what was held before."""
    run()
    if device == "cpu":
        return "ran"
    torch.cuda.reset_peak_memory_stats()
    held, times = torch.cuda.memory_allocated(), []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(4):
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 4)
    return f"{statistics.median(times):.3f} ms, {(torch.cuda.max_memory_allocated() - held) >> 20} MiB"
