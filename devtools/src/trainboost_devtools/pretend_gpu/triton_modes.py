"""Tells the kit when Triton is absent, and when a launch computes nothing."""

import sys
from typing import Any

from trainboost_devtools.pretend_gpu.installing import State


def install() -> None:
    backends, first_use = (vars(sys.modules[f"trainboost_kit.kernels.{name}"]) for name in ("backends", "first_use"))
    has_triton, compare = backends["_has_triton"], first_use["_compare"]

    def launch_and_compare(launcher: Any, reference: Any, *args: Any, **kwargs: Any) -> None:
        if State.machine.triton != "stub":
            compare(launcher, reference, *args, **kwargs)
            return

        def launch_then_refer(*sample: Any) -> Any:
            launcher(*first_use["sample"](sample, {}))
            return reference(*sample)

        compare(launch_then_refer, reference, *args, **kwargs)

    backends["_has_triton"] = lambda: State.machine.triton != "off" and has_triton()
    first_use["_compare"] = launch_and_compare
