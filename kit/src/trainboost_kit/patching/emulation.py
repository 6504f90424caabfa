"""Keeps stock code off the 16-bit products that torch emulates on a CPU, up to 90 times slower than float32.

Every product, whether of `linear`, `einsum`, a convolution or attention, ends in one of a few CPU kernels. Each of
those gets a gate, which sends the call to `matmul` or to float32 if it comes from a scope of ours, or from the backward
of a node that was made in one. Any other call runs torch's kernel, so a second model in the process stays stock.

The gates lie below autograd, autocast, dispatch modes and tensor subclasses. So a graph saves what stock's would,
wherever it is recomputed, and no other op pays for them, as all would under a `TorchFunctionMode`.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost.report import PatchRecord
from trainboost_kit.compat.autograd import next_node_number, running_node_number
from trainboost_kit.compat.torch import current_backward_id, without_torch_function
from trainboost_kit.kernels import few_rows
from trainboost_kit.kernels.tensors import is_emulated, matmul, product_dtype, without_autocast_on

_OPS = (
    *("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out", "baddbmm", "baddbmm.out", "baddbmm_"),
    *("convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
)
_LARGE_MATRIX = 1 << 18  # elements; a batch of such matrices is never widened as a whole
_FEW_ROWS = 4  # for these, `matmul` takes longer to convert the weight than torch takes to emulate the product
_LIBRARY = torch.library.Library("aten", "IMPL")
_INSTALLING = threading.Lock()


class _Scope(threading.local):
    def __init__(self) -> None:
        self.owner: int | None = None
        """The id of what opened this thread's outermost scope. After Ctrl-C, that model's next call closes it."""
        self.first_node = 0
        self.nodes: deque[range] = deque(maxlen=4096)
        """The numbers of the autograd nodes that recent scopes made, in order."""
        self.recomputing: tuple[int, int] | None = None
        """The backward pass and the node that last made nodes of their own."""

    def open(self, owner: object) -> None:
        if self.owner is None:
            self.owner, self.first_node = id(owner), next_node_number()

    def close(self, owner: object) -> None:
        if self.owner == id(owner):
            self.owner = None
            if made := range(self.first_node, next_node_number()):
                self.nodes.append(made)
                self.recomputing = None

    def covers_this_call(self) -> bool:
        if self.owner is not None:
            return True
        if (node := running_node_number()) is None:
            return False
        is_ours = node in next((each for each in reversed(self.nodes) if each.start <= node), ())
        if is_ours and torch.is_grad_enabled():
            self._add_recomputed((current_backward_id(), node))
        return is_ours

    def _add_recomputed(self, running: tuple[int, int]) -> None:
        """A reentrant checkpoint will run the node that this call has made. One range holds all those of a layer."""
        start = self.nodes.pop().start if running == self.recomputing else next_node_number() - 1
        self.nodes.append(range(start, next_node_number()))
        self.recomputing = running


_SCOPE = _Scope()


@contextmanager
def avoid_emulation() -> Iterator[None]:
    """A scope for whatever this thread runs in the block."""
    install_gates()
    _SCOPE.open(token := object())
    try:
        yield
    finally:
        _SCOPE.close(token)


class ScopeHooks:
    """Makes each call of a module a scope. `record` counts the calls in which that matters."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        self.record = record
        module.register_forward_pre_hook(self, prepend=True)
        module.register_forward_hook(self._after, always_call=True)

    @classmethod
    def add(cls, module: nn.Module, record: PatchRecord) -> None:
        hooks = next((each for each in module._forward_pre_hooks.values() if isinstance(each, cls)), None)
        (hooks or cls(module, record)).record = record

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        _SCOPE.open(module)  # in any dtype, since accelerate turns autocast on inside the outermost forward
        weight = next(filter(Tensor.is_floating_point, module.parameters()), None)
        if weight is not None and is_emulated(product_dtype(weight), weight.device):
            install_gates()
            self.record.count()

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            _SCOPE.close(module)


def install_gates() -> None:
    """On first need, so that a process that multiplies only float32 has none."""
    with _INSTALLING:
        _register_gates()


@cache
def _register_gates() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name in _OPS:
            stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
            _LIBRARY.impl(name, torch.compiler.disable(partial(_gate, name, stock)), "CPU", with_keyset=True)


def _gate(name: str, stock: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    with without_torch_function():
        dtype, out = args[0].dtype, args[0] if name.endswith("_") else kwargs.get("out")
        is_replaced = dtype.is_floating_point and is_emulated(dtype, args[0].device) and _SCOPE.covers_this_call()
        # torch reports operands that don't agree.
        if is_replaced and all(each.dtype == dtype for each in (*args[:3], out) if isinstance(each, Tensor)):
            kwargs.pop("out", None)
            with torch.no_grad():
                result = without_autocast_on("cpu", _replace, (name.partition(".")[0].removesuffix("_"), args, kwargs))
                if out is None:
                    return result
                return (out if name.endswith("_") else out.resize_(result.shape)).copy_(result)
    return stock(keys, *args, **kwargs)


def _replace(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    match name, args:
        case "mm", (left, right):
            return _product(left, right)
        case "addmm", (bias, left, right) if not kwargs:
            return _product(left, right, bias)
        case "bmm", (left, right) if left.ndim == right.ndim == 3 and len(left) == len(right):
            (count, rows, depth), columns = left.shape, right.shape[2]
            if max(rows * depth, depth * columns, rows * columns) >= _LARGE_MATRIX:
                outs = left.new_empty(count, rows, columns)
                for index in range(count):
                    matmul(left[index], right[index], out=outs[index])
                return outs
    found = getattr(torch.ops.aten, name)(*map(_widened, args), **{key: _widened(kwargs[key]) for key in kwargs})
    if isinstance(found, Tensor):
        return found.to(args[0].dtype)
    if name.endswith("for_cpu"):  # its log-sum-exp is float32 in stock too
        return found[0].to(args[0].dtype), found[1]
    return tuple([None if each is None else each.to(args[0].dtype) for each in found])


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    is_linear = left.ndim == right.ndim == 2 and (bias is None or bias.ndim == 1)
    if is_linear and len(left) <= _FEW_ROWS and few_rows.has_few_rows(rows := left.float()):
        outs = few_rows.multiply(rows, [few_rows.Layer(right.t(), _widened(bias))])
        if outs is not None:
            return outs[0].to(left.dtype)
    return matmul(left, right, bias)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
