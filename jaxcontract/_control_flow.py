"""Loops and branches."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

_Tree = TypeVar("_Tree")


def while_loop(
    is_running: Callable[[_Tree], Array], advance: Callable[[_Tree], _Tree], state: _Tree
) -> _Tree:
    return jax.lax.while_loop(is_running, advance, state)


def rarely(condition: Array, branch: Callable[[_Tree], _Tree], value: _Tree) -> _Tree:
    """`branch(value) if condition else value`. Unlike `lax.cond`, it still skips under `vmap`."""
    once = lambda pending_and_value: (jnp.zeros_like(condition), branch(pending_and_value[1]))
    return while_loop(lambda pending_and_value: pending_and_value[0], once, (condition, value))[1]
