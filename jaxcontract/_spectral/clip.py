"""Move a matrix into a ball by clipping its singular values, and prove that it arrived."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .ball import Ball, Excess, NormBall, contains
from .basics import (
    add_diagonal,
    compose,
    diagonal,
    eigh,
    finite_or_zero,
    matmul,
    norm,
    rarely,
    times,
    tiny,
)
from .positive_part import PositivePart, positive_part

# How a matrix will be rounded on its way into storage. Proofs are about the stored matrix.
Store = Callable[[Array], Array]

_FAR = 3.0  # past this excess, XᵀX has lost too many digits of the small singular values
_ATTEMPTS = 12


def spare_margins(matrix: Array) -> float:
    """How many margins a result aims to have: enough that `verify` can find its proof again."""
    return 2.0 if matrix.dtype == jnp.float32 else 2000.0


def unrounded(matrix: Array) -> Array:
    return matrix


class Clipped(NamedTuple):
    matrix: Array
    proved: Bool[Array, ""]
    slow: Bool[Array, ""]  # whether it took a factorisation other than Cholesky's


def overshoot(excess_values: Array) -> Array:
    """`(σ - 1)₊` from `σ² - 1`, without cancellation."""
    positive = jnp.maximum(excess_values, 0)
    return positive / (1 + jnp.sqrt(1 + positive))


def shrink(ball: Ball, matrix: Array, fraction: Float[Array, "k k"]) -> Array:
    """The matrix whose `X` is `X (I - fraction)`."""
    return matrix - ball.unscale(times(ball.normalise(matrix), fraction))


def clip_along(ball: Ball, matrix: Array, values: Array, vectors: Array) -> Array:
    """Clip, given the eigendecomposition of the excess."""
    over = overshoot(values)
    return shrink(ball, matrix, compose(vectors, over / (1 + over)))


def _clip_by_svd(ball: Ball, matrix: Array, orthonormal: bool) -> Array:
    left, values, right = jnp.linalg.svd(finite_or_zero(ball.normalise(matrix)), False)
    return ball.restore(matmul(left if orthonormal else left * jnp.minimum(values, 1)[None], right))


def _clip_once(ball: Ball, matrix: Array, attempt: Array) -> Array:
    excess = ball.excess(matrix)
    # Rounding can undo a clip, so each attempt aims further inside.
    values, vectors = eigh(excess.padded(spare_margins(matrix) * 3 ** attempt.astype(matrix.dtype)))
    is_far = ~(values[-1] <= _FAR) | ~jnp.all(jnp.isfinite(excess.matrix))
    clipped = clip_along(ball, matrix, values, vectors)
    return rarely(is_far, lambda _: _clip_by_svd(ball, matrix, orthonormal=False), clipped)


def _until_proved(ball: Ball, start: Array, advance: Callable[[Array, Array], Array]) -> tuple:
    """Apply `advance(matrix, attempt)` until the ball holds the matrix; count the attempts."""

    def body(carry: tuple) -> tuple:
        matrix, _, attempt = carry
        matrix = advance(matrix, attempt)
        return matrix, contains(ball, matrix), attempt + 1

    carry = (start, contains(ball, start), jnp.int32(0))
    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < _ATTEMPTS), body, carry)


def clip(ball: Ball, matrix: Array, store: Store = unrounded) -> Clipped:
    """Clip by eigendecomposition. A matrix that the ball holds comes back unchanged."""
    matrix, proved, attempts = _until_proved(
        ball, store(matrix), lambda current, attempt: store(_clip_once(ball, current, attempt))
    )
    return Clipped(matrix, proved, attempts > 0)


def excess_part(excess: Excess, moved: Float[Array, ""]) -> PositivePart:
    """The positive part of an excess, when `X` is within `moved` of a point of the unit ball."""
    q = excess.padded(2.0)
    size = norm(q) + tiny(q)
    top = jnp.minimum(moved * (2 + moved) + 2 * jnp.max(excess.margin), size)
    part = positive_part(q, top, jnp.minimum(size, 1))
    # The witness is to refute the test that `contains` makes, which has one margin fewer.
    return part._replace(witness=part.witness - jnp.sum(excess.margin))


def clip_by_products(ball: Ball, matrix: Array, moved: Float[Array, ""], store: Store) -> Clipped:
    """Clip a matrix whose `X` is within `moved` of the unit ball, by products and one check.

    With `P ⪰ XᵀX - I`, the matrix `X (I - P/2)` is inside. If the check says otherwise, or the
    step is too large for that first-order formula, an eigendecomposition takes over.
    """
    part = excess_part(ball.excess(matrix), moved)
    clipped = store(shrink(ball, matrix, part.matrix / 2))
    size = norm(part.matrix)
    is_small = (size < 0.5) | (size * size < 0.5 * jnp.sum(diagonal(part.matrix)))
    # Without a witness that it is outside, the input is tried first: it may stay as it is.
    is_outside = part.witness > 0
    retries = (is_small & ~is_outside).astype(jnp.int32)

    def advance(current: Array, attempt: Array) -> Array:
        source = jnp.where(attempt == retries, matrix, current)
        slow = lambda _: store(_clip_once(ball, source, attempt - retries))
        return rarely(attempt >= retries, slow, clipped)

    start = jnp.where(is_small & is_outside, clipped, matrix)
    result, proved, attempts = _until_proved(ball, start, advance)
    return Clipped(result, proved, attempts > retries)


def orthonormalise(ball: NormBall, matrix: Array, is_still: Array, store: Store) -> Clipped:
    """Move every singular value to just under the radius, by Newton-Schulz on the Gram matrix."""
    excess = ball.excess(matrix)
    q = excess.padded(3.0)
    # Two steps X ← X (I - Q/2), composed on the small side. Each takes Q to -3Q²/4 + Q³/4.
    square = matmul(q, q)
    residual = matmul(square, add_diagonal(q, -3.0)) / 4
    stepped = store(shrink(ball, matrix, (q + residual) / 2 - matmul(q, residual) / 4))
    is_far = ~(norm(square) < 0.5)

    def advance(current: Array, attempt: Array) -> Array:
        source = jnp.where(attempt == 0, matrix, current)
        gap = jnp.max(excess.margin) * 2 ** attempt.astype(matrix.dtype)
        return store(_clip_by_svd(ball, source, orthonormal=True) * (1 - gap))

    start = jnp.where(is_still, matrix, jnp.where(is_far, jnp.nan, stepped))
    result, proved, attempts = _until_proved(ball, start, advance)
    return Clipped(result, proved, attempts > 0)
