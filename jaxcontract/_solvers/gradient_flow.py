"""`GradientFlow`: the talk's two-level method as a solver, with its result proved."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._balls import CertifiedBalls
from .._checks import as_count, as_positive
from .._constraint import Contraction
from .._spectral.clip import Store, spare_margins
from .._spectral.matrices import add_diagonal, norm
from .._spectral.rounding import epsilon, rounding, tiny, unit_of
from .._status import Status, has_failed
from . import corners
from .interface import AbstractSolver, Solution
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


def _shifted(matrix: Array, balls: CertifiedBalls, store: Store) -> tuple[Array, Bool[Array, ""]]:
    """`B - sI` for about the least `s` at which every corner passes. For small matrices."""

    def examined(matrix: Array, count: Array) -> tuple:
        value, corner = corners.worst_corner(matrix, balls, None, 1)
        spare = spare_margins(matrix) * corners.value_error(matrix, balls)
        direction = corners.top_pair(matrix, balls, corner)[1]
        fall = 2 * jnp.sum(corners.slopes(balls, corner) * direction**2) + epsilon(matrix)
        return (
            matrix,
            value + spare / 2 <= balls.max_growth,
            (value + spare - balls.max_growth) / fall,
            count,
        )

    def shift(carry: tuple) -> tuple:
        return examined(store(add_diagonal(carry[0], -1.02 * carry[2])), carry[3] + 1)

    start = examined(store(matrix), jnp.int32(0))
    return jax.lax.while_loop(lambda c: ~c[1] & (c[3] < _MAX_SHIFTS), shift, start)[:2]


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

    @staticmethod
    def check_constraint(constraint: Contraction) -> None:
        if constraint.euler_step is not None:
            raise ValueError(
                "GradientFlow is for the exact flow, so it needs euler_step=None (in a NeuralODE, "
                "a solver other than Euler's). For Euler steps use Splitting()."
            )

    def cold_start(self, matrix: Float[Array, "*batch n n"]) -> tuple[Array, Array]:
        n = matrix.shape[-1]
        size = min(2**n, _SMALL_SET) if _is_small(matrix) else _LARGE_SET
        known = jax.random.bernoulli(jax.random.key(0), shape=(size, n))
        return jnp.zeros_like(matrix), jnp.broadcast_to(known, (*matrix.shape[:-2], size, n))

    def warm_start(self, solution: Solution) -> tuple[Array, Array]:
        return solution.state.direction, solution.state.working_set

    def _find_zero(
        self, matrix: Array, balls: CertifiedBalls, diagonal: bool, warm: tuple
    ) -> _Level:
        delta, perturbation = balls.max_growth / 2, "diagonal" if diagonal else "full"
        rtol = self.rtol or (2e-4 if _is_small(matrix) else 2e-2)
        noise = rounding(matrix) * (norm(matrix) + jnp.abs(delta))

        def step(level: _Level) -> _Level:
            eps = level.epsilon
            known = _worst_corners(
                matrix + eps * level.direction, balls, level.working_set, level.num_steps
            )
            slopes = corners.slopes(balls, known)
            # At ε = 0 nothing depends on E, and the best direction is simply -G.
            flow = integrate(
                level.direction, matrix, eps, slopes, delta, perturbation=perturbation,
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
                level.history.at[level.num_steps].set(jnp.stack([eps, flow.value])),
                is_done | ((eps == 0) & (flow.value == 0)),
                level.num_steps + 1,
                level.num_flow_steps + flow.num_steps,
            )

        zero, none = jnp.zeros_like(delta), jnp.int32(0)
        history = jnp.full((self.max_steps, 2), jnp.nan, matrix.dtype)
        start = _Level(zero, *warm, zero, history, jnp.bool_(False), none, none)  # type: ignore[call-arg]
        return jax.lax.while_loop(
            lambda level: ~level.converged & (level.num_steps < self.max_steps), step, start
        )

    def solve(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        guess: Array | None,
        store: Store,
        warm: Any,
    ) -> Solution:
        unit = unit_of(jnp.abs(matrix) + jnp.abs(balls.max_growth))
        warm = self.cold_start(matrix) if warm is None else warm
        level = self._find_zero(matrix / unit, balls.rescaled(unit), diagonal, warm)
        direction = level.direction / (norm(level.direction) + tiny(matrix))
        outside = matrix + level.epsilon * unit * direction

        nearest, t, status, _, _ = Splitting().solve(outside, balls, diagonal, guess, store, None)
        if _is_small(matrix):
            shifted, passes = _shifted(outside, balls, store)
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

    def tangents(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        solution: Solution,
        tangents: tuple,
    ) -> tuple[Array, Array]:
        """The envelope theorem: the distance follows the multipliers `γ`, scaled to `‖G‖ = 1`."""
        no_derivative = jnp.nan * tangents[0]
        if not _is_small(matrix):  # the result is then the nearest certified matrix, to a percent
            certified = Splitting().solve(
                matrix, balls, diagonal, solution.certificate, lambda b: b, None
            )
            return no_derivative, Splitting().tangents(
                matrix, balls, diagonal, certified, tangents
            )[1]
        level, unit = solution.state, unit_of(jnp.abs(matrix) + jnp.abs(balls.max_growth))
        # Just short of the zero, where the multipliers stand clear of rounding.
        problem = (
            matrix / unit,
            level.epsilon * (1 - 1e-3),
            corners.slopes(balls, level.working_set),
            balls.max_growth / 2 / unit,
        )
        flow = integrate(level.direction, *problem, perturbation="diagonal" if diagonal else "full")
        _, full, total = violation(problem[0] + problem[1] * flow.direction, *problem[2:])
        size = norm(restricted(full, diagonal)) + tiny(matrix)
        return no_derivative, jnp.sum(full / size * tangents[0]) - total / size * tangents[1] / 2
