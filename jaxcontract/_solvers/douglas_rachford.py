"""Douglas-Rachford between the semidefinite cone and the entries of the certificate's block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._control_flow import rarely
from .._spectral.matrices import norm, scale
from .._spectral.psd import project_psd
from .._spectral.rounding import epsilon, tiny
from .anderson import Anderson
from .lift import Lift, Point, Problem

_RELAXATION = 1.8
_FIRST_ROUND = 9  # iterations between rescalings, until a quarter of the count so far is more


class Iterate(NamedTuple):
    """`block` is `primal`, which is its positive part, minus the dual over the penalty."""

    block: Float[Array, "2n 2n"]
    primal: Float[Array, "2n 2n"]
    lift: Lift
    point: Point
    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]


def _geometric_mean(values: Array) -> Array:
    return jnp.exp(jnp.mean(jnp.log(values)))


def _unit(problem: Problem, lift: Lift) -> Array:
    return _geometric_mean(problem.row_units(lift))


def _balanced(problem: Problem, lift: Lift, primal: Array, dual: Array, num_steps: Array) -> Array:
    """The penalty at which primal and dual weigh the same, with a floor.

    A high floor is fastest on most problems. Those that outlast it are waiting for `t`, which moves
    by the dual over the penalty, so the floor sinks.
    """
    floor = jnp.maximum(0.3 / (1 + num_steps.astype(dual.dtype) / 3), 0.003)
    return jnp.maximum(norm(dual) / (norm(primal) + tiny(dual)), floor * _unit(problem, lift) ** 2)


def begin(
    problem: Problem, point: Point, multiplier: Float[Array, "n n"], diagonal: bool
) -> Iterate:
    first, second = map(jax.lax.rsqrt, problem.natural_sizes(point))
    lift = Lift(first, second, jnp.ones((), first.dtype))
    primal, dual = problem.block(lift, point), problem.dual(lift, point, multiplier)
    lift = lift._replace(penalty=_balanced(problem, lift, primal, dual, jnp.int32(0)))
    block = primal - dual / lift.penalty
    # A whole clip and its multiplier are complementary already. Its diagonal alone is not.
    primal = project_psd(block) if diagonal else primal
    return Iterate(block, primal, lift, point, jnp.bool_(False), jnp.int32(0))


def blank(problem: Problem, t: Array) -> Iterate:
    """A valid iterate that has not moved the target, for a loop to start from."""
    ones = jnp.ones_like(t)
    lift, point = Lift(ones, ones, ones[0]), Point(problem.target, t, problem.least_slack(t))
    block = jnp.eye(2 * len(t), dtype=t.dtype)
    return Iterate(block, block, lift, point, jnp.bool_(False), jnp.int32(0))


def tolerance(problem: Problem, point: Point, rtol: float, atol: float) -> Array:
    """The error allowed in `point.matrix`."""
    size = norm(problem.target) + jnp.abs(problem.balls.max_growth) + problem.low * problem.balls.r
    return rtol * norm(point.matrix - problem.target) + max(atol, 8 * epsilon(size)) * size


def residual(
    problem: Problem, state: Iterate, diagonal: bool
) -> tuple[Float[Array, "2n 2n"], Point]:
    """What is zero at a fixed point."""
    goal = 2 * state.primal - state.block
    point = problem.prox(state.lift, goal, state.point.certificate, diagonal)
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
    first, second = (
        jnp.clip(jax.lax.rsqrt(size), before / 10**0.5, before * 10**0.5)
        for size, before in zip(problem.natural_sizes(state.point), old[:2], strict=True)
    )
    lift = Lift(first, second, old.penalty)
    change = lift.scales / old.scales
    dual = scale(old.penalty * (primal - state.block), 1 / change, 1 / change)
    primal = scale(primal, change, change)
    penalty = jnp.clip(
        _balanced(problem, lift, primal, dual, state.num_steps), old.penalty / 30, old.penalty * 30
    )
    lift = lift._replace(penalty=penalty)
    return state._replace(block=primal - dual / penalty, primal=primal, lift=lift)


def iterate(
    problem: Problem, state: Iterate, diagonal: bool, rtol: float, atol: float, max_steps: ArrayLike
) -> Iterate:
    """Iterate until the error in `B` is about `rtol·distance + atol·‖target‖`."""
    last_step = state.num_steps + max_steps

    def is_running(state: Iterate) -> Array:
        return ~state.converged & (state.num_steps < last_step)

    def one_round(state: Iterate) -> Iterate:
        end = state.num_steps + jnp.maximum(_FIRST_ROUND, state.num_steps // 4)
        units = problem.row_units(state.lift)
        gain = jnp.maximum(jnp.sqrt(jnp.mean(units**2)), jnp.sqrt(state.lift.penalty))

        def step(carry: tuple) -> tuple:
            state, history, gap, can_move = carry

            def move(before: tuple[Iterate, Anderson]) -> tuple[Iterate, Anderson]:
                block, history = before[1].step(before[0].block, _RELAXATION * gap)
                primal, num_steps = project_psd(block), before[0].num_steps + 1
                return before[0]._replace(block=block, primal=primal, num_steps=num_steps), history

            # A round opens by measuring its gap, which needs no eigendecomposition.
            state, history = rarely(can_move, move, (state, history))
            gap, point = residual(problem, state, diagonal)
            distance = norm(point.matrix - problem.target)
            allowed = tolerance(problem, point, rtol, atol)
            # The distance that `t` could still gain: its gradient is on the diagonal.
            drift = 0.3 * state.lift.penalty * norm(jnp.diagonal(gap)) / (distance + allowed)
            converged = can_move & (jnp.maximum(gain * norm(gap), drift) <= allowed)
            return state._replace(point=point, converged=converged), history, gap, jnp.bool_(True)

        state = jax.lax.while_loop(
            lambda carry: is_running(carry[0]) & (carry[0].num_steps < end),
            step,
            (state, Anderson.start(state.block), state.block, jnp.bool_(False)),
        )[0]
        return rarely(is_running(state), lambda state: _rescale(problem, state), state)

    return jax.lax.while_loop(is_running, one_round, state._replace(converged=jnp.bool_(False)))
