"""`Splitting`: the nearest matrix that has a certificate."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from .._balls import CertifiedBalls
from .._checks import as_count, as_number
from .._control_flow import rarely
from .._spectral.clip import Store, clip
from .._spectral.matrices import norm, set_diagonal
from .._spectral.rounding import unit_of
from .._status import Status
from . import douglas_rachford
from .best_certificate import best_certificate
from .diagonal_repair import Repaired, repair_diagonal, wide_centre
from .douglas_rachford import Iterate
from .implicit import implicit_tangents
from .interface import AbstractSolver, Solution
from .lift import Problem
from .start import clipped_start, scalar_certificate

_PATIENCE = 20  # iterations after which a target near the set gets a better start
_NEAR = 0.05  # relative to the target's norm
_INTERIORS = (1e-3, 1e-2)  # how far inside the cone to aim for a strictly certified point


def _normalised(matrix: Array, balls: CertifiedBalls) -> tuple[Problem, Array]:
    """The problem in a unit, a power of two, that keeps its squares clear of overflow."""
    low, high = balls.certificate_range(matrix)
    unit = unit_of(jnp.abs(matrix) + low * balls.r + jnp.abs(balls.max_growth))
    problem = Problem(matrix / unit, balls.rescaled(unit), low / unit, high / unit, 0 * unit)
    return problem, unit


def _is_out_of_reach(matrix: Array, balls: CertifiedBalls) -> Array:
    """Whether a row or column is longer than `ρ/h` even without its diagonal entry."""
    squares = set_diagonal(balls.h * matrix, 0.0) ** 2
    longest = jnp.maximum(jnp.max(jnp.sum(squares, axis=0)), jnp.max(jnp.sum(squares, axis=1)))
    return longest > balls.alpha**2 + balls.h * balls.max_growth


class Splitting(AbstractSolver):
    """Finds the nearest matrix that has a certificate, by Douglas-Rachford splitting.

    Each iteration is one eigendecomposition of size 2n. Wherever it stops, a last step makes the
    result admissible: the tolerances only decide how near it is.

    Attributes:
        rtol: The error allowed in the result, relative to the distance moved.
        atol: The error allowed besides, relative to the norm of the input.
        max_steps: The limit on iterations.
    """

    rtol: float = eqx.field(default=1e-3, static=True)
    atol: float = eqx.field(default=1e-5, static=True)
    max_steps: int = eqx.field(default=500, static=True)

    def __check_init__(self) -> None:
        as_count(self.max_steps, "max_steps")
        if min(as_number(self.rtol, "rtol"), as_number(self.atol, "atol")) < 0:
            raise ValueError("rtol and atol must not be negative.")

    def _iterate(
        self, problem: Problem, state: Iterate, diagonal: bool, steps: ArrayLike
    ) -> Iterate:
        return douglas_rachford.iterate(problem, state, diagonal, self.rtol, self.atol, steps)

    def _tolerance(self, problem: Problem, state: Iterate) -> Array:
        return douglas_rachford.tolerance(problem, state.point, self.rtol, self.atol)

    def _converge(
        self, problem: Problem, t: Array, diagonal: bool, is_warm: bool
    ) -> tuple[Iterate, Array, Array]:
        """Iterate from the ball of `t`. Also returns a `t`, and whether it proves the target."""

        def best_t(_: Array) -> Array:
            return best_certificate(problem.target, problem.balls, problem.low, problem.high)[0]

        def restart(t: Array, old: Iterate) -> Iterate:
            state = douglas_rachford.begin(problem, *clipped_start(problem, t, diagonal), diagonal)
            # A whole clip is admissible, so it is nearer to the answer than to the target.
            is_close = norm(state.point.matrix - problem.target) <= self._tolerance(problem, state)
            return state._replace(num_steps=old.num_steps, converged=is_close & (not diagonal))

        def phase(carry: tuple) -> tuple:
            state, t, _, is_fresh, index = carry
            is_inside = is_fresh & problem.balls.proves(problem.target, t)
            is_open = ~is_inside & ~state.converged & (state.num_steps < self.max_steps)
            state = rarely(is_open & is_fresh, functools.partial(restart, t), state)
            steps = jnp.where(index == 0, min(_PATIENCE, self.max_steps), self.max_steps)
            advance = lambda old: self._iterate(problem, old, diagonal, steps - old.num_steps)
            state = rarely(is_open & ~state.converged, advance, state)
            # Near the set, splitting finds t slowly and Newton's method finds it fast.
            distance = norm(state.point.matrix - problem.target)
            is_slow = ~state.converged & (distance < _NEAR * norm(problem.target)) & (not is_warm)
            is_near = is_slow | (distance < 10 * self._tolerance(problem, state))
            is_fresh = (index == 0) & ~is_inside & is_near
            is_done = is_inside | (state.converged & ~is_fresh)
            index = jnp.where(is_done, 2, index + 1)
            return state, rarely(is_fresh, best_t, t), is_inside, is_fresh, index

        blank = douglas_rachford.blank(problem, t)
        carry = (blank, t, jnp.bool_(False), jnp.bool_(True), jnp.int32(0))
        return jax.lax.while_loop(lambda carry: carry[4] < 2, phase, carry)[:3]

    def _finish_diagonal(
        self,
        problem: Problem,
        state: Iterate,
        repair: Callable[[Array, Array], Repaired],
        unit: Array,
    ) -> Repaired:
        """Repair towards a wide ball; if that fails or costs much, towards a nearer inner point."""

        def distance(repaired: Repaired) -> Array:
            return norm(repaired.matrix / unit - problem.target)

        def is_poor(carry: tuple) -> Array:
            best, _, index = carry
            cost = distance(best) - norm(state.point.matrix - problem.target)
            is_costly = state.converged & (cost > 2 * self._tolerance(problem, state))
            return (index < len(_INTERIORS)) & (~best.proved | (is_costly & (index == 0)))

        def retry(carry: tuple) -> tuple:
            best, inner, index = carry
            tighter = problem._replace(interior=jnp.asarray(_INTERIORS, unit.dtype)[index])
            inner = self._iterate(tighter, inner, True, self.max_steps)
            trial = repair(jnp.diagonal(inner.point.matrix) * unit, inner.point.certificate * unit)
            is_better = trial.proved & (~best.proved | (distance(trial) < distance(best)))
            return optax.tree.where(is_better, trial, best), inner, index + 1

        centre, t = wide_centre(problem.balls, state.point.matrix, state.point.certificate)
        start = repair(centre * unit, t * unit), state, jnp.int32(0)
        return jax.lax.while_loop(is_poor, retry, start)[0]

    def solve(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        guess: Array | None,
        store: Store,
        warm: None = None,
    ) -> Solution:
        problem, unit = _normalised(matrix, balls)
        cold = lambda _: scalar_certificate(problem, diagonal)
        if guess is None:
            t = cold(None)
        else:
            in_range = jnp.clip(guess / unit, problem.low, problem.high)
            is_proved = balls.proves(matrix, guess)
            t = jnp.where(is_proved, guess / unit, in_range)
            # A certificate of another matrix or constraint is a worse start than none.
            is_near = jnp.max(jnp.abs(problem.balls.at(t).normalise(problem.target))) < 1.5
            t = rarely(~is_near, cold, t)
        is_hopeless = diagonal & _is_out_of_reach(matrix, balls)
        # With a zero target there is nothing to iterate on, and the repair below still fails.
        problem = problem._replace(target=jnp.where(is_hopeless, 0, problem.target))
        state, t, is_inside = self._converge(problem, t, diagonal, is_warm=guess is not None)
        if guess is not None:  # in another unit, rounding can fail a proof that only just holds
            t, is_inside = jnp.where(is_proved, guess / unit, t), is_inside | is_proved

        found = state.point.certificate
        if not diagonal:
            found = douglas_rachford.certificate_to_clip_with(problem, state)
        t = jnp.where(is_inside, t, found) * unit
        nearest = jnp.where(is_inside, matrix, state.point.matrix * unit)
        if diagonal:
            nearest = set_diagonal(matrix, jnp.diagonal(nearest))
            repair = functools.partial(repair_diagonal, balls, nearest, t, store)
            nearest, t, proved = self._finish_diagonal(problem, state, repair, unit)
        else:
            nearest, proved, _ = clip(balls.at(t), nearest, store)

        is_nearest = is_inside | state.converged
        status = Status.where(is_nearest, Status.successful, Status.max_steps_reached)
        is_euler_diagonal = diagonal & (balls.h > 0)
        failure = Status.where(is_euler_diagonal, Status.unreachable, Status.precision_exhausted)
        status = Status.where(proved, status, failure)
        return Solution(nearest, t, status, {"num_steps": state.num_steps}, state)

    def tangents(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        solution: Solution,
        tangents: tuple,
    ) -> tuple[Array, Array]:
        problem, _ = _normalised(matrix, balls)
        # The projection is homogeneous in (matrix, R₀, 1/h), so its derivative has no unit.
        is_inside = jnp.all(solution.matrix == matrix)
        return implicit_tangents(
            problem,
            solution.state,
            diagonal,
            is_inside,
            self.rtol,
            self.atol,
            self.max_steps,
            tangents,
        )
