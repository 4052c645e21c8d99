"""Douglas-Rachford between the semidefinite cone and the entries of the certificate's block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._control_flow import bounded_loop, rarely, while_loop
from .._spectral.matrices import norm, scale
from .._spectral.psd import project_psd
from .._spectral.rounding import epsilon, rounding, tiny
from .anderson import Anderson
from .lift import Lift, Point, Problem

_RELAXATION = 1.8
_FIRST_ROUND = 9  # iterations between rescalings, until a quarter of the count so far is more


class Stopping(NamedTuple):
    rtol: float
    atol: float
    max_steps: ArrayLike  # counted from the iterate that is passed with it

    def tolerance(self, problem: Problem, point: Point) -> Array:
        """The error allowed in `point.matrix`."""
        balls = problem.balls
        size = norm(problem.target) + jnp.abs(balls.max_growth) + problem.low * balls.r
        return self.rtol * problem.distance(point.matrix) + max(self.atol, 8 * epsilon(size)) * size


class Iterate(NamedTuple):
    """`block` is `primal`, which is its positive part, minus the dual over the penalty."""

    block: Float[Array, "2n 2n"]
    primal: Float[Array, "2n 2n"]
    lift: Lift
    point: Point
    converged: Bool[Array, ""]
    is_hopeless: Bool[Array, ""]  # whether the dual shows that no diagonal is enough
    num_steps: Int[Array, ""]


class _Round(NamedTuple):
    iterate: Iterate
    history: Anderson
    gap: Float[Array, "2n 2n"]


def _balanced(problem: Problem, lift: Lift, primal: Array, dual: Array, num_steps: Array) -> Array:
    """The penalty at which primal and dual weigh the same, with a floor.

    A high floor is fastest on most problems. Those that outlast it are waiting for `t`, which moves
    by the dual over the penalty, so the floor sinks.
    """
    floor = jnp.maximum(0.3 / (1 + num_steps.astype(dual.dtype) / 3), 0.003)
    unit = jnp.exp(jnp.mean(jnp.log(problem.row_units(lift))))
    return jnp.maximum(norm(dual) / (norm(primal) + tiny(dual)), floor * unit**2)


def begin(problem: Problem, point: Point, multiplier: Float[Array, "n n"]) -> Iterate:
    first, second = map(jax.lax.rsqrt, problem.natural_sizes(point))
    lift = Lift(first, second, jnp.ones((), first.dtype))
    primal, dual = problem.block(lift, point), problem.dual(lift, point, multiplier)
    lift = lift._replace(penalty=_balanced(problem, lift, primal, dual, jnp.int32(0)))
    block = primal - dual / lift.penalty
    # A whole clip and its multiplier are complementary already. Its diagonal alone is not.
    primal = project_psd(block) if problem.perturbation == "diagonal" else primal
    return Iterate(block, primal, lift, point, jnp.bool_(False), jnp.bool_(False), jnp.int32(0))


def blank(problem: Problem, t: Array) -> Iterate:
    """A valid iterate that has not moved the target, for a loop to start from."""
    ones = jnp.ones_like(t)
    lift, point = Lift(ones, ones, ones[0]), Point(problem.target, t, problem.least_slack(t))
    block = jnp.eye(2 * len(t), dtype=t.dtype)
    return Iterate(block, block, lift, point, jnp.bool_(False), jnp.bool_(False), jnp.int32(0))


def residual(problem: Problem, state: Iterate) -> tuple[Float[Array, "2n 2n"], Point]:
    """What is zero at a fixed point."""
    goal = 2 * state.primal - state.block
    point = problem.prox(state.lift, goal, state.point.certificate)
    return problem.block(state.lift, point) - state.primal, point


def certificate_to_clip_with(problem: Problem, state: Iterate) -> Float[Array, " n"]:
    """The iterate's `t`, but nowhere smaller than its own error.

    A ball is so thin along a smaller entry that a clip would take that error for a large excess.
    """
    error = norm(problem.block(state.lift, state.point) - state.primal) / state.lift.second**2
    t = state.point.certificate
    return jnp.maximum(t, jnp.minimum(error, jnp.max(t)))


def _rescale(problem: Problem, state: Iterate) -> Iterate:
    old, primal = state.lift, state.primal
    if problem.perturbation == "diagonal":
        pairing = problem.largest_pairing(old, primal - state.block, state.point.certificate)
        is_ruled_out = pairing < -rounding(primal) * norm(state.block) ** 2
        state = state._replace(is_hopeless=is_ruled_out & (problem.balls.h > 0))
    first, second = map(jax.lax.rsqrt, problem.natural_sizes(state.point))
    limited = lambda new, before: jnp.clip(new, before / 10**0.5, before * 10**0.5)
    lift = Lift(limited(first, old.first), limited(second, old.second), old.penalty)
    change = lift.scales / old.scales
    dual = scale(old.penalty * (primal - state.block), 1 / change, 1 / change)
    primal = scale(primal, change, change)
    penalty = _balanced(problem, lift, primal, dual, state.num_steps)
    penalty = jnp.clip(penalty, old.penalty / 30, old.penalty * 30)
    lift = lift._replace(penalty=penalty)
    return state._replace(block=primal - dual / penalty, primal=primal, lift=lift)


def _move(old: _Round) -> _Round:
    block, history = old.history.step(old.iterate.block, _RELAXATION * old.gap)
    state = old.iterate._replace(block=block, primal=project_psd(block))
    return _Round(state._replace(num_steps=state.num_steps + 1), history, old.gap)


def iterate(problem: Problem, state: Iterate, stopping: Stopping) -> Iterate:
    """Iterate until the error in `B` is about `rtol·distance + atol·‖target‖`."""
    last_step = state.num_steps + stopping.max_steps

    def is_running(state: Iterate) -> Array:
        return ~state.converged & ~state.is_hopeless & (state.num_steps < last_step)

    def advance(old: _Round, step: Array) -> _Round:
        # A round opens by measuring its gap, which needs no eigendecomposition.
        state, history, _ = rarely(step > 0, _move, old)
        gap, point = residual(problem, state)
        penalty, allowed = state.lift.penalty, stopping.tolerance(problem, point)
        gain = jnp.sqrt(jnp.maximum(jnp.mean(problem.row_units(state.lift) ** 2), penalty))
        # The distance that `t` could still gain: its gradient is on the diagonal.
        drift = 0.3 * penalty * norm(jnp.diagonal(gap)) / (problem.distance(point.matrix) + allowed)
        converged = (step > 0) & (jnp.maximum(gain * norm(gap), drift) <= allowed)
        return _Round(state._replace(point=point, converged=converged), history, gap)

    def one_round(state: Iterate) -> Iterate:
        start = _Round(state, Anderson.start(state.block), state.block)
        length = 1 + jnp.maximum(_FIRST_ROUND, state.num_steps // 4)
        state = bounded_loop(advance, start, length, lambda new: ~is_running(new.iterate)).iterate
        return rarely(is_running(state), lambda state: _rescale(problem, state), state)

    return while_loop(is_running, one_round, state._replace(converged=jnp.bool_(False)))
