"""`trainboost verify`: takes one stock step and one accelerated step from the same start, and compares them."""

import gc
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback

from trainboost import ConfigurationError, Report
from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job
from trainboost_cli.job.loading import for_one_process
from trainboost_cli.methods import load_method
from trainboost_cli.run.building import build_trainer
from trainboost_kit.contracts.head import Model
from trainboost_kit.host.progress import phase
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR, TOLERANCE, relative_errors

_FLOAT32 = {"dtype": "float32", "bf16": False, "fp16": False, "tf32": None}
# One step that changes no weight. Clipping at a huge norm only undoes float16's loss scale.
_ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.0, "max_grad_norm": 1e30, "warmup_steps": 0}
_IN_PROCESS = dict.fromkeys(("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"), False)


@dataclass
class _Step:
    loss: float
    gradients: dict[str, Tensor]
    report: Report


class _KeepGradients(TrainerCallback):
    gradients: dict[str, Tensor]

    def on_pre_optimizer_step(self, *args: Any, model: Model, **kwargs: Any) -> None:
        named = model.named_parameters()
        self.gradients = {name: p.grad.to("cpu", copy=True) for name, p in named if p.grad is not None}


class _Completions:
    """Records the completions of the first run, and replays them in the others."""

    def __init__(self) -> None:
        self._outputs: list[Tensor] = []

    def attach(self, model: Model) -> None:
        recorded, stock = iter(list(self._outputs)), model.generate

        def generate(*args: Any, **kwargs: Any) -> Tensor:
            if (output := next(recorded, None)) is None:
                self._outputs.append(output := stock(*args, **kwargs))
            torch.manual_seed(0)  # the trainer now shuffles the rows, and only one run has drawn random numbers
            return output

        model.generate = generate


def varied_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """The job's own rewards may all be equal at first, and would then leave no gradient to compare."""
    return [sum(ids) % 17 / 16 for ids in completion_ids]


def compare(values: Mapping[str, Any], batches: int | None) -> bool:
    """Print the comparison, and say whether it passed."""
    values = for_one_process(values, keeps_batches=True)  # a bad file fails here, before the stock run
    method = load_method(values["method"])
    batches = batches or (values["gradient_accumulation_steps"] if method.generates else 2)
    values = {**values, **_ONE_STEP, **LEAVE_NO_TRACE, "gradient_accumulation_steps": batches}
    values |= _IN_PROCESS | _with_varied_reward(values)
    step = partial(_step, _Completions() if method.generates else None)
    is_narrow = values["bf16"] or values["fp16"] or values["dtype"] not in (None, "float32")
    exact = step("stock in float32", {**values, **_FLOAT32}, is_stock=True)
    stock = step("stock", values, is_stock=True) if is_narrow else exact
    ours = step("accelerated", values if is_narrow else {**values, **_FLOAT32})

    errors = relative_errors(ours.gradients, exact.gradients)
    bound = TOLERANCE
    if is_narrow:  # rounding alone exceeds the tolerance, so stock's own error sets the scale
        stock_error = max(relative_errors(stock.gradients, exact.gradients).values())
        if stock_error == float("inf"):
            raise ConfigurationError("Stock's own gradients overflow in this precision. Verify with --dtype float32.")
        bound = max(bound, STOCK_ERROR_FACTOR * stock_error)
    loss_error = abs(ours.loss - exact.loss) / max(abs(exact.loss), method.least_loss)
    ranked = sorted(errors.items(), key=lambda item: -item[1])
    differing = [name for name, error in ranked if not error <= bound]

    print(f"\n{ours.report}\n")
    print(f"Loss: stock {stock.loss:.6f}, accelerated {ours.loss:.6f}")
    basis = f"{STOCK_ERROR_FACTOR} times stock's own error against float32" if bound > TOLERANCE else "in float32"
    print(f"Gradients: {len(errors)} tensors compared, with dropout off. Allowed error: {bound:.1e} ({basis}).")
    if method.generates:
        print("Both runs trained on the completions that stock generated.")
    for name, error in ranked[: 5 if differing else 1]:
        print(f"  {error:.1e}  {name}")
    if not any(record.active for plugin in ours.report.values() for record in plugin.patches.values()):
        print("FAILED: no patch ran, so nothing was verified. The report above says why.")
    elif differing or not loss_error <= bound:
        print(
            f"FAILED: {len(differing)} gradients differ from stock's, and the loss by {loss_error:.1e}. "
            "Switch patches off in an --accel file to find the cause, or train with --accel none."
        )
    else:
        print("OK: the accelerated run learns what stock learns.")
        return True
    return False


def _with_varied_reward(values: Mapping[str, Any]) -> dict[str, Any]:
    if "reward_funcs" not in values:
        return {}
    weights = values["reward_weights"] and [*values["reward_weights"], 1.0]
    return {"reward_funcs": [*(values["reward_funcs"] or ()), f"{__name__}.varied_reward"], "reward_weights": weights}


def _step(completions: _Completions | None, title: str, values: Mapping[str, Any], is_stock: bool = False) -> _Step:
    print(f"Running {title}...", flush=True)
    gc.collect()  # the last run's model, which trainers hold in reference cycles
    with tempfile.TemporaryDirectory() as folder:
        trainer, framework = build_trainer(make_job(values, output_dir=folder), dense_twin=is_stock)
        _randomize_adapters(trainer.model)
        if completions:
            completions.attach(trainer.model)
        if trainer.accelerator.scaler is not None:  # one step has no time to back off from the usual 65,536
            trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=1024)
        keeper = _KeepGradients()
        trainer.add_callback(keeper)
        trainer.remove_callback(PrinterCallback)
        with phase("Taking a step"):
            loss = trainer.train().training_loss
    return _Step(loss, keeper.gradients, framework.report() if framework else Report())


def _randomize_adapters(model: Model) -> None:
    """Randomise LoRA's B, since a zero B leaves A no gradient. Turn dropout off too: the runs' masks may differ."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name and parameter.requires_grad and not parameter.any():
                parameter.copy_(0.01 * torch.randn(parameter.shape, generator=generator))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith(("dropout", "jitter_noise")) and isinstance(value, float):
                setattr(module, name, 0.0)
