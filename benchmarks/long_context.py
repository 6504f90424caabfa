"""Speed against the activation budget, on one long row."""

import json
import time
from pathlib import Path
from typing import Any

from chart import draw_curve
from running import MODEL, OUTPUT

_TOKENS, _SHARES = 8192, (0.6, 0.3, 0.12)
_KERNELS: dict[str, Any] = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}


def race_budgets(folder: Path) -> None:
    from transformers import AutoTokenizer

    from trainboost import keep_freed_memory
    from trainboost_devtools.budgets import estimate_for
    from trainboost_kit.models.footprint import Footprint, Step
    from trainboost_kit.models.step_memory import StepMemory

    keep_freed_memory()
    ids = AutoTokenizer.from_pretrained(MODEL)((folder / "wikitext2-valid.txt").read_text()[: 8 * _TOKENS]).input_ids
    ids, model = ids[:_TOKENS], _model()
    estimate, footprint = estimate_for(model, 1, _TOKENS, _KERNELS), Footprint.of_model(model.get_base_model())
    memory = StepMemory(footprint, Step(1, _TOKENS, accumulates=True, is_on_cpu=True))
    _measure(ids)  # so that no timed step faults its memory in
    results = {"keeping everything": _measure(ids), "checkpointing": _measure(ids, is_checkpointed=True)}
    for budget in (*(int(share * results["keeping everything"]["bytes"]) for share in _SHARES), estimate.least):
        found = _measure(ids, budget)
        results[f"{budget / 1e9:.2f} GB"] = {**found, "computed": memory.peak(estimate.peak(budget))}
    for name, each in results.items():
        each["speed"] = results["checkpointing"]["seconds"] / each["seconds"]
        plan = f", plan {each['computed'] / (each['bytes'] + each['held']) - 1:+.1%}" if "computed" in each else ""
        print(
            f"{name}: {each['bytes'] / 1e9:.3f} GB, {each['seconds']:.1f} s, {each['speed']:.2f}x{plan}, {each['ran']}"
        )
    (OUTPUT / "long-context.json").write_text(json.dumps(results))
    points = {name: (each["bytes"] / 1e9, each["speed"]) for name, each in results.items()}
    (OUTPUT / "long-context.svg").write_text(draw_curve(points, apart="checkpointing"))


def _model() -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def _measure(ids: list[int], budget: int | None = None, is_checkpointed: bool = False) -> dict[str, Any]:
    """One forward and backward, timed while its tensors are counted."""
    import torch

    from trainboost import AccelerationFramework
    from trainboost_devtools.tensor_memory import activation_peak
    from trainboost_kit.testing.models import enable_checkpointing

    model, found = _model(), dict[str, Any]()
    if is_checkpointed:
        enable_checkpointing(model)
    section = {"long_context": {"activation_budget": f"{budget}B"}} if budget else {}
    (framework := AccelerationFramework({"plugins": {"training": _KERNELS | section}})).augmentation(model)

    def step(length: int = len(ids)) -> None:
        start, row = time.perf_counter(), torch.tensor([ids[:length]])
        model(input_ids=row, labels=row, use_cache=False).loss.backward()
        found["seconds"] = time.perf_counter() - start

    found["bytes"] = activation_peak(model, step, warm_up=lambda: step(32))
    patches = framework.report()["LongContextPlugin"].patches if budget else {}
    held = sum(each.nbytes * (1 + each.requires_grad) for each in model.parameters())
    return {**found, "held": held, "ran": {name: each.calls for name, each in patches.items()}}
