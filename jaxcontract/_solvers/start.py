"""Where the splitting solver starts: the best ball with a scalar `t`, or the caller's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._spectral.basics import compose, diagonal, eigh, norm, scale, set_diagonal, tiny
from .._spectral.clip import fraction_of, overshoot, shrink
from .lift import Point, Problem

_BISECTIONS = 6  # leaves t within about 10 % of the best, which the first iterations absorb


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

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        falls = jax.grad(signed_distance)(middle, False) < 0
        if diagonal_only:  # the ball must also be wide enough for the off-diagonal part
            falls = falls | (jax.grad(signed_distance)(middle, True) < 0)
        return jnp.where(falls, middle, bracket[0]), jnp.where(falls, bracket[1], middle)

    size = norm(target) / len(ones) ** 0.5
    typical = (size + low + family.certificate_for_radius(size)) / jnp.maximum(family.r, 1e-7)
    top = jnp.log(jnp.maximum(jnp.minimum(8 * typical, high - low), tiny(size)))
    bottom = jnp.minimum(jnp.log(size + low) - 7, top - 7)
    bottom, top = jax.lax.fori_loop(0, _BISECTIONS, bisect, (bottom, top))
    return jnp.minimum(low + jnp.exp((bottom + top) / 2), high) * ones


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
