"""Chooses among the back ends of a kernel or of attention: by what they support, by their checks, and by speed."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch

from trainboost.errors import ConfigurationError, TrainboostError

BACKEND_VARIABLE = "TRAINBOOST_BACKEND"
FORCIBLE = ("triton", "native", "reference")

_MARGIN = 1.05  # by which a later candidate must win, so that noise seldom changes the choice from run to run


class Candidate(Protocol):
    """A back end. Messages call it by its `str`, and reports by its name."""

    @property
    def name(self) -> str: ...

    @property
    def supports(self) -> Callable[..., bool]: ...


B = TypeVar("B", bound=Candidate)


def forced_backend() -> str | None:
    name = os.environ.get(BACKEND_VARIABLE) or None
    if name is not None and name not in FORCIBLE:
        raise ConfigurationError(
            f"{BACKEND_VARIABLE} is '{name}'. Set it to one of {', '.join(FORCIBLE)}, or unset it."
        )
    return name


def is_allowed(name: str) -> bool:
    """Forcing Triton rules out C++, and the reverse. Forcing the reference rules out libraries too."""
    forced = forced_backend()
    return name == "reference" or forced in (None, name) or (forced != "reference" and name not in FORCIBLE)


def supporting(backends: Iterable[B], *inputs: Any) -> list[B]:
    """The back ends that are allowed, and that support such inputs."""
    return [each for each in backends if is_allowed(each.name) and each.supports(*inputs)]


def passes(backend: Candidate, check: Callable[[], object]) -> bool:
    """Whether the back end's first-use check runs without an error."""
    try:
        check()
    except torch.OutOfMemoryError:  # no fault of the back end's, and the reference needs more
        raise
    except Exception as error:
        report_failure(backend, error)
        return False
    return True


def fastest(candidates: list[B], seconds: Callable[[B], float]) -> B:
    """The first candidate wins a near tie, or if none can be timed."""
    best, least = candidates[0], math.inf
    for backend in candidates if len(candidates) > 1 else ():
        try:
            taken = seconds(backend)
        except torch.OutOfMemoryError:
            continue
        except RuntimeError as error:  # such as a shape that cuDNN has no plan for
            report_failure(backend, error)
            continue
        if taken * _MARGIN < least:
            best, least = backend, taken
    return best


def report_failure(backend: Candidate, error: Exception) -> None:
    """Warns, or raises if the user has forced a back end."""
    problem = f"{backend} failed its first-use check ({error})."
    if forced_backend():
        raise TrainboostError(f"{problem} Unset {BACKEND_VARIABLE} to fall back.") from error
    warnings.warn(f"{problem} Another back end runs instead.", stacklevel=2)
