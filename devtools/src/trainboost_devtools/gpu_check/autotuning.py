"""Lets a peer's autotuned Triton kernels compile beside other work, and be tuned alone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

_THREADS = 6


def hasten_autotuning() -> Callable[[], None]:
    """Candidates now compile in threads, and are timed briefly. Gives a function that forgets what was chosen."""
    prune, tuners = Autotuner.prune_configs, set()

    def prune_and_compile(tuner: Any, kwargs: dict[str, Any]) -> Any:
        def compile_one(config: Any) -> None:
            with suppress(Exception):  # the autotuner meets the error again, and knows what to do
                tuner.fn.run(**tuner.nargs, **{**kwargs, **config.all_kwargs(), "warmup": True})

        configs = prune(tuner, kwargs)
        if tuner not in tuners:
            tuners.add(tuner)
            tuner.do_bench = partial(do_bench, warmup=1, rep=8)
        compile_one(configs[0])  # the first sets up what the others share
        with ThreadPoolExecutor(_THREADS) as pool:
            pool.map(compile_one, configs[1:])
        return configs

    def forget() -> None:
        for tuner in tuners:
            tuner.cache.clear()

    Autotuner.prune_configs = prune_and_compile
    return forget
