"""Where a fit runs: on the CPU's cores, in float64."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

_MOST_THREADS = 8


@contextlib.contextmanager
def in_float64_on_the_cpu() -> Iterator[None]:
    """Normal equations need the digits, and a GPU is slow at a long chain of tiny steps."""
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(cpu), np.errstate(all="ignore"):
        yield


def side_by_side(function: Callable, items: Sequence) -> Iterator:
    """`map`, on threads. XLA and BLAS release Python's lock."""

    def call(item: Any) -> Any:
        with in_float64_on_the_cpu():  # each thread has its own settings
            return function(item)

    if len(items) == 1:
        yield function(items[0])
        return
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        yield from pool.map(call, items)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C is quick
