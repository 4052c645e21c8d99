"""Where the splitting solver starts: the best ball with a scalar `t`, or the caller's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._spectral.basics import compose, diagonal, eigh, norm, scale, select, set_diagonal, tiny
from .._spectral.clip import fraction_of, overshoot, shrink
from .lift import Point, Problem

_BISECTIONS = 6  # leaves t within about 10 % of the best, which the first iterations absorb
_SMOOTH_WIDTH = 0.8  # in log t: across this, a secant through two slopes is as good


class _End(NamedTuple):
    """One end of a bracket."""

    log_t: Float[Array, ""]
    slope: Float[Array, ""]  # of the squared distance, or NaN where that is not smooth


def scalar_certificate(problem: Problem, diagonal_only: bool) -> Float[Array, " n"]:
    """The scalar `t` whose ball is nearest to the target, or holds it most deeply."""
    target, family, low, high, _ = problem
    ones = jnp.ones_like(target[0])

    def signed_distance(log_t: Array, centred: bool) -> Array:
        t = low + jnp.exp(log_t)
        matrix = set_diagonal(target, -family.centre_slope * t) if centred else target
        values = eigh(family.ball(t * ones).excess(matrix).matrix)[0]
        gaps = values / (1 + jnp.sqrt(jnp.maximum(1 + values, 1e-6))) * family.radius(t)
        if centred:
            return jax.nn.relu(gaps[-1])
        return jnp.where(gaps[-1] > 0, jnp.sum(jax.nn.relu(gaps) ** 2), gaps[-1])

    def bisect(bracket: tuple[_End, _End, Array]) -> tuple[_End, _End, Array]:
        below, above, count = bracket
        middle = (below.log_t + above.log_t) / 2
        distance, slope = jax.value_and_grad(signed_distance)(middle, False)
        falls = slope < 0
        if diagonal_only:  # the ball must also be wide enough for the off-diagonal part
            falls = falls | (jax.grad(signed_distance)(middle, True) < 0)
        end = _End(middle, jnp.where((distance > 0) & (not diagonal_only), slope, jnp.nan))
        return select(falls, end, below), select(falls, above, end), count + 1

    def is_wide(bracket: tuple[_End, _End, Array]) -> Array:
        below, above, count = bracket
        is_smooth = (above.log_t - below.log_t < _SMOOTH_WIDTH) & (below.slope < above.slope)
        return (count < _BISECTIONS) & ~is_smooth

    size = norm(target) / len(ones) ** 0.5
    typical = (size + low + family.certificate_for_radius(size)) / jnp.maximum(family.r, 1e-7)
    top = jnp.log(jnp.maximum(jnp.minimum(8 * typical, high - low), tiny(size)))
    bottom = jnp.minimum(jnp.log(size + low) - 7, top - 7)
    start = _End(bottom, jnp.nan * size), _End(top, jnp.nan * size), jnp.int32(0)
    below, above, _ = jax.lax.while_loop(is_wide, bisect, start)
    share = jnp.nan_to_num(below.slope / (below.slope - above.slope), nan=0.5)
    return (
        jnp.minimum(low + jnp.exp(below.log_t + share * (above.log_t - below.log_t)), high) * ones
    )


def clipped_start(problem: Problem, t: Array, diagonal_only: bool) -> tuple[Point, Array]:
    """The target clipped into the ball of `t`, and the multiplier of that clip."""
    family, ball = problem.family, problem.family.ball(t)
    values, vectors = eigh(ball.excess(problem.target).matrix)
    matrix = shrink(ball, problem.target, fraction_of(values, vectors))
    weights = jnp.sqrt(jnp.mean(family.left(t) * family.right(t)) / 2) * ball.right
    multiplier = scale(compose(vectors, overshoot(values)), weights, weights)
    if diagonal_only:
        matrix = set_diagonal(problem.target, diagonal(matrix))
    return Point(matrix, t, problem.least_slack(t)), multiplier
