"""Move a matrix into a ball by clipping its singular values, and prove that it arrived."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._control_flow import bounded_loop, rarely
from .ball import Ball, Excess, NormBall
from .matrices import add_diagonal, compose, eigh, finite_or_zero, matmul, norm, on_diagonal, times
from .positive_part import positive_part
from .rounding import rounding, tiny

# How a matrix will be rounded on its way into storage. Proofs are about the stored matrix.
Store = Callable[[Array], Array]

_FAR = 2.0  # past this entry of X, XᵀX starts to lose the small singular values
_ATTEMPTS = 12


def spare_margins(matrix: Array) -> float:
    """How many margins a result aims to have: enough that `verify` can find its proof again."""
    return 2.0 if matrix.dtype == jnp.float32 else 2000.0


def unrounded(matrix: Array) -> Array:
    return matrix


class Clipped(NamedTuple):
    matrix: Array
    proved: Bool[Array, ""]
    has_moved: Bool[Array, ""]
    slow: Bool[Array, ""]  # whether it took a factorisation other than Cholesky's
    slack: Float[Array, ""]  # how deep inside it is proved to be, in the units of X


def overshoot(excess_values: Array) -> Array:
    """`(σ - 1)₊` from `σ² - 1`, without cancellation."""
    positive = jnp.maximum(excess_values, 0)
    return positive / (1 + jnp.sqrt(1 + positive))


def shrink(ball: Ball, matrix: Array, fraction: Float[Array, "k k"]) -> Array:
    """The matrix whose `X` is `X (I - fraction)`."""
    return matrix - ball.unscale(times(ball.normalise(matrix), fraction))


def fraction_of(values: Array, vectors: Array) -> Float[Array, "k k"]:
    """What `shrink` needs to clip exactly, from the eigendecomposition of the excess."""
    over = overshoot(values)
    return compose(vectors, over / (1 + over))


def _clip_fraction(excess: Excess, attempt: Array) -> Float[Array, "k k"]:
    # Rounding can undo a clip, so each attempt aims further inside.
    spare = spare_margins(excess.matrix) * 3 ** attempt.astype(excess.margin.dtype) * excess.margin
    return fraction_of(*eigh(add_diagonal(excess.matrix, jnp.minimum(spare, 1))))


def _clip_by_svd(ball: Ball, matrix: Array, orthonormal: bool) -> Array:
    left, values, right = jnp.linalg.svd(finite_or_zero(ball.normalise(matrix)), False)
    return ball.restore(matmul(left if orthonormal else left * jnp.minimum(values, 1)[None], right))


def _until_proved(
    ball: Ball,
    matrix: Array,
    advance: Callable[[Array, Excess, Array], tuple[Array, Array]],
    slack: Array | float = 0.0,
    may_stay: Callable[[Excess], Any] = lambda _: True,
) -> Clipped:
    """Repeat `matrix, slow = advance(matrix, excess, attempt)` until the ball holds the matrix.

    Once the matrix has had to move, it must be `slack` inside. Unless it `may_stay`, it has to.
    """
    slack, no = jnp.asarray(slack, matrix.dtype), jnp.bool_(False)

    def check_or_advance(state: Clipped, attempt: Array) -> Clipped:
        excess = ball.excess(state.matrix)
        check = lambda _: excess.deeper(state.slack).is_negative()
        proved = rarely((attempt > 0) | may_stay(excess), check, no)

        def move(state: Clipped) -> Clipped:
            matrix, slow = advance(state.matrix, excess.deeper(slack), attempt)
            return state._replace(matrix=matrix, has_moved=~no, slow=slow, slack=slack)

        return rarely(~proved, move, state)._replace(proved=proved)

    start = Clipped(matrix, no, no, no, jnp.zeros_like(slack))
    return bounded_loop(check_or_advance, start, _ATTEMPTS + 1, until=lambda state: state.proved)


def clip(ball: Ball, matrix: Array, store: Store = unrounded) -> Clipped:
    """Clip by eigendecomposition. A matrix that the ball holds comes back unchanged."""

    def advance(current: Array, excess: Excess, attempt: Array) -> tuple[Array, Array]:
        return store(shrink(ball, current, _clip_fraction(excess, attempt))), jnp.bool_(True)

    is_far = ~(jnp.max(jnp.abs(ball.normalise(matrix))) < _FAR)
    matrix = rarely(is_far, lambda far: _clip_by_svd(ball, far, orthonormal=False), matrix)
    return _until_proved(ball, store(matrix), advance)


def excess_part(excess: Excess, reach: Float[Array, ""]) -> Float[Array, "k k"]:
    """The positive part of an excess, when `X` is within `reach` of a point of the unit ball."""
    q = excess.padded(2.0)
    size = norm(q) + tiny(q)
    top = jnp.minimum(reach * (2 + reach) + 2 * jnp.sum(excess.margin), size)
    return positive_part(q, top, jnp.minimum(size, 1))


def _is_small(part: Float[Array, "k k"]) -> Bool[Array, ""]:
    """Whether `X (I - P/2)` is a fair clip."""
    # ‖P‖² / trace P is close to λ_max(P) whether few or many directions are clipped.
    trace = jnp.sum(jnp.where(on_diagonal(part), part, 0))
    return jnp.sum(part * part) < jnp.maximum(0.5 * trace, 0.25)


def clip_by_products(
    ball: Ball, matrix: Array, reach: Array, slack: Array, store: Store, may_stay: bool = True
) -> Clipped:
    """Clip a matrix whose `X` is within `reach` of the unit ball to `1 - slack`, by products.

    With `P + P²/2 ⪰ XᵀX - I` and `P ⪯ I`, the matrix `X (I - P/2)` is inside. If the check says
    otherwise, or the step is too large for that formula, an eigendecomposition takes over.
    """

    def advance(current: Array, excess: Excess, attempt: Array) -> tuple[Array, Array]:
        part = excess_part(excess, (reach + slack) / (1 - slack))
        is_slow = (attempt > 0) | ~_is_small(part)
        slow = lambda _: _clip_fraction(excess, attempt)
        return store(shrink(ball, current, rarely(is_slow, slow, part / 2))), is_slow

    return _until_proved(ball, matrix, advance, slack, lambda _: may_stay)


def orthonormalise(
    ball: NormBall, matrix: Array, slack: Any, is_still: Any, store: Store
) -> Clipped:
    """Move every singular value to just under `1 - slack`, unless they are all near it."""

    def advance(current: Array, excess: Excess, attempt: Array) -> tuple[Array, Array]:
        # Two steps X ← X (I - Q/2), composed on the small side. Each takes Q to -3Q²/4 + Q³/4.
        q = excess.padded(3.0)
        square = matmul(q, q)
        residual = matmul(square, add_diagonal(q, -3.0)) / 4
        stepped = shrink(ball, current, (q + residual) / 2 - matmul(q, residual) / 4)
        is_slow = (attempt > 0) | ~(norm(square) < 0.5)
        size = 1 - slack - rounding(matrix) * 2 ** attempt.astype(matrix.dtype)
        slow = lambda _: size * _clip_by_svd(ball, current, orthonormal=True)
        return store(rarely(is_slow, slow, stepped)), is_slow

    def may_stay(excess: Excess) -> Bool[Array, ""]:
        spread = norm(add_diagonal(excess.matrix, 2 * slack)) / len(excess.matrix) ** 0.5
        return is_still | (spread < slack)

    return _until_proved(ball, matrix, advance, slack, may_stay)
