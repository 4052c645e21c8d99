"""Leading batch axes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result")


def over_leading_axes(function: Callable[..., _Result], count: int) -> Callable[..., _Result]:
    """Map `function` over the first `count` axes of all its arguments."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def in_turn_on_a_cpu(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Under `vmap`, a CPU takes one matrix at a time.

    Lockstep gains LAPACK little, and it risks the hang that `without_deadlock` describes.
    """
    is_cpu = jax.default_backend() == "cpu"
    return jax.custom_batching.sequential_vmap(function) if is_cpu else function


def map_in_turn_on_a_cpu(function: Callable[[Any], _Result], items: Any) -> _Result:
    """Likewise for a map of one's own, which may close over arrays and be differentiated."""
    is_cpu = jax.default_backend() == "cpu"
    return jax.lax.map(function, items) if is_cpu else jax.vmap(function)(items)


def without_deadlock(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a LAPACK call that `vmap` may reach. It loses its reverse-mode derivative.

    Up to jax 0.10 a batched call blocks one of XLA's threads until the others have done its work,
    so as many at once as there are cores never finish.
    """
    return in_turn_on_a_cpu(function) if jax.__version_info__ < (0, 11) else function
