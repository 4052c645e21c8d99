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
