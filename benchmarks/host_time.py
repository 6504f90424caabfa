"""Launches, waits and host time of a LoRA step, which bound a small model's speed on a fast GPU.

    python -m trainboost_devtools.pretend_gpu --triton stub benchmarks/host_time.py

The tensors are tiny and Triton's launches compute nothing, so the time is Python's and the dispatcher's. An ATen op
costs here what its CPU kernel costs, and a Triton launch or a graph's replay leaves out the driver. Every
contender runs the same model on the same padded batch, forward and backward. Run it on an idle machine.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from itertools import product
from typing import Any
from unittest import mock

import torch
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools import pretend_gpu
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.kernels.tape import forget_tapes
from trainboost_kit.outputs.readers import Readers
from trainboost_kit.testing.models import lora_config, tiny_model

_DEPTHS = (1, 5)
_WHOLE_DEPTH = 16
_ROUNDS = 40
_SIZES: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_NEW_LENGTH, _GRAPHS = "trainboost, at a new length", "trainboost, replayed"
_IN_A_TRAINER = "trainboost, replayed, under a trainer's own loss"
_EAGER_PLUGINS: dict[str, Any] = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
_PLUGINS = dict.fromkeys(("trainboost", _NEW_LENGTH), _EAGER_PLUGINS)
_PLUGINS[_GRAPHS] = _PLUGINS[_IN_A_TRAINER] = {**_EAGER_PLUGINS, "cuda_graphs": {"when": "always"}}


@cache
def build_step(contender: str, layers: int) -> Callable[[], None]:
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=layers, attention_bias=False, mlp_bias=False, **_SIZES)
    if contender == "Liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    model = get_peft_model(model, lora_config(r=2)).cuda()
    framework = AccelerationFramework({"plugins": {"training": _PLUGINS[contender]}}) if contender in _PLUGINS else None
    if framework:
        framework.augmentation(model)
    trained = [each for each in model.parameters() if each.requires_grad]
    tokens, mask = torch.randint(2, 100, (2, 3)).cuda(), torch.tensor([[1, 1, 1], [1, 1, 0]]).cuda()
    labels = tokens.masked_fill(mask == 0, -100)

    def step() -> None:
        # As `prepare` tells the model in a stock `compute_loss`: only the loss is read, so no lazy outputs are made.
        caller = Readers.of(causal_lm(model)).trusting({}) if contender == _IN_A_TRAINER else nullcontext()
        with caller, torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        for each in trained:
            each.grad = None

    # Stubbed kernels leave zeros, which the unpadding's comparison of whole models would refuse.
    with mock.patch("trainboost_padding_free.patches.checks.near", return_value=True):
        for _ in range(6):
            tokens.copy_(torch.randint(2, 100, tokens.shape))  # a graph is trusted only after a second batch
            labels.copy_(tokens.masked_fill(mask == 0, -100))
            step()
    if framework:
        ran = {name for plugin in framework.report().values() for name, each in plugin.patches.items() if each.active}
        assert {"rms_norm", "lora", "lm_head", "unpadding"} <= ran, framework.report()
    return step


def _time(contender: str, layers: int) -> float:
    step = build_step(contender, layers)
    if contender == _NEW_LENGTH:  # the first layers then record their launches, as for each new number of tokens
        forget_tapes()
    start = pretend_gpu.host_time(time.process_time)
    step()
    return 1000 * (pretend_gpu.host_time(time.process_time) - start)


def _count(contender: str, layers: int) -> tuple[int, int]:
    step = build_step(contender, layers)
    with pretend_gpu.counting() as counts:
        step()
    is_replayed = contender in (_GRAPHS, _IN_A_TRAINER)
    assert counts.replays == (2 if is_replayed else 0), "forward and backward must each be one replay"
    return counts.launches, len(counts.waits)


def _layer_and_rest(shallow: float, deep: float) -> tuple[float, float]:
    layer = (deep - shallow) / (_DEPTHS[1] - _DEPTHS[0])
    return layer, shallow - _DEPTHS[0] * layer


def main() -> None:
    if not pretend_gpu.is_installed():
        sys.exit(__doc__)
    torch.set_num_threads(1)  # a second thread's spinning would count, and most against stock's many ops
    eager = ["stock", *(["Liger"] if find_spec("liger_kernel") else []), "trainboost"]
    whole = [*eager, _NEW_LENGTH, *([_GRAPHS, _IN_A_TRAINER] if find_spec("trainboost_cuda_graphs") else [])]
    jobs = [*product(eager, _DEPTHS), *product(whole, [_WHOLE_DEPTH])]
    # A process each, since Liger changes transformers itself.
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for name in whole}
    # Interleaved, and the best of many, so that other work on the machine counts least.
    rounds = [{job: workers[job[0]].submit(_time, *job).result() for job in jobs} for _ in range(_ROUNDS)]
    times = {job: min(each[job] for each in rounds) for job in jobs}
    counts = {job: workers[job[0]].submit(_count, *job).result() for job in jobs}

    print("| | Launches a layer | Host ms a layer | Against stock | Host ms for the rest | Waits a step |")
    print("|---|---|---|---|---|---|")
    split = {name: _layer_and_rest(*(times[name, depth] for depth in _DEPTHS)) for name in eager}
    for name, (layer, rest) in split.items():
        launches, waits = zip(*(counts[name, depth] for depth in _DEPTHS), strict=True)
        cells = f"{layer:.2f} | {layer / split['stock'][0]:.2f}x | {rest:.2f} | {waits[-1]}"
        print(f"| {name} | {_layer_and_rest(*launches)[0]:.0f} | {cells} |")

    print(
        f"\n| {_WHOLE_DEPTH} layers and the head | Launches | Host ms | Against stock | Waits |\n|---|---|---|---|---|"
    )
    for name in whole:
        step, (launched, waited) = times[name, _WHOLE_DEPTH], counts[name, _WHOLE_DEPTH]
        print(f"| {name} | {launched} | {step:.1f} | {step / times['stock', _WHOLE_DEPTH]:.3f}x | {waited} |")


if __name__ == "__main__":
    main()
