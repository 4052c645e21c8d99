"""What the benchmarks share: interleaved timing, peak memory and table rows."""

import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import numpy as np


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    """The times of calls that take turns, so that all see the same machine, after a warm-up."""
    times = np.array([[seconds(call) for call in calls.values()] for _ in range(rounds + 1)])
    return dict(zip(calls, times[1:].T, strict=True))


def peak_memory() -> float:
    """In GB: the accelerator's, or on a CPU the whole process's."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def in_fresh_process(script: str, *args: object) -> str:
    """For compile times and peak memory, which earlier work in a process would falsify."""
    return subprocess.run(
        [sys.executable, script, *map(str, args)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def duration(value: float) -> str:
    factor, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * factor:.3g} {unit}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def describe_machine() -> None:
    device = jax.local_devices()[0].device_kind
    print(
        f"jax {jax.__version__}, Python {platform.python_version()}, {device}, "
        f"{os.cpu_count()} CPU cores"
    )
