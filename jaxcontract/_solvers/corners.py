"""The search for the worst `D`. What it finds is a lower bound; only enumeration is exact.

A corner is a boolean vector: true where the slope is 1, false where it is `m`. Its value is the
`R₀` that it needs, `λ_max(2α Sym(DB) + h BᵀD²B)`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._balls import CertifiedBalls
from .._control_flow import bounded_loop
from .._spectral.matrices import eigh, matmul, norm, sym, transpose_matmul
from .._spectral.rounding import epsilon, rounding

ENUMERATION_LIMIT = 14  # 2¹⁴ small eigenvalue problems take a quarter of a second
NUM_STARTS = 16
_MAX_ASCENT_STEPS = 30
_SAMPLES = 256

Corners = Bool[Array, "count n"]


class _Climb(NamedTuple):
    value: Float[Array, ""]
    corner: Bool[Array, " n"]
    following: Bool[Array, " n"]


def slopes(balls: CertifiedBalls, corner: Bool[Array, "*count n"]) -> Float[Array, "*count n"]:
    return jnp.where(corner, 1, balls.m)


def _growth(matrix: Array, balls: CertifiedBalls, corner: Array) -> Float[Array, "n n"]:
    scaled = slopes(balls, corner)[:, None] * matrix
    return 2 * balls.alpha * sym(scaled) + balls.h * transpose_matmul(scaled, scaled)


def value_error(matrix: Array, balls: CertifiedBalls) -> Float[Array, ""]:
    """A bound on the rounding error in the value of any corner."""
    # At m = 1 the product with D is exact, and the skew part cancels exactly.
    linear = jnp.where(balls.r == 0, norm(sym(matrix)), norm(matrix))
    return (rounding(matrix) / len(matrix) ** 0.5 + 4 * epsilon(matrix)) * (
        2 * jnp.abs(balls.alpha) * linear + balls.h * norm(matrix) ** 2
    )


def top_pair(matrix: Array, balls: CertifiedBalls, corner: Array) -> tuple[Array, Array]:
    """The value of a corner, and the direction that attains it."""
    values, vectors = eigh(_growth(matrix, balls, corner))
    return values[-1], vectors[:, -1]


def worst_for(matrix: Array, balls: CertifiedBalls, directions: Float[Array, "*count n"]) -> Array:
    """The corner that makes a direction grow fastest."""
    images = matmul(directions, matrix.T)
    return images * (balls.alpha * directions + balls.c * balls.h * images) > 0


def all_corners(n: int) -> Corners:
    bits = jnp.arange(2**n, dtype=jnp.int32)[:, None] >> jnp.arange(n, dtype=jnp.int32)[None, :]
    return bits % 2 == 1


def positions(corners: Corners) -> Int[Array, " count"]:
    """Where these corners stand in `all_corners`."""
    bits = jnp.arange(corners.shape[1], dtype=jnp.int32)[None, :]
    return jnp.sum(corners.astype(jnp.int32) << bits, axis=1)


def enumerate_corners(matrix: Array, balls: CertifiedBalls) -> tuple[Array, Corners]:
    corners = all_corners(len(matrix))
    return jax.vmap(lambda corner: top_pair(matrix, balls, corner)[0])(corners), corners


def ascend(matrix: Array, balls: CertifiedBalls, starts: Corners) -> tuple[Array, Corners]:
    """From each start, alternate the top eigenvector and its worst corner until they agree."""

    def advance(old: _Climb, _: Array) -> _Climb:
        value, direction = top_pair(matrix, balls, old.following)
        return _Climb(value, old.following, worst_for(matrix, balls, direction))

    def climb(start: Array) -> tuple[Array, Array]:
        first = _Climb(jnp.zeros_like(matrix[0, 0]), ~start, start)
        is_top = lambda new: jnp.all(new.corner == new.following)
        top = bounded_loop(advance, first, _MAX_ASCENT_STEPS, until=is_top)
        return top.value, top.corner

    return jax.lax.map(climb, starts)


def worst_corner(
    matrix: Array, balls: CertifiedBalls, dual: Array | None = None, num_starts: int = NUM_STARTS
) -> tuple[Float[Array, ""], Bool[Array, " n"]]:
    """The worst corner at small sizes. Above them, the worst that ascent finds.

    Ascent starts from the best of many random directions, drawn from the range of the best
    certificate's `dual` when there is one, since that is where the proof is tight.
    """
    if len(matrix) <= ENUMERATION_LIMIT:
        values, corners = enumerate_corners(matrix, balls)
    else:
        directions = jax.random.normal(jax.random.key(0), (_SAMPLES, len(matrix)), matrix.dtype)
        if dual is not None:
            directions = matmul(directions, dual)
        corners = worst_for(matrix, balls, directions)
        images = slopes(balls, corners) * matmul(directions, matrix.T)
        growth = jnp.sum(images * (2 * balls.alpha * directions + balls.h * images), axis=1)
        best = jax.lax.top_k(growth / jnp.sum(directions**2, axis=1), num_starts)[1]
        values, corners = ascend(matrix, balls, corners[best])
    index = jnp.argmax(values)
    return values[index], corners[index]
