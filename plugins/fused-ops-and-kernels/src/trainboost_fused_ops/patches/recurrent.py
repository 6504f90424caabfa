"""Recurrent and convolutional layers mix tokens in module-level functions. Each layer runs its own forward, with those
names bound to ours.
"""

import logging
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary
from transformers.activations import ACT2FN

from trainboost import PatchRecord
from trainboost_fused_ops.ops.convolution import causal_convolution
from trainboost_fused_ops.ops.rms_norm import rms_norm
from trainboost_fused_ops.ops.scan import scan
from trainboost_fused_ops.patches.libraries import faster_of
from trainboost_kit.compat.rebinding import globals_used_by, rebind_all
from trainboost_kit.contracts.recurrent import KEYWORD, NOTHING, PREVIOUS, Segments, mark_as_taking_segments
from trainboost_kit.kernels.tensors import cast, widen
from trainboost_kit.patching.patches import LeaveStock, Patch
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in
from trainboost_kit.patching.threads import PerThread, in_this_thread

_MIXES_TOKENS = re.compile(r".*(causal_conv1d|delta_rule|delta_attention|scan|state_update|mamba_inner).*")
_CACHES = ("cache", "cache_params", "past_key_values")
_L2_EPS = 1e-6
_PACKED = WeakIdKeyDictionary()


class _RunningLayer:
    segments = PerThread[Segments | None](None)
    """Those that it was given, for the functions that its forward calls."""


_LAYER = _RunningLayer()


class RecurrentPatch(Patch):
    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return bool(_mixing_functions(type(module)))

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        kind: Any = type(module)
        self._forward = _forward_of(kind)
        mark_as_taking_segments(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in _CACHES) or any(hasattr(each, "layers") for each in args):
            return self.stock(*args, **kwargs)  # generating, on transformers' own cache
        return self.forward(*args, **kwargs)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        segments = _given_segments(kwargs.pop(KEYWORD, None), kwargs.pop("cu_seq_lens_q", None))
        if segments is not None:
            segments.readers.add(id(self.module))
        self.record.count()
        with in_this_thread(_LAYER, "segments", segments):
            return self._forward(self.module, *args, **kwargs)


def _given_segments(given: Segments | Tensor | None, bounds: Tensor | None) -> Segments | None:
    """Segments of an unpadded batch, or of a collator's packed rows, which the first layer reads from the device."""
    tensor = bounds if given is None else given
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor not in _PACKED:
        values = tensor.cpu().numpy()
        starts = values[:-1] if given is None else np.flatnonzero(np.diff(values, prepend=values[:, :1] - 1))
        lengths = np.diff(starts, append=values[-1] if given is None else values.size)
        _PACKED[tensor] = Segments.of_lengths(lengths[lengths > 0])
    return _PACKED[tensor]


def _segments(rows: int, length: int) -> Segments:
    return _LAYER.segments or Segments.of_rows(rows, length)


def _with_states(segments: Segments, op: Callable[..., tuple[Tensor, Tensor]], *inputs: Any, option: bool) -> Tensor:
    """Runs a scan or a convolution. In a rollout, it takes its initial states from `segments`, and leaves its last."""
    carried = segments.carried
    out, states = op(*inputs, carried.popleft() if carried and segments.initial else None, segments, option)
    if carried is not None:
        carried.append(states)
    return out


