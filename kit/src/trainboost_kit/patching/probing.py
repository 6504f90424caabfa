"""Compares a module's own forward with a patch, on a small stand-in.

A stand-in has the module's class and settings but small random weights of its own. So a probe costs nothing, works
wherever the real weights are, and isn't fooled by weights that start as zeros or ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_kit.compat.hooks import DEVICE_HOOK, HOOKED_FORWARD, HUB_FUNCTIONS
from trainboost_kit.compat.torch import CALL_OVERRIDE, without_dispatch_modes
from trainboost_kit.kernels.backends import unrecorded_references
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.threads import lock_of
from trainboost_kit.patching.watchers import without_user_hooks

_CALL_OVERRIDES = ("forward", HOOKED_FORWARD, DEVICE_HOOK, CALL_OVERRIDE)


@contextmanager
def probing() -> Iterator[None]:
    """Seeded float32 work on the CPU that leaves the caller's random state alone. A crash means "no match"."""
    with (
        without_dispatch_modes(),  # a dry run's fake tensors have no values to compare
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        unrecorded_references(),
        without_user_hooks(),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except LeaveStock:
            raise
        except Exception as error:
            raise LeaveStock(f"its forward doesn't run on a small input ({type(error).__name__})") from error


def stand_in(module: nn.Module, **members: nn.Module | nn.Parameter) -> Any:
    """A copy of `module` in training mode, with no hooks, patches or hub kernels, and these children or parameters."""
    clone = object.__new__(type(module))
    state = {key: value for key, value in vars(module).items() if key not in _CALL_OVERRIDES}
    vars(clone).update(state)
    nn.Module.__init__(clone)
    for name, child in module.named_children():
        clone._modules[name] = None if name in members else stand_in(child)
    clone._parameters.update(module._parameters)
    clone._buffers.update(module._buffers)
    if HUB_FUNCTIONS in state:
        vars(clone)[HUB_FUNCTIONS] = {name: stand_in(each) for name, each in state[HUB_FUNCTIONS].items()}
    for name, member in members.items():
        setattr(clone, name, member)
    return clone


def random_tensor(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32).requires_grad_()


def random_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """Weights of unit scale: small ones would hide a soft-cap or a clamp."""
    linear = nn.Linear(in_features, out_features, bias=bias, dtype=torch.float32)
    for parameter in linear.parameters():
        nn.init.normal_(parameter)
    return linear


def agree(stock: Callable[[], Tensor], ours: Callable[[], Tensor], leaves: Sequence[Tensor]) -> bool:
    """Whether two computations give the same value, and the same gradient for each leaf."""
    expected, actual = stock(), ours()
    if not close(actual, expected):
        return False
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(out, leaves, upstream, materialize_grads=True) for out in (actual, expected))
    return all(map(close, *gradients))


def close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    # Row by row, so that large rows don't hide a difference in small ones.
    actual, expected = (torch.atleast_1d(tensor.detach().double()) for tensor in (actual, expected))
    error, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    return bool((error <= 1e-5 * (size + size.mean())).all())


@contextmanager
def evaluating(backbone: nn.Module) -> Iterator[None]:
    """Run with no dropout, gradients or user hooks. Not `eval()`, which has side effects in transformers and PEFT."""
    with lock_of(backbone).shared(), ExitStack() as stack, torch.no_grad(), planned(None):
        if any(module.training for module in backbone.modules()):
            stack.enter_context(lock_of(backbone).exclusive())
            for module in backbone.modules():
                stack.enter_context(replacing(module, "training", False))
        stack.enter_context(without_user_hooks(backbone.modules()))
        # If the real forward reused a cast from here, its gradient would come after FSDP had reduced the layer's.
        stack.callback(torch.clear_autocast_cache)
        yield
