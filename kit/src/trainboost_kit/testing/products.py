"""Finds the 16-bit products that torch's own CPU kernels run. Unlike a dispatch mode, a profiler changes no path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import set_checkpoint_early_stop

from trainboost_kit.patching import emulation

_PRODUCT = re.compile(r"aten::\w*(mm|mv|dot|matmul|linear|conv(olution|\dd)|attention|rnn|lstm)(_\w*)?")
_OTHER_TAKERS = ("replaced", "PythonSubclass")
_NARROW = {"c10::BFloat16", "c10::Half"}


@contextmanager
def emulated_products() -> Iterator[list[str]]:
    """The list is filled when the block ends, with each such op's name and shapes."""
    found: list[str] = []
    marked = record_function("replaced")(emulation._replace)
    with (
        patch.object(emulation, "_replace", marked),
        set_checkpoint_early_stop(False),  # it would interrupt a product before its kernel
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run,
    ):
        yield found
    events = [each for each in run.profiler.kineto_results.events() if _is_taker(each.name())]
    events.sort(key=lambda each: (each.start_ns(), -each.end_ns()))
    for event, following in zip_longest(events, events[1:]):
        hands_on = following is not None and following.start_ns() < event.end_ns()
        if not hands_on and event.name() not in _OTHER_TAKERS and _NARROW.intersection(event.dtypes()[:3]):
            found.append(f"{event.name()} {event.shapes()[:3]}")


@cache
def _is_taker(name: str) -> bool:
    """An op doesn't multiply by itself if it calls one of these."""
    return name in _OTHER_TAKERS or bool(_PRODUCT.fullmatch(name))
