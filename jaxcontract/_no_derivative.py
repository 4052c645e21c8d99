"""Turn a derivative that would be silently wrong into an error."""

import functools
from typing import Any

import jax


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(value: Any, message: str) -> Any:
    """The identity, which raises `message` if it is differentiated."""
    return value


@without_derivative.defjvp
def _refuse(message: str, primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError(message)


def first_order_only(primals: tuple) -> tuple:
    """For the arguments of an implicit rule, which is not itself differentiable."""
    return without_derivative(primals, "Only first derivatives of this function are implemented.")
