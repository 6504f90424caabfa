"""How one plugin's decode steps reach another that can replay them.

A step is a function without arguments. It reads its tokens and lengths from tensors, and running it twice does no harm.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_STARTER = "_trainboost_step_runner"


class StepRunner:
    """Runs the steps of one rollout. This one simply calls them."""

    def begin(self) -> int:
        """After the prefill. Gives the bytes that the cache may take before it needs them, so as to move less often."""
        return 0

    def run(self, step: Callable[[], Any], rows: Tensor) -> Any:
        """The backbone's output. `rows` is a new tensor whenever any other has moved."""
        return step()

    def should_drop(self, rows: int, unfinished: int) -> bool:
        """Whether to run only the unfinished rows from now on, which moves tensors."""
        return True


def set_step_runner(backbone: nn.Module, start: Callable[[str | None], StepRunner]) -> None:
    vars(backbone)[_STARTER] = start


def step_runner(backbone: nn.Module, obstacle: str | None) -> StepRunner | None:
    """As `generate` begins: another plugin's runner, if any. `obstacle` says why steps can't be run twice, if so."""
    start = vars(backbone).get(_STARTER)
    return start(obstacle) if start else None
