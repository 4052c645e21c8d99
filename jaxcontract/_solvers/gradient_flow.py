"""`GradientFlow`: the talk's two-level method as a solver, with its result proved."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._balls import CertifiedBalls
from .._checks import as_count, as_positive
from .._constraint import Contraction
from .._control_flow import bounded_loop
from .._spectral.clip import spare_margins
from .._spectral.matrices import add_diagonal, norm
from .._spectral.rounding import epsilon, rounding, tiny, unit_of
from .._status import Status, has_failed
from . import corners
from .interface import AbstractSolver, Solution, Task
from .norm_preserving_flow import integrate, newton_step, restricted, violation
from .splitting import Splitting

# How many corners F sums over. Dozens are active at the answer, but above the enumeration limit
# each costs more, and the certified repair makes up for those that are missing.
_SMALL_SET, _LARGE_SET = 128, 8
_MAX_SHIFTS = 20


class _Level(NamedTuple):
    """The outer iteration."""

    epsilon: Float[Array, ""]
    direction: Float[Array, "n n"]
    working_set: corners.Corners
    lower_bound: Float[Array, ""]
    history: Float[Array, "steps 2"]  # ε and f(ε)
    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]
    num_flow_steps: Int[Array, ""]


class _Shifted(NamedTuple):
    matrix: Float[Array, "n n"]
    passes: Bool[Array, ""]
    shift: Float[Array, ""]  # the next one to try


def _is_small(matrix: Array) -> bool:
    return matrix.shape[-1] <= corners.ENUMERATION_LIMIT


def _worst_corners(
    matrix: Array, balls: CertifiedBalls, known: corners.Corners, seed: Array
) -> corners.Corners:
    """Swap the least violated known corners for the worst of all, or of those that ascent finds.

    Only a few are swapped. The rest hold `E` where it is, and without them the method cycles.
    """
    if len(known) == 2 ** len(matrix):
        return corners.all_corners(len(matrix))
    num_new = len(known) // 4
    worst_known = lambda values: known[jax.lax.top_k(values, len(known) - num_new)[1]]
    if _is_small(matrix):
        values, found = corners.enumerate_corners(matrix, balls)
        kept = worst_known(values[corners.positions(known)])
    else:
        kept = worst_known(jax.vmap(lambda d: corners.top_pair(matrix, balls, d)[0])(known))
        fresh = jax.random.bernoulli(jax.random.key(seed), shape=(num_new, len(matrix)))
        values, found = corners.ascend(matrix, balls, jnp.concatenate([kept[:1], fresh]))
    is_known = jnp.any(jnp.all(found[:, None] == kept[None], axis=-1), axis=1)
    new = found[jax.lax.top_k(jnp.where(is_known, -jnp.inf, values), num_new)[1]]
    return jnp.concatenate([kept, new])


def _shifted(task: Task) -> _Shifted:
    """`B - sI` for about the least `s` at which every corner passes. For small matrices."""
    balls = task.balls

    def advance(old: _Shifted, _: Array) -> _Shifted:
        matrix = task.store(add_diagonal(old.matrix, -1.02 * old.shift))
        value, corner = corners.worst_corner(matrix, balls)
        spare = spare_margins(matrix) * corners.value_error(matrix, balls)
        _, direction = corners.top_pair(matrix, balls, corner)
        fall = 2 * jnp.sum(corners.slopes(balls, corner) * direction**2) + epsilon(matrix)
        passes = value + spare / 2 <= balls.max_growth
        return _Shifted(matrix, passes, (value + spare - balls.max_growth) / fall)

    start = _Shifted(task.matrix, jnp.bool_(False), jnp.zeros_like(balls.max_growth))
    return bounded_loop(advance, start, 1 + _MAX_SHIFTS, until=lambda new: new.passes)


def _normalised(task: Task) -> tuple[Task, Array]:
    unit = unit_of(jnp.abs(task.matrix) + jnp.abs(task.balls.max_growth))
    return replace(task, matrix=task.matrix / unit, balls=task.balls.rescaled(unit)), unit


class GradientFlow(AbstractSolver):
    """The talk's method: a gradient flow for the direction `E`, and Newton's method for `ε`.

    It needs `euler_step=None`. It approaches the set from outside, so it ends with a repair. Up to
    n = 14 that is a small shift, confirmed on every corner, and the result can be nearer than any
    matrix with a certificate. Above that it is a projection by `Splitting`.

    Its `stats` are `epsilon` and `direction` before the repair; `epsilons` and `values`, the
    history of `ε` and `f(ε)`, padded with NaN; `lower_bound`, a proved bound on the distance to the
    exact set; `num_steps` and `num_flow_steps`.

    Attributes:
        rtol: Newton's method stops when its step is this small, relative to `ε`. The default is
            2e-4 up to n = 14, and 2e-2 above, where the repair decides the accuracy.
        max_steps: The limit on Newton steps.
        max_flow_steps: The limit on steps of the flow at each `ε`.
    """

    rtol: float | None = eqx.field(default=None, static=True)
    max_steps: int = eqx.field(default=60, static=True)
    max_flow_steps: int = eqx.field(default=300, static=True)

    differentiates_matrix: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if self.rtol is not None:
            as_positive(self.rtol, "rtol")
        as_count(self.max_steps, "max_steps")
        as_count(self.max_flow_steps, "max_flow_steps")

    def check_constraint(self, constraint: Contraction) -> None:
        if constraint.euler_step is not None:
            raise ValueError(
                "GradientFlow is for the exact flow, so it needs euler_step=None (in a NeuralODE, "
                "a tolerance). For fixed steps use Splitting()."
            )

    def cold_start(self, matrix: Float[Array, "*batch n n"]) -> tuple[Array, Array]:
        n = matrix.shape[-1]
        size = min(2**n, _SMALL_SET) if _is_small(matrix) else _LARGE_SET
        known = jax.random.bernoulli(jax.random.key(0), shape=(size, n))
        return jnp.zeros_like(matrix), jnp.broadcast_to(known, (*matrix.shape[:-2], size, n))

    def warm_start(self, solution: Solution) -> tuple[Array, Array]:
        return solution.state.direction, solution.state.working_set

    def _find_zero(self, task: Task) -> _Level:
        matrix, balls, delta = task.matrix, task.balls, task.balls.max_growth / 2
        rtol = self.rtol or (2e-4 if _is_small(matrix) else 2e-2)
        noise = rounding(matrix) * (norm(matrix) + jnp.abs(delta))

        def advance(level: _Level, step: Array) -> _Level:
            eps = level.epsilon
            known = _worst_corners(matrix + eps * level.direction, balls, level.working_set, step)
            slopes = corners.slopes(balls, known)
            # At ε = 0 nothing depends on E, and the best direction is simply -G.
            flow = integrate(
                level.direction, matrix, eps, slopes, delta, perturbation=task.perturbation,
                tolerance=jnp.where(eps > 0, rtol**0.5 / 2, jnp.inf), max_steps=self.max_flow_steps,
            )  # fmt: skip
            size = norm(flow.gradient) + tiny(matrix)
            # Away from the steady state, E and -G differ, and the step is cut back by as much. What
            # is left is a cutting plane's distance from A, so ε never passes the exact distance.
            cutback = eps * (1 + jnp.sum(flow.gradient * flow.direction) / size)
            doubled = newton_step(eps, flow.value, flow.gradient, multiplicity=2)
            total = violation(matrix + eps * flow.direction, slopes, delta).total
            bound = doubled - cutback - (noise + rounding(matrix) * eps) * total / size
            # If E had to turn, corners outside the working set may be violated now.
            has_turned = norm(flow.direction - level.direction) > rtol**0.5 / 2
            is_done = (doubled - eps <= rtol * eps + noise * total / size) & ~has_turned
            steepest = -flow.gradient / size
            return _Level(
                jnp.maximum(eps, doubled - cutback),
                jnp.where(eps > 0, flow.direction, steepest + level.direction),
                known,
                jnp.maximum(level.lower_bound, bound),
                level.history.at[step].set(jnp.stack([eps, flow.value])),
                is_done | ((eps == 0) & (flow.value == 0)),
                step + 1,
                level.num_flow_steps + flow.num_steps,
            )

        zero, none = jnp.zeros_like(delta), jnp.int32(0)
        history = jnp.full((self.max_steps, 2), jnp.nan, matrix.dtype)
        direction, known = self.cold_start(matrix) if task.warm is None else task.warm
        start = _Level(zero, direction, known, zero, history, jnp.bool_(False), none, none)
        return bounded_loop(advance, start, self.max_steps, until=lambda level: level.converged)

    def solve(self, task: Task) -> Solution:
        matrix, (scaled, unit) = task.matrix, _normalised(task)
        level = self._find_zero(scaled)
        direction = level.direction / (norm(level.direction) + tiny(matrix))
        outside = replace(task, matrix=matrix + level.epsilon * unit * direction)

        nearest, t, status, _, _ = Splitting().solve(outside)
        if _is_small(matrix):
            shifted, passes, _ = _shifted(outside)
            is_beaten = ~has_failed(status) & (norm(nearest - matrix) < norm(shifted - matrix))
            nearest = jnp.where(passes & ~is_beaten, shifted, nearest)
            status = Status.where(passes, Status.successful, status)
        is_cut_short = ~level.converged & (status == Status.successful)
        stats = {
            "epsilon": level.epsilon * unit,
            "direction": direction,
            "epsilons": level.history[:, 0] * unit,
            "values": level.history[:, 1] * unit**2,
            "lower_bound": level.lower_bound * unit,
            "num_steps": level.num_steps,
            "num_flow_steps": level.num_flow_steps,
        }
        status = Status.where(is_cut_short, Status.max_steps_reached, status)
        return Solution(nearest, t, status, stats, level._replace(direction=direction))

    def tangents(self, task: Task, solution: Solution, tangent: Task) -> tuple[Array, Array]:
        """The envelope theorem: the distance follows the multipliers `γ`, scaled to `‖G‖ = 1`."""
        no_derivative = jnp.nan * tangent.matrix
        if not _is_small(task.matrix):  # the result is the nearest certified matrix, to a percent
            certified = Splitting().solve(replace(task, guess=solution.certificate))
            return no_derivative, Splitting().tangents(task, certified, tangent)[1]
        level, (task, _) = solution.state, _normalised(task)
        # Just short of the zero, where the multipliers stand clear of rounding.
        eps, delta = level.epsilon * (1 - 1e-3), task.balls.max_growth / 2
        matrix, slopes = task.matrix, corners.slopes(task.balls, level.working_set)
        flow = integrate(
            level.direction, matrix, eps, slopes, delta, perturbation=task.perturbation
        )
        _, full, total = violation(matrix + eps * flow.direction, slopes, delta)
        size = norm(restricted(full, task.perturbation)) + tiny(matrix)
        slope = jnp.sum(full * tangent.matrix) - total / 2 * tangent.balls.max_growth
        return no_derivative, slope / size
