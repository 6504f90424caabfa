"""Whether the host can run ahead of the GPU: a step's waits, and a layer in a CUDA graph."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainboost_devtools import pretend_gpu
from trainboost_devtools.gpu_check.hosting import strictly
from trainboost_devtools.gpu_check.plan import CheckSettings
from trainboost_devtools.gpu_check.results import Result, verdict
from trainboost_devtools.gpu_check.whole_models import Variant
from trainboost_kit.testing.cases import relative_error

_MOST_WAITS = 3
_REPLAY_TOLERANCE = 2.0**-7  # atomic sums may come in another order, and so round differently


def check_waits(settings: CheckSettings, family: str) -> Result:
    variant = Variant(settings, family)
    if settings.device == "cuda" and not _waits(torch.ones((), device="cuda").item):
        return Result("NOT RUN", "this build of torch doesn't report waits")
    with strictly() as problems:
        model, framework = variant.ours()
        step = partial(variant.gradients, model, variant.precision, variant.batch())
        step()  # first-use checks may wait
        if settings.device == "cpu":
            return Result("passed", "rehearsed; only a GPU has waits to count")
        waits = _waits(step)
    if len(waits) > _MOST_WAITS:
        problems.append(f"a step may wait at most {_MOST_WAITS} times")
    places = f" ({', '.join(dict.fromkeys(waits))})" if waits else ""
    return verdict(f"waits in a step: {len(waits)}{places}", problems + variant.slow_paths(framework))


def _waits(run: Callable[[], object]) -> list[str]:
    """The source line of each wait for the device."""
    if pretend_gpu.is_installed():
        with pretend_gpu.counting() as counts:
            run()
        return [Path(wait.where).name for wait in counts.waits]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "a synchronizing" in str(each.message)]


def check_capture(settings: CheckSettings, family: str) -> Result:
    variant, errors = Variant(settings, family), []

    def capture(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        errors.append(_replay_error(layer, args, kwargs, variant))

    with strictly() as problems:
        model, framework = variant.ours()
        variant.gradients(model, variant.precision)
        # From inside a step, since that is where a layer gets its arguments and its attention.
        model.get_base_model().model.layers[0].register_forward_pre_hook(capture, with_kwargs=True)
        variant.gradients(model, variant.precision)
    if not errors[0] <= _REPLAY_TOLERANCE:
        problems.append("the replay differs from an eager run")
    text = f"a layer's forward and backward replay on new values within {errors[0]:.1e}"
    return verdict(
        "rehearsed with no graph" if settings.device == "cpu" else text, problems + variant.slow_paths(framework)
    )


def _replay_error(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Variant) -> float:
    hidden, upstream = torch.randn_like(args[0]).requires_grad_(), torch.randn_like(args[0])
    leaves = [hidden, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]

    def run() -> list[Tensor]:
        with torch.autocast(variant.settings.device, dtype=variant.precision, cache_enabled=False):
            out = layer.forward(hidden, *args[1:], **kwargs)
        with torch.autocast(variant.settings.device, enabled=False):
            return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    if variant.settings.device == "cpu":
        replayed = run()
    else:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            replayed = run()
        hidden.data.normal_()
        upstream.normal_()
        graph.replay()
    errors = [relative_error(ours, eager) for ours, eager in zip(replayed, run(), strict=True)]
    return float(torch.tensor(errors).max())  # Python's `max` would drop a NaN
