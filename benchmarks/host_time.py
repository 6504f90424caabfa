"""Launches, waits and host time of a LoRA step, which bound a small model's speed on a fast GPU.

    python -m trainboost_devtools.pretend_gpu --triton stub benchmarks/host_time.py

The tensors are tiny and Triton's launches compute nothing, so the time is Python's and the dispatcher's. An ATen op
costs here what its CPU kernel costs, and a Triton launch leaves out the driver. Run it on an idle machine.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools import pretend_gpu
from trainboost_kit.testing.models import lora_config, tiny_model

_DEPTHS = (1, 5)
_ROUNDS = 40
_SIZES: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


@cache
def build_step(contender: str, layers: int) -> Callable[[], None]:
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=layers, attention_bias=False, mlp_bias=False, **_SIZES)
    if contender == "Liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    model = get_peft_model(model, lora_config(r=2)).cuda()
    framework = AccelerationFramework.from_defaults(model.config) if contender == "trainboost" else None
    if framework:
        framework.augmentation(model)
    trained = [each for each in model.parameters() if each.requires_grad]
    tokens, mask = torch.randint(2, 100, (2, 3)).cuda(), torch.tensor([[1, 1, 1], [1, 1, 0]]).cuda()
    labels = tokens.masked_fill(mask == 0, -100)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        for each in trained:
            each.grad = None

    # Stubbed kernels leave zeros, which the unpadding's comparison of whole models would refuse.
    with mock.patch("trainboost_padding_free.patches.checks.near", return_value=True):
        for _ in range(3):
            step()
    if framework:
        ran = {name for plugin in framework.report().values() for name, each in plugin.patches.items() if each.active}
        assert {"rms_norm", "lora", "lm_head", "unpadding"} <= ran, framework.report()
    return step


def _time(contender: str) -> list[float]:
    seconds = []
    for layers in _DEPTHS:
        step, start = build_step(contender, layers), time.process_time()
        step()
        seconds.append(time.process_time() - start)
    return seconds


def _count(contender: str) -> tuple[list[int], int]:
    launches = []
    for layers in _DEPTHS:
        step = build_step(contender, layers)
        with pretend_gpu.counting() as counts:
            step()
        launches.append(counts.launches)
    return launches, len(counts.waits)


def _layer_and_rest(shallow: float, deep: float) -> tuple[float, float]:
    layer = (deep - shallow) / (_DEPTHS[1] - _DEPTHS[0])
    return layer, shallow - _DEPTHS[0] * layer


def main() -> None:
    if not pretend_gpu.is_installed():
        sys.exit(__doc__)
    torch.set_num_threads(1)  # a second thread's spinning would count, and most against stock's many ops
    contenders = ["stock", *(["Liger"] if find_spec("liger_kernel") else []), "trainboost"]
    # A process each, since Liger changes transformers itself.
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for name in contenders}
    # Interleaved, and the best of many, so that other work on the machine counts least.
    rounds = [{name: workers[name].submit(_time, name).result() for name in contenders} for _ in range(_ROUNDS)]
    print("| | Launches a layer | Host ms a layer | Host ms for the rest | Waits a step |\n|---|---|---|---|---|")
    for name in contenders:
        launches, waits = workers[name].submit(_count, name).result()
        layer, rest = _layer_and_rest(
            *(1000 * min(times) for times in zip(*(each[name] for each in rounds), strict=True))
        )
        print(f"| {name} | {_layer_and_rest(*launches)[0]:.0f} | {layer:.2f} | {rest:.2f} | {waits} |")


if __name__ == "__main__":
    main()
