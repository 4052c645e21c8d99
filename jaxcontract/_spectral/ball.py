"""Spectral-norm balls, and the Cholesky test of whether a matrix lies in one.

A ball maps a matrix to `X`, and holds the matrix when the *excess* `XᵀX - I` is negative
semidefinite. Each excess comes with a diagonal *margin* that covers its rounding errors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .cholesky import is_positive_definite
from .matrices import add_diagonal, gram, scale, sym, transpose_matmul
from .rounding import epsilon, rounding

# Averaging or restoring proved weights rounds them, so their recheck gives margins away.
LENIENT = -4.0


class Excess(NamedTuple):
    matrix: Float[Array, "k k"]
    margin: Float[Array, " k"]

    def padded(self, margins: float | Array) -> Float[Array, "k k"]:
        return add_diagonal(self.matrix, margins * self.margin)

    def deeper(self, slack: Float[Array, ""]) -> "Excess":
        """The excess over the ball that is smaller by `slack`."""
        matrix = add_diagonal(self.matrix, slack * (2 - slack))
        margin = self.margin + 4 * epsilon(slack) * slack
        return Excess(matrix / (1 - slack) ** 2, margin / (1 - slack) ** 2)

    def is_negative(self, margins: float | Array = 1.0) -> Bool[Array, ""]:
        return is_positive_definite(-self.padded(margins))


class NormBall(NamedTuple):
    """The matrices of any shape with `‖W‖₂ ≤ radius`."""

    radius: float

    def normalise(self, matrix: Array) -> Array:
        return matrix * (1 / self.radius)

    def restore(self, x: Array) -> Array:
        return x * self.radius

    def unscale(self, step: Array) -> Array:
        return step * self.radius

    def scale(self, step: Array) -> Array:
        return self.normalise(step)

    def excess(self, matrix: Array) -> Excess:
        product = gram(self.normalise(matrix))
        margin = jnp.full(product.shape[0], rounding(matrix), matrix.dtype)
        return Excess(add_diagonal(product, -1.0), margin)


class ScaledBall(NamedTuple):
    """The square `B` with `‖X‖₂ ≤ 1`, where `X = Z + diag(edge)`, `Z = left (B + shift) right`.

    The other factors are diagonal. Splitting `X` keeps the excess accurate when the ball is much
    larger than `B`: then `X` is close to `I`, and only `Z` carries the information.
    """

    left: Float[Array, " n"]
    right: Float[Array, " n"]
    shift: Float[Array, " n"]
    edge: Float[Array, " n"]
    constant: Float[Array, " n"]  # edge² - 1, formed without cancellation
    floor: Float[Array, " n"]  # the margin for the rounding errors in the fields above

    def scale(self, step: Array) -> Array:
        """The change in `X` from a change in `B`."""
        return scale(step, self.left, self.right)

    def offset(self, matrix: Array) -> Array:
        """`Z`."""
        return self.scale(add_diagonal(matrix, self.shift))

    def normalise(self, matrix: Array) -> Array:
        return add_diagonal(self.offset(matrix), self.edge)

    def restore(self, x: Array) -> Array:
        return add_diagonal(self.unscale(add_diagonal(x, -self.edge)), -self.shift)

    def unscale(self, step: Array) -> Array:
        """The change in `B` that changes `X` by `step`."""
        return scale(step, 1 / self.left, 1 / self.right)

    def as_normal(self, displacement: Array) -> Array:
        """The gradient by `X` of half its squared Frobenius norm, in units of the mean radius."""
        unit = jnp.mean(self.left * self.right)
        return self.unscale(displacement * unit) * unit

    @jax.jit
    def excess(self, matrix: Array) -> Excess:
        z = self.offset(matrix)
        value = sym(transpose_matmul(z, add_diagonal(z, 2 * self.edge)))
        squares = jnp.sum(z * z, axis=0) + jnp.sum(z * z, axis=1)
        margin = rounding(z) * (squares + jnp.abs(self.edge) * jnp.sqrt(2 * squares)) + self.floor
        return Excess(add_diagonal(value, self.constant), jax.lax.stop_gradient(margin))


Ball = NormBall | ScaledBall


def separation(ball: Ball, matrix: Array, other: Array) -> Float[Array, ""]:
    """A bound on the spectral norm of the change in `X`. Any margin dwarfs what underflows."""
    change = ball.scale(matrix - other)
    # Row by row, the sum errs by a roundoff for each row and column. The 1 % is for the ball.
    total = jnp.sum(jnp.sum(change * change, axis=1))
    return jnp.sqrt(total) * (1.01 + epsilon(matrix) * sum(matrix.shape))


def contains(ball: Ball, matrix: Array, margins: float | Array = 1.0) -> Bool[Array, ""]:
    """Whether `matrix` is in the ball, with `margins` times the rounding margin to spare."""
    return ball.excess(matrix).is_negative(margins)
