"""Leading batch axes."""

from collections.abc import Callable
from typing import TypeVar

import jax

_Result = TypeVar("_Result")


def over_leading_axes(function: Callable[..., _Result], count: int) -> Callable[..., _Result]:
    """Map `function` over the first `count` axes of all its arguments."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def in_turn_on_a_cpu(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Under `vmap`, a CPU takes one matrix at a time.

    Lockstep gains LAPACK little. Besides, each batched call blocks one of XLA's threads until the
    others have done its work, so as many at once as there are cores never finish.
    """
    is_cpu = jax.default_backend() == "cpu"
    return jax.custom_batching.sequential_vmap(function) if is_cpu else function
