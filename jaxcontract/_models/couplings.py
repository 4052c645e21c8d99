"""Learnt coordinates: a stack of additive coupling layers, whose inverse is explicit."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks import FinalIfConcrete
from .._control_flow import vary_together
from .._spectral.rounding import epsilon
from .block import check_shapes, norm_bound, rounded_up

_WIDTH = 16


class Couplings(FinalIfConcrete):
    """Each layer adds a function of half the entries to the other half. It maps 0 to 0."""

    inner: Float[Array, "count width n"]
    bias: Float[Array, "count width"]
    outer: Float[Array, "count n width"]

    @classmethod
    def identity(cls, size: int, count: int, key: PRNGKeyArray) -> "Couplings":
        inner_key, bias_key = jax.random.split(key)
        inner = jax.random.normal(inner_key, (count, _WIDTH, size)) / math.sqrt(size)
        return cls(inner, jax.random.normal(bias_key, (count, _WIDTH)), jnp.zeros_like(inner.mT))

    def __check_init__(self) -> None:
        check_shapes(self, (), bias=self.inner.shape[:-1], outer=self.inner.mT.shape)

    def _shears(self) -> tuple[Array, Array]:
        """`inner` and `outer`, without the entries that each layer must leave alone."""
        count, _, size = self.inner.shape
        # Pairs of layers split the entries by one bit of their index, so that any two get to meet.
        layer, entry = np.ogrid[:count, :size]
        reads = ((entry >> layer // 2 % (size - 1).bit_length()) + layer) % 2 == 0
        return jnp.where(reads[:, None], self.inner, 0), jnp.where(reads[..., None], 0, self.outer)

    def _apply(self, x: Array, sign: int) -> Array:
        def shear(x: Array, layer: tuple) -> tuple[Array, None]:
            inner, outer, bias = layer
            return x + sign * outer @ (jnp.tanh(inner @ x + bias) - jnp.tanh(bias)), None

        x, layers = vary_together((x, (*self._shears(), self.bias)))
        return jax.lax.scan(shear, x, layers, reverse=sign < 0)[0]

    def forward(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        return self._apply(x, 1)

    def inverse(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        return self._apply(x, -1)

    def lipschitz(self) -> Float[Array, ""]:
        """A bound for `forward`, and for `inverse` too."""

        def of_one(layer: tuple[Array, Array]) -> Array:
            # With slopes in [0, 1], the shift's Jacobian is within the second term of the first.
            inner, outer = layer
            length = lambda x, axis: jnp.sum(x * x, axis) + epsilon(x) ** 2
            share = jax.lax.stop_gradient((length(inner, 1) / length(outer, 0)) ** 0.25)
            spread = norm_bound(outer * share[None]) * norm_bound(inner / share[:, None])
            product = jnp.matmul(outer, inner, precision="highest")
            shift = (norm_bound(product) + spread * (1 + 4 * len(inner) * epsilon(spread))) / 2
            return rounded_up((shift + jnp.sqrt(shift**2 + 4)) / 2)

        return rounded_up(jnp.prod(jax.lax.map(of_one, self._shears())))