def _convolve(
    stock: Any, conv: Any, x: Tensor, cache: None, layer: int, activation: str | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if kwargs.get("dilation", 1) != 1:
        if _LAYER.segments is not None:
            raise LeaveStock("its convolution is dilated")
        return stock(conv, x, cache, layer, activation, *args, **kwargs)
    (rows, _, length), has_silu = x.shape, activation in ("silu", "swish")
    inputs = x.mT.flatten(0, 1), conv.weight.squeeze(1), conv.bias
    out = (
        _with_states(_segments(rows, length), causal_convolution, *inputs, option=has_silu)
        .unflatten(0, (rows, length))
        .mT
    )
    return out if has_silu or activation is None else ACT2FN[activation](out)


def _delta_rule(
    stock: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    segments, width = _segments(*key.shape[:2]), key.shape[-1]

    def ours(*inputs: Tensor) -> Tensor:
        q, k, *others = (each.flatten(0, 1) for each in inputs)
        if kwargs.get("use_qk_l2norm_in_kernel"):  # a vector's length is its RMS times the root of its width
            weights = _l2_norm_weights(width, q.device)
            q, k = (rms_norm(x, w, _L2_EPS / width, dtype=x.dtype) for x, w in zip((q, k), weights, strict=True))
        else:
            q = q * width**-0.5
        return _with_states(segments, scan, q, k, *others, option=True).view(value.shape)

    def theirs(*inputs: Tensor) -> Tensor:
        packing = {} if _LAYER.segments is None else {"cu_seqlens": segments.bounds(key.device)}
        return stock(*inputs[:3], g=inputs[3], beta=inputs[4], **kwargs | packing)[0]

    return faster_of(ours, theirs, "fla", segments, query, key, value, g, beta), None


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _l2_norm_weights(width: int, device: torch.device) -> list[Tensor]:
    return [torch.full((width,), width**power, dtype=torch.float32, device=device) for power in (-1, -0.5)]


def _mamba_scan(
    stock: Any, mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **kwargs: Any
) -> Tensor:
    segments = _segments(*x.shape[:2])

    def ours(x: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
        steps = functional.softplus(widen(dt.flatten(0, 1)) + mixer.dt_bias)
        steps = steps if segments.initial else steps.clamp(*mixer.time_step_limit)  # stock's decoding has no limit
        query, key = (each.flatten(0, 1).unflatten(1, (mixer.n_groups, -1)) for each in (c, b))
        value, g = x.flatten(0, 1).unflatten(1, (mixer.num_heads, -1)), -widen(mixer.A_log).exp() * steps
        out = _with_states(segments, scan, query, key, value, g, steps, option=False)
        return torch.addcmul(out, value, cast(mixer.D, out.dtype)[:, None]).view(x.shape)

    def theirs(*inputs: Tensor) -> Tensor:
        packing = {} if _LAYER.segments is None else {KEYWORD: segments.numbers(x.device)[None]}
        return stock(mixer, *inputs, None, **kwargs | packing)

    return faster_of(ours, theirs, "mamba_ssm", segments, x, b, c, dt)


def _run_by_run(stock: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any) -> Any:
    """For a recurrence that we have no kernel for. Stock's takes each run of tokens, from the state before it."""
    if (segments := _LAYER.segments) is None:
        return stock(query, key, value, g=g, beta=beta, **kwargs)

    def run(initial: Tensor | None, segments: Segments, unused: bool) -> tuple[Tensor, Tensor]:
        runs, outs, state = segments.runs(len(segments.previous)), [], None
        slots = dict(enumerate(() if initial is None else initial.split(1)))
        parts = (each.flatten(0, 1)[None].split(runs[:, 1].tolist(), 1) for each in (query, key, value, g, beta))
        for (source, target), *inputs in zip(runs[:, 2:].tolist(), *parts, strict=True):
            states = {"initial_state": state if source == PREVIOUS else slots.get(source), "output_final_state": True}
            out, state = stock(*inputs[:3], g=inputs[3], beta=inputs[4], **kwargs | states)
            slots |= {} if target == NOTHING else {target: state}
            outs.append(out)
        kept = [slots[segments.initial + index] for index in range(len(segments.kept))]
        return torch.cat(outs, 1).view(value.shape), torch.cat(kept) if kept else value[:0]

    return _with_states(segments, run, option=False), None


def _skip_fused_layer(stock: Any, *args: Any, **kwargs: Any) -> None:
    """Returning None makes the layer run its steps separately. The fused one would skip its projections' adapters."""


def _convolution_probe() -> tuple[list[Any], dict[str, Any]]:
    return [nn.Conv1d(6, 6, 3, groups=6), random_tensor(2, 6, 5), None, 0], {"activation": "silu"}


def _delta_rule_probe() -> tuple[list[Any], dict[str, Any]]:
    g, beta = torch.rand(2, 2, 5, 2)
    return [*(random_tensor(2, 5, 2, 4) for _ in range(3))], {"g": -g, "beta": beta, "use_qk_l2norm_in_kernel": True}


def _mamba_probe() -> tuple[list[Any], dict[str, Any]]:
    sizes = {
        "num_heads": 4,
        "head_dim": 3,
        "intermediate_size": 12,
        "n_groups": 2,
        "ssm_state_size": 5,
        "chunk_size": 4,
    }
    numbers = {name: torch.randn(4) for name in ("A_log", "D", "dt_bias")}
    mixer = SimpleNamespace(**sizes, **numbers, time_step_limit=(0.2, 1.5))
    return [mixer, *(random_tensor(2, 5, width) for width in (12, 10, 10, 4)), None], {}


# For each of transformers' functions: ours, and the arguments on which the two must agree.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[[], tuple[list[Any], dict[str, Any]]] | None]] = {
    "causal_conv1d_forward": (_convolve, _convolution_probe),
    "torch_chunk_gated_delta_rule": (_delta_rule, _delta_rule_probe),
    "chunk_kimi_delta_attention": (_run_by_run, None),
    "mamba2_scan_forward": (_mamba_scan, _mamba_probe),
    "mamba2_split_conv1d_scan_combined": (_skip_fused_layer, None),
}
_ONLY_WITH_A_CACHE = {"torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention"}


def _mixing_functions(kind: Any) -> dict[str, Any]:
    used = globals_used_by(kind.forward)
    return {name: each for name, each in used.items() if _MIXES_TOKENS.fullmatch(name) and callable(each)}


@cache
def _forward_of(kind: Any) -> Callable[..., Any]:
    stocks = {name: each for name, each in _mixing_functions(kind).items() if name not in _ONLY_WITH_A_CACHE}
    if unknown := sorted(stocks.keys() - _FUNCTIONS.keys()):
        raise LeaveStock(f"there is no kernel for its {unknown[0]}")
    with probing():
        for name, stock in stocks.items():
            if not _agrees(stand_in(stock) if isinstance(stock, nn.Module) else stock, *_FUNCTIONS[name]):
                raise LeaveStock(f"its {name} gives other results than our kernel")
        return rebind_all(kind.forward, {name: partial(_FUNCTIONS[name][0], each) for name, each in stocks.items()})


def _agrees(stock: Callable[..., Any], ours: Callable[..., Any], make_call: Callable[[], Any] | None) -> bool:
    if make_call is None:
        return True
    args, kwargs = make_call()

    def run(function: Callable[..., Any]) -> Tensor:
        out = function(*args, **kwargs)
        return (out[0] if isinstance(out, tuple) else out).flatten(1)

    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # transformers would warn that the model's layers are slow
    try:
        leaves = [each for each in args if isinstance(each, Tensor)]
        return agree(partial(run, stock), partial(run, partial(ours, stock)), leaves)
    finally:
        logging.disable(before)
