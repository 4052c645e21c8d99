"""Activations that know their own slopes, which is what a proof needs of them."""

import abc
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import as_number


def _as_slope(value: Any) -> float:
    if not 0 <= (slope := as_number(value, "min_slope")) <= 1:
        raise ValueError(f"min_slope must lie in [0, 1], got {value}.")
    return slope


class AbstractActivation(eqx.Module):
    """An entrywise function whose slopes all lie in `[min_slope, 1]`."""

    if TYPE_CHECKING:

        @property
        def min_slope(self) -> float: ...

    else:
        min_slope: eqx.AbstractVar[float]

    @abc.abstractmethod
    def __call__(self, z: Array) -> Array:
        """Apply it to each entry."""


def _tanh_part(min_slope: float, z: Array) -> tuple[Array, float]:
    knee = -math.atanh(math.sqrt(1 - min_slope))
    return jnp.tanh(jnp.clip(z, knee, 0)), knee


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _smooth_leaky_relu(min_slope: float, z: Array) -> Array:
    curve, knee = _tanh_part(min_slope, z)
    return jnp.maximum(z, 0) + curve + min_slope * jnp.minimum(z - knee, 0)


@_smooth_leaky_relu.defjvp
def _smooth_leaky_relu_jvp(min_slope: float, primals: tuple, tangents: tuple) -> tuple:
    # One formula gives the slope on all three pieces, so the backward pass saves one array.
    slope = 1 - _tanh_part(min_slope, primals[0])[0] ** 2
    return _smooth_leaky_relu(min_slope, primals[0]), slope * tangents[0]


class SmoothLeakyReLU(AbstractActivation):
    """`z` for `z ≥ 0`, then `tanh z` until its slope has fallen to `min_slope`, then a line."""

    min_slope: float = eqx.field(default=0.1, static=True, converter=_as_slope)

    def __check_init__(self) -> None:
        if self.min_slope < 1e-12:
            raise ValueError("SmoothLeakyReLU needs min_slope > 0. For 0, use ReLU() or Tanh().")

    def __call__(self, z: Array) -> Array:
        return _smooth_leaky_relu(self.min_slope, z)


class LeakyReLU(AbstractActivation):
    """`z` for `z ≥ 0`, and `min_slope · z` below."""

    min_slope: float = eqx.field(default=0.1, static=True, converter=_as_slope)

    def __call__(self, z: Array) -> Array:
        return jax.nn.leaky_relu(z, self.min_slope)


class ReLU(AbstractActivation):
    """`max(z, 0)`. Its smallest slope is 0, so a block needs a leak to contract."""

    min_slope: ClassVar[float] = 0.0

    def __call__(self, z: Array) -> Array:
        return jax.nn.relu(z)


class Tanh(AbstractActivation):
    """`tanh z`. Its slopes approach 0, so a block needs a leak to contract."""

    min_slope: ClassVar[float] = 0.0

    def __call__(self, z: Array) -> Array:
        return jnp.tanh(z)


class Activation(AbstractActivation):
    """Your own entrywise function, with your word that its slopes lie in `[min_slope, 1]`.

    The claim is spot-checked on [-100, 100], which catches mistakes but is no proof.

    Example:
        >>> jc.Activation(jax.nn.softplus, min_slope=0.0).min_slope
        0.0
    """

    function: Callable[[Array], Array] = eqx.field(static=True)
    min_slope: float = eqx.field(static=True, converter=_as_slope)

    def __check_init__(self) -> None:
        z = np.sinh(np.linspace(-5.3, 5.3, 400, dtype=np.float32))
        with jax.ensure_compile_time_eval():
            slopes = np.diff(np.asarray(self.function(jnp.asarray(z)))) / np.diff(z)
        if not (slopes.min() >= self.min_slope - 1e-4 and slopes.max() <= 1 + 1e-4):
            raise ValueError(
                f"The activation has slopes from {slopes.min():.3g} to {slopes.max():.3g}, which "
                f"is not within [{self.min_slope:g}, 1]."
            )

    def __call__(self, z: Array) -> Array:
        return self.function(z)


def check_activation(activation: Any) -> None:
    if not isinstance(activation, AbstractActivation):
        raise TypeError(
            f"A proof needs the activation's slopes, so a bare function is refused: "
            f"{activation!r}. Use SmoothLeakyReLU(), LeakyReLU(), ReLU(), Tanh() or "
            "Activation(function, min_slope)."
        )
