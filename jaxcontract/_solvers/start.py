"""Where the splitting solver starts: the best ball with a scalar `t`, or the caller's."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._balls import CertifiedBalls
from .._control_flow import bounded_loop, rarely
from .._spectral.clip import fraction_of, overshoot, shrink
from .._spectral.matrices import compose, diagonal, eigh, gram, matmul, norm, scale, set_diagonal
from .._spectral.rounding import tiny
from .lift import Point, Problem

_GRID, _ZOOMS = 24, 3
_ROUNDS = 7
_SETTLED = 0.3  # a move in log t so short that the eigenvectors hardly turn


class _Bracket(NamedTuple):
    best: Array
    below: Array
    above: Array
    is_settled: Array | bool = False


def _distance_along(
    balls: CertifiedBalls, matrix: Array, directions: Array
) -> Callable[[Array], Array]:
    """How far the matrix is from the ball of each scalar `t`, or how deep inside it.

    It looks only along orthonormal `directions`. So the result is never too large, and it is exact
    for a `t` whose excess has those eigenvectors.
    """
    images = matmul(matrix, directions)
    along = jnp.sum(directions * images, axis=0, keepdims=True)
    across = jnp.sum((images - along * directions) ** 2, axis=0, keepdims=True)

    def distance(ts: Array) -> Array:
        ball = jax.tree.map(lambda field: field[:, None], balls.at(ts))
        inverse_radius = ball.left * ball.right
        offset = (along + ball.shift) * inverse_radius
        excess = across * inverse_radius**2 + offset * (offset + 2 * ball.edge) + ball.constant
        gaps = excess / (inverse_radius * (1 + jnp.sqrt(jnp.maximum(1 + excess, 0))))
        largest = jnp.max(gaps, axis=1)
        return jnp.where(largest > 0, jnp.sum(jnp.maximum(gaps, 0) ** 2, axis=1), largest)

    return distance


def _grid_minimum(cost: Callable[[Array], Array], below: Array, above: Array) -> Array:
    """Where a function with one valley is lowest. Of equal values it takes the first."""

    def zoom(old: _Bracket, _: Array) -> _Bracket:
        spacing = (old.above - old.below) / (_GRID - 1)
        grid = old.below + spacing * jnp.arange(_GRID, dtype=spacing.dtype)
        costs = cost(grid)
        best = grid[jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs))]
        lower, upper = jnp.maximum(best - spacing, below), jnp.minimum(best + spacing, above)
        return _Bracket((lower + upper) / 2, lower, upper)

    return bounded_loop(zoom, _Bracket(below, below, above), _ZOOMS).best


def scalar_certificate(problem: Problem) -> Float[Array, " n"]:
    """The scalar `t` whose ball is nearest to the target, or holds it most deeply."""
    target, balls, low, high = problem.target, problem.balls, problem.low, problem.high
    ones = jnp.ones_like(target[0])
    certificate = lambda log_t: jnp.minimum(low + jnp.exp(log_t), high)

    def refine(old: _Bracket, step: Array) -> _Bracket:
        # The eigenvectors turn slowly with t, so those of one t show where the best one lies.
        log_t, below, above, _ = old
        eigenvectors = lambda _: eigh(balls.at(certificate(log_t) * ones).excess(target)[0])[1]
        distance = _distance_along(balls, target, rarely(step > 0, eigenvectors, jnp.diag(ones)))
        best = _grid_minimum(lambda grid: distance(certificate(grid)), below, above)
        below, above = jnp.where(best > log_t, log_t, below), jnp.where(best < log_t, log_t, above)
        is_settled = jnp.abs(best - log_t) < _SETTLED
        # Where they turn fast, a step must still shorten the bracket.
        share = jnp.clip(0.15 * (step - 1).astype(best.dtype), 0, 0.5)
        slack = jnp.where(is_settled, 0, (above - below) * share)
        return _Bracket(jnp.clip(best, below + slack, above - slack), below, above, is_settled)

    size = norm(target) / len(ones) ** 0.5
    typical = (size + low + balls.certificate_for_radius(size)) / jnp.maximum(balls.r, 1e-7)
    top = jnp.log(jnp.maximum(jnp.minimum(8 * typical, high - low), tiny(size)))
    bottom = jnp.minimum(jnp.log(size + low) - 7, top - 7)
    # The first round has no t yet, and looks along the axes.
    start = _Bracket(jnp.nan * size, bottom, top, jnp.bool_(False))
    log_t = bounded_loop(refine, start, _ROUNDS, until=lambda new: jnp.bool_(new.is_settled)).best
    if problem.perturbation == "diagonal":  # the ball must be wide enough for the other entries
        needed = jnp.sqrt(eigh(gram(set_diagonal(target, 0.0)))[0][-1])
        shortfall = lambda grid: jnp.maximum(needed - balls.radius(certificate(grid)), 0)
        log_t = _grid_minimum(shortfall, log_t, top)
    return certificate(log_t) * ones


def clipped_start(problem: Problem, t: Array) -> tuple[Point, Array]:
    """The target clipped into the ball of `t`, and the multiplier of that clip."""
    balls, ball = problem.balls, problem.balls.at(t)
    values, vectors = eigh(ball.excess(problem.target).matrix)
    matrix = shrink(ball, problem.target, fraction_of(values, vectors))
    weights = jnp.sqrt(jnp.mean(balls.left(t) * balls.right(t)) / 2) * ball.right
    multiplier = scale(compose(vectors, overshoot(values)), weights, weights)
    if problem.perturbation == "diagonal":
        matrix = set_diagonal(problem.target, diagonal(matrix))
    return Point(matrix, t, problem.least_slack(t)), multiplier
