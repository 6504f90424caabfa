"""Finds the 16-bit products that torch's own CPU kernels run. Unlike a dispatch mode, a profiler changes no path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import set_checkpoint_early_stop

from trainboost_kit.patching import emulation

_PRODUCT = re.compile(r"aten::\w*(mm|mv|dot|matmul|linear|conv(olution|\dd)|attention|rnn|lstm)(_\w*)?")
_TAKER = re.compile(f"{_PRODUCT.pattern}|replaced|PythonSubclass")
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
    narrow = {each.correlation_id() for each in run.profiler.kineto_results.events() if _NARROW & {*each.dtypes()[:3]}}
    for event in run.events():
        if event.id in narrow and _PRODUCT.fullmatch(event.name) and not _hands_on(event):
            found.append(f"{event.name} {event.input_shapes[:3]}")


def _hands_on(event: Any) -> bool:
    """Whether it calls another product, a replacement or a tensor subclass, and so doesn't multiply by itself."""
    return any(_TAKER.fullmatch(each.name) or _hands_on(each) for each in event.cpu_children)
