"""`Splitting`: the nearest matrix that has a certificate."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks import as_count, as_number
from .._control_flow import bounded_loop, rarely
from .._spectral.clip import clip
from .._spectral.matrices import norm
from .._status import Status
from .best_certificate import best_certificate
from .diagonal_repair import Repaired, repair_diagonal
from .douglas_rachford import Iterate, Stopping, begin, blank, certificate_to_clip_with, iterate
from .implicit import implicit_tangents
from .interface import AbstractSolver, Solution, Task
from .lift import Problem
from .start import clipped_start, scalar_certificate

_PATIENCE = 20  # iterations after which a target near the set gets a better start
_NEAR = 0.05  # relative to the target's norm


class _Phase(NamedTuple):
    state: Iterate
    t: Float[Array, " n"]  # to start from
    is_fresh: Bool[Array, ""]  # whether `t` is still to be tried
    is_inside: Bool[Array, ""]  # whether it proves the target


def _converge(problem: Problem, t: Array, stopping: Stopping, is_warm: bool) -> _Phase:
    """Iterate from the ball of `t`, and start again from a better `t` if the target is near."""
    target, balls = problem.target, problem.balls

    def restart(t: Array, old: Iterate) -> Iterate:
        state = begin(problem, *clipped_start(problem, t))
        # A whole clip is admissible, so it is nearer to the answer than to the target.
        is_close = problem.distance(state.point.matrix) <= stopping.tolerance(problem, state.point)
        converged = is_close & (problem.perturbation != "diagonal")
        return state._replace(num_steps=old.num_steps, converged=converged)

    def advance(old: _Phase, step: Array) -> _Phase:
        state, t, is_fresh, _ = old
        is_inside = is_fresh & balls.proves(target, t)
        is_open = ~is_inside & ~state.converged & (state.num_steps < stopping.max_steps)
        state = rarely(is_open & is_fresh, lambda state: restart(t, state), state)
        end = jnp.where(step == 0, jnp.minimum(_PATIENCE, stopping.max_steps), stopping.max_steps)
        run = lambda state: iterate(
            problem, state, stopping._replace(max_steps=end - state.num_steps)
        )
        state = rarely(is_open & ~state.converged, run, state)
        # Near the set, splitting finds t slowly and Newton's method finds it fast.
        distance = problem.distance(state.point.matrix)
        is_slow = ~state.converged & (distance < _NEAR * norm(target)) & (not is_warm)
        is_near = is_slow | (distance < 10 * stopping.tolerance(problem, state.point))
        is_fresh = (step == 0) & ~is_inside & ~state.is_hopeless & is_near
        best_t = lambda _: best_certificate(target, balls, problem.low, problem.high).certificate
        return _Phase(state, rarely(is_fresh, best_t, t), is_fresh, is_inside)

    is_done = lambda phase: phase.is_inside | (phase.state.converged & ~phase.is_fresh)
    start = _Phase(blank(problem, t), t, jnp.bool_(True), jnp.bool_(False))
    return bounded_loop(advance, start, 2, until=is_done)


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

    @property
    def _stopping(self) -> Stopping:
        return Stopping(self.rtol, self.atol, self.max_steps)

    def solve(self, task: Task) -> Solution:
        problem, guess = Problem.of(task), task.guess
        unit, is_diagonal = problem.unit, task.perturbation == "diagonal"
        if guess is None:
            t = scalar_certificate(problem)
        else:
            is_proved = task.balls.proves(task.matrix, guess)
            t = jnp.where(
                is_proved, guess / unit, jnp.clip(guess / unit, problem.low, problem.high)
            )
            # A certificate of another matrix or constraint is a worse start than none.
            is_near = jnp.max(jnp.abs(problem.balls.at(t).normalise(problem.target))) < 1.5
            t = rarely(~is_near, lambda _: scalar_certificate(problem), t)
        state, t, _, is_inside = _converge(problem, t, self._stopping, is_warm=guess is not None)
        if guess is not None:  # in another unit, rounding can fail a proof that only just holds
            t, is_inside = jnp.where(is_proved, guess / unit, t), is_inside | is_proved

        found = state.point.certificate if is_diagonal else certificate_to_clip_with(problem, state)
        t = jnp.where(is_inside, t, found) * unit
        nearest = jnp.where(is_inside, task.matrix, state.point.matrix * unit)
        if is_diagonal:
            unproved = Repaired(nearest, t, jnp.bool_(False))
            nearest, t, proved = repair_diagonal(task, unproved, state, self._stopping)
        else:
            clipped = clip(task.balls.at(t), nearest, task.store)
            nearest, proved = clipped.matrix, clipped.proved

        is_nearest = is_inside | state.converged
        status = Status.where(is_nearest, Status.successful, Status.max_steps_reached)
        is_euler_diagonal = is_diagonal & (task.balls.h > 0)
        failure = Status.where(is_euler_diagonal, Status.unreachable, Status.precision_exhausted)
        status = Status.where(proved, status, failure)
        return Solution(nearest, t, status, {"num_steps": state.num_steps}, state)

    def tangents(self, task: Task, solution: Solution, tangent: Task) -> tuple[Array, Array]:
        return implicit_tangents(task, solution, tangent, self._stopping)
