"""Fixed steps of the methods that can be proved. `diffeqsolve` would double their cost."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import as_count
from .._control_flow import vary_together
from .._runge_kutta import STAGES, exp_series
from .._spectral.rounding import epsilon
from .scaling import as_array

MAX_STEPS = 10**6
MAX_DIFFRAX_STEPS = 10**5  # diffrax merges the steps that end within 100 roundoffs of the last
_MAX_UNROLL = 16  # beyond this, compile time grows and run time does not fall


class RK4(diffrax.AbstractERK):
    """The classical Runge-Kutta method, which diffrax lacks. Its fixed steps can be proved."""

    tableau: ClassVar = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.array([1, -4, 2, 1]) / 6,  # against the midpoint rule
        c=np.array([0.5, 0.5, 1]),
    )
    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms: Any) -> int:
        return 4


# By exact type: a subclass may take other steps.
METHODS: dict[type, str] = {diffrax.Euler: "euler", diffrax.Heun: "heun", RK4: "rk4"}
SOLVERS = {method: solver() for solver, method in METHODS.items()}


class UnitSteps(diffrax.ConstantStepSize):
    """Steps of exactly 1. diffrax's own are fractions of the whole time, and so are rounded."""

    def adapt_step_size(self, t0: Any, t1: Any, *args: Any) -> Any:  # type: ignore[override]
        keep, start, _, *rest = super().adapt_step_size(t0, t1, *args)
        return keep, start, start + 1, *rest


def one_step(solver: Any, field: Callable, t: Any, x: Array, h: Any, args: Any) -> Array:
    if type(solver) is diffrax.Euler:
        term = diffrax.ODETerm(lambda _, x, args: field(t, x, args))
        return solver.step(term, 0.0, h, x, args, None, False)[0].astype(x.dtype)
    # diffrax's loop over the stages has no forward derivative, so unroll its tableau.
    slopes, end, tableau = [], x, solver.tableau
    for delay, row in zip((0, *tableau.c), (*tableau.a_lower, tableau.b_sol), strict=True):
        slopes.append(field(t + h * float(delay), end, args))
        end = x + sum(h * float(a) * slope for a, slope in zip(row, slopes, strict=True) if a)
    return end


def known_times(ts: Any) -> np.ndarray | None:
    """Checks a vector of times, and gives it in float64 unless it is traced."""
    if (ts := as_array(ts)).ndim != 1 or not len(ts):
        raise ValueError(f"ts must be a vector of times, got shape {ts.shape}.")
    if isinstance(ts, jax.core.Tracer):
        return None
    times = np.asarray(ts, np.float64)
    if not np.all(np.isfinite(times)) or np.any(np.diff(times) < 0):
        raise ValueError("ts must be finite, and must increase.")
    return times


def times_for_steps(ts: Any) -> np.ndarray:
    if (times := known_times(ts)) is None:
        raise TypeError("ts decides the number of steps, so it cannot be traced: close over it.")
    return times


def steps_to_reach(positions: np.ndarray) -> int:
    """For times that are counted in steps. Rounding in them does not cost a further step."""
    count = max(math.ceil(positions[-1] * (1 - 1e-7)), 1)
    return as_count(count, "The number of steps to the last time", MAX_STEPS)


def between_steps(states: Array, positions: Array, exponent: float = 0.0) -> Array:
    """Join the states by lines, travelled at the pace that keeps a bound `exp(exponent · step)`."""
    index = jnp.minimum(positions.astype(int), len(states) - 2)
    part = jnp.minimum(positions - index, 1)[:, None]
    if abs(exponent) > 1e-20:
        part = jnp.expm1(exponent * part) / math.expm1(exponent)
    return ((1 - part) * states[index] + part * states[index + 1]).astype(states.dtype)


class FixedSteps(NamedTuple):
    """`num_steps` steps of exactly `step` on `field(t, x, args)`, from the time `start`."""

    field: Callable[[Any, Array, Any], Array]
    solver: Any
    step: float
    num_steps: int
    start: Any = 0.0

    def __call__(self, x: Array, args: Any = None) -> tuple[Array, Array]:
        """The last state, and all the states after the first."""

        def advance(x: Array, t: Array) -> tuple[Array, Array]:
            x = one_step(self.solver, self.field, t, x, self.step, args)
            return x, x

        # The state takes on the dtype and the mesh axes that a step would give it.
        slope = self.field(self.start, x, args)
        x, _ = vary_together((x.astype(jnp.result_type(x, slope)), slope))
        times = self.start + self.step * jnp.arange(self.num_steps, dtype=float)
        return jax.lax.scan(advance, x, times, unroll=min(self.num_steps, _MAX_UNROLL))

    def rounding_error(
        self, x: Array, reach: Array, lipschitz: Array, field_error: "FieldError"
    ) -> Float[Array, ""]:
        """See `AbstractBlock.rounding_error`. `lipschitz` bounds all the steps together."""
        states = jnp.concatenate([x.reshape(1, -1), self(x)[1].reshape(self.num_steps, -1)])
        growth, (relative, gain, offset) = jnp.maximum(lipschitz, 1), field_error
        size = jnp.max(jnp.linalg.norm(states, axis=1)) + growth * reach
        # The later stages of a step amplify an earlier one's error, and each sum rounds too.
        stages = STAGES[METHODS[type(self.solver)]]
        amplified = 1 + exp_series(self.step * gain, stages - 1)
        per_slope = self.num_steps * growth * amplified * self.step * relative
        per_size = per_slope * gain + self.num_steps * growth * amplified * epsilon(states)
        # The error itself adds to the size of the states, twice over.
        error = (per_size * size + per_slope * offset) / (1 - 2 * per_size)
        return jnp.where(per_size < 0.5, error, jnp.inf)


class FieldError(NamedTuple):
    """Within `r` of a state `x`, a field errs by `relative · (gain · (‖x‖ + r) + offset)`."""

    relative: float
    gain: Float[Array, ""]
    offset: Float[Array, ""]
