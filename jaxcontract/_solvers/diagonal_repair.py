"""Make a nearly admissible matrix admissible by changing only its diagonal."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._control_flow import bounded_loop, least_proved
from .._spectral.ball import contains
from .._spectral.clip import spare_margins
from .._spectral.matrices import diagonal, norm, set_diagonal
from .._spectral.rounding import epsilon
from .douglas_rachford import Iterate, Stopping, iterate
from .interface import Task
from .lift import Problem

_BISECTIONS = 9
_SMALLEST_FRACTION = 2.0**-4  # times eps: a smaller move would not change the stored matrix
_INTERIORS = (1e-3, 1e-2)  # how far inside the cone to aim for a strictly certified point


class Repaired(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    proved: Bool[Array, ""]


class _Retry(NamedTuple):
    best: Repaired
    inner: Iterate
    is_enough: Bool[Array, ""]


def wide_centre(task: Task, start: Repaired) -> tuple[Array, Array]:
    """The centre's diagonal and the certificate of a ball that holds the off-diagonal part.

    For the flow such a ball always exists, and a move towards it is about `B - cτI` with `t + τ`.
    For Euler steps the widest ball may be too narrow.
    """
    problem = Problem.of(task)
    balls, matrix, t = problem.balls, start.matrix / problem.unit, start.certificate / problem.unit
    size = 2 * norm(matrix)
    wide = 2 * jnp.max(t) + balls.certificate_for_radius(size)
    wide = jnp.minimum(wide, balls.widest_certificate(matrix)) * jnp.ones_like(t)
    # As m → 1 the flow's centre runs off to infinity, while a shift by the norm is enough.
    is_half_space = (balls.h == 0) & (balls.m > 0.99)
    shift = jnp.minimum(balls.max_growth, 0) - size
    centre = jnp.where(is_half_space, shift, -balls.centre_slope * wide)
    return centre * problem.unit, wide * problem.unit


def towards(task: Task, start: Repaired, end: Array, end_t: Array) -> Repaired:
    """Move `(diag B, t)` in a line towards `(end, end_t)`, just until `t` proves `B`.

    The certified pairs are a convex set, so this succeeds whenever the far end is certified.
    """
    entries, t = diagonal(start.matrix), start.certificate

    def attempt(fraction: Array) -> Repaired:
        moved = task.store(set_diagonal(task.matrix, entries + fraction * (end - entries)))
        moved_t = t + fraction * (end_t - t)
        margins = jnp.where(fraction > 0, spare_margins(moved) / 2, jnp.ones_like(fraction))
        return Repaired(moved, moved_t, contains(task.balls.at(moved_t), moved, margins))

    smallest = jnp.asarray(_SMALLEST_FRACTION * epsilon(t), t.dtype)
    return least_proved(attempt, start, smallest, _BISECTIONS)


def repair_diagonal(task: Task, start: Repaired, state: Iterate, stopping: Stopping) -> Repaired:
    """Repair towards a wide ball; if that fails or costs much, towards a nearer inner point."""
    problem = Problem.of(task)
    distance = lambda repaired: problem.distance(repaired.matrix / problem.unit)

    def retry(old: _Retry, step: Array) -> _Retry:
        tighter = replace(problem, interior=jnp.asarray(_INTERIORS, problem.unit.dtype)[step])
        inner = iterate(tighter, old.inner, stopping)
        end, end_t, _ = optax.tree.scale(problem.unit, inner.point)
        trial = towards(task, start, diagonal(end), end_t)
        is_better = trial.proved & (~old.best.proved | (distance(trial) < distance(old.best)))
        best = optax.tree.where(is_better, trial, old.best)
        return _Retry(best, inner, best.proved)

    best = towards(task, start, *wide_centre(task, start))
    cost = distance(best) - problem.distance(state.point.matrix)
    is_costly = state.converged & (cost > 2 * stopping.tolerance(problem, state.point))
    first = _Retry(best, state, state.is_hopeless | (best.proved & ~is_costly))
    return bounded_loop(retry, first, len(_INTERIORS), until=lambda new: new.is_enough).best
