"""Make a nearly admissible matrix admissible by changing only its diagonal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool

from .._balls import CertifiedBalls
from .._spectral.clip import Store, spare_margins
from .._spectral.matrices import diagonal, norm, set_diagonal

_BISECTIONS = 9
_SMALLEST_FRACTION = 2.0**-4  # times eps: a smaller move would not change the stored matrix


def wide_centre(balls: CertifiedBalls, matrix: Array, t: Array) -> tuple[Array, Array]:
    """The centre's diagonal and the certificate of a ball that holds the off-diagonal part.

    For the flow such a ball always exists, and a move towards it is about `B - cτI` with `t + τ`.
    For Euler steps the widest ball may be too narrow.
    """
    size = 2 * norm(matrix)
    wide = 2 * jnp.max(t) + balls.certificate_for_radius(size)
    wide = jnp.minimum(wide, balls.widest_certificate(matrix)) * jnp.ones_like(t)
    # As m → 1 the flow's centre runs off to infinity, while a shift by the norm is enough.
    is_half_space = (balls.h == 0) & (balls.m > 0.99)
    centre = -balls.centre_slope * wide
    return jnp.where(is_half_space, jnp.minimum(balls.max_growth, 0) - size, centre), wide


class Repaired(NamedTuple):
    matrix: Array
    certificate: Array
    proved: Bool[Array, ""]


def repair_diagonal(
    balls: CertifiedBalls, matrix: Array, t: Array, store: Store, end: Array, end_t: Array
) -> Repaired:
    """Move `(diag B, t)` in a line towards `(end, end_t)`, just until `t` proves `B`.

    The certified pairs are a convex set, so this succeeds whenever the far end is certified.
    """
    start = diagonal(matrix)

    def attempt(log_fraction: Array) -> Repaired:
        fraction = jnp.exp(log_fraction)
        moved = store(set_diagonal(matrix, start + fraction * (end - start)))
        moved_t = t + fraction * (end_t - t)
        return Repaired(moved, moved_t, balls.proves(moved, moved_t, spare_margins(matrix) / 2))

    def bisect(carry: tuple) -> tuple:
        best, failing, passing, count = carry
        # The first trial is the far end: if that fails, there is nothing to search for.
        middle = jnp.where(count == 0, passing, (failing + passing) / 2)
        trial = attempt(middle)
        bracket = optax.tree.where(trial.proved, (failing, middle), (middle, passing))
        return optax.tree.where(trial.proved, trial, best), *bracket, count + 1

    def is_searching(carry: tuple) -> Array:
        return ~proved & (carry[3] <= _BISECTIONS) & ((carry[3] == 0) | carry[0].proved)

    matrix = store(matrix)
    proved = balls.proves(matrix, t)
    smallest = jnp.log(_SMALLEST_FRACTION * jnp.finfo(t.dtype).eps).astype(t.dtype)
    carry = (Repaired(matrix, t, proved), smallest, jnp.zeros_like(smallest), jnp.int32(0))
    return jax.lax.while_loop(is_searching, bisect, carry)[0]
