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
from .._spectral.matrices import norm
from .._spectral.rounding import epsilon
from .block import AbstractBlock


def _as_slope(value: Any) -> float:
    if not 0 <= (slope := as_number(value, "min_slope")) <= 1:
        raise ValueError(f"min_slope must lie in [0, 1], got {value}.")
    return slope


class AbstractActivation(AbstractBlock):
    """An entrywise function whose slopes all lie in `[min_slope, 1]`."""

    if TYPE_CHECKING:

        @property
        def min_slope(self) -> float: ...

    else:
        min_slope: eqx.AbstractVar[float]

    @abc.abstractmethod
    def _apply(self, z: Array) -> Array: ...

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        return self._apply(x)

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Array:
        return jnp.asarray(1.0)

    def offset(self, bias: Array) -> Array:
        """The `c` in `‖σ(z + bias)‖ ≤ ‖z‖ + c`."""
        return norm(bias) + norm(self(jnp.zeros_like(bias)))

    def rounding_error(self, x: Array, reach: Array) -> Array:
        return 8 * epsilon(self(x * 1.0)) * (self.offset(x * 1.0) + reach)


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

    def _apply(self, z: Array) -> Array:
        return _smooth_leaky_relu(self.min_slope, z)


class LeakyReLU(AbstractActivation):
    """`z` for `z ≥ 0`, and `min_slope · z` below."""

    min_slope: float = eqx.field(default=0.1, static=True, converter=_as_slope)

    def _apply(self, z: Array) -> Array:
        return jax.nn.leaky_relu(z, self.min_slope)


class ReLU(AbstractActivation):
    """`max(z, 0)`. Its smallest slope is 0, so a block needs a leak to contract."""

    min_slope: ClassVar[float] = 0.0

    def _apply(self, z: Array) -> Array:
        return jax.nn.relu(z)


class Tanh(AbstractActivation):
    """`tanh z`. Its slopes approach 0, so a block needs a leak to contract."""

    min_slope: ClassVar[float] = 0.0

    def _apply(self, z: Array) -> Array:
        return jnp.tanh(z)


class Sigmoid(AbstractActivation):
    """`1 / (1 + exp(-z))`. Proofs allow for slopes up to 1, though it has only ¼."""

    min_slope: ClassVar[float] = 0.0

    def _apply(self, z: Array) -> Array:
        return jax.nn.sigmoid(z)


class Softplus(AbstractActivation):
    """`log(1 + exp z)`."""

    min_slope: ClassVar[float] = 0.0

    def _apply(self, z: Array) -> Array:
        return jax.nn.softplus(z)


class ELU(AbstractActivation):
    """`z` for `z ≥ 0`, and `exp z - 1` below."""

    min_slope: ClassVar[float] = 0.0

    def _apply(self, z: Array) -> Array:
        return jax.nn.elu(z)


class Activation(AbstractActivation):
    """Your own entrywise function, with your word that its slopes lie in `[min_slope, 1]`.

    It is applied to one number at a time. The slopes are spot-checked up to ±1e6, which catches
    mistakes but is no proof.

    Example:
        >>> jc.Activation(jnp.arctan, min_slope=0.0).min_slope
        0.0
    """

    function: Callable[[Array], Array] = eqx.field(static=True)
    min_slope: float = eqx.field(static=True, converter=_as_slope)

    def __check_init__(self) -> None:
        z = np.sinh(np.linspace(-19.2, 19.2, 8000)).astype(np.float32) / 100
        with jax.ensure_compile_time_eval():
            try:
                values = np.asarray(self(jnp.asarray(z)), np.float64)
                np.testing.assert_allclose(self.function(jnp.asarray(z)), values, 1e-5, 1e-6)
            except (AssertionError, IndexError, TypeError, ValueError) as error:
                raise ValueError("The activation must act on each entry by itself.") from error
        slopes = np.diff(values) / np.diff(z)
        noise = 8 * epsilon(z) * (np.abs(values[1:]) + np.abs(z[1:]) + 1) / np.diff(z)
        if not np.all((slopes >= self.min_slope - noise) & (slopes <= 1 + noise)):
            raise ValueError(
                f"The activation has slopes from {slopes.min():.3g} to {slopes.max():.3g}, which "
                f"is not within [{self.min_slope:g}, 1]."
            )

    def _apply(self, z: Array) -> Array:
        return jnp.vectorize(self.function)(z)


def check_activation(activation: Any) -> None:
    if not isinstance(activation, AbstractActivation):
        raise TypeError(
            f"A proof needs the activation's slopes, so a bare function is refused: "
            f"{activation!r}. Use one of the library's, such as Tanh() or ReLU(), or "
            "Activation(function, min_slope)."
        )
