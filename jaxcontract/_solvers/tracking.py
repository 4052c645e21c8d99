"""Follow the nearest admissible matrix through training, with a little work at each step.

The matrix is moved into the ball of the current `t`, and `t` drifts down the gradient of half the
squared displacement, so that the ball goes where the optimiser is pushing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._balls import CertifiedBalls
from .._control_flow import bounded_loop, rarely
from .._project import solve_one
from .._spectral.ball import Excess
from .._spectral.clip import clip_by_products, excess_part
from .._spectral.matrices import add_diagonal, diagonal, matmul, norm
from .._spectral.rounding import tiny
from .._status import Status, has_failed, proof_status
from .diagonal_repair import Repaired, towards, wide_centre
from .interface import AbstractSolver, Task
from .splitting import Splitting

_LONGEST_DRIFT = 0.1  # at one clip, of the distance to the nearer end of the range of t
_GAIN_UP, _GAIN_DOWN = 1.2, 0.7
_MOMENTUM = 0.8  # the gain is limited by the stiffest direction of t; this speeds up the rest
_DIAGONAL_STEPS = 10


class Drift(NamedTuple):
    """The move of `t` that the next step makes: `-gain · velocity`, in units of its room."""

    slope: Float[Array, " n"]
    velocity: Float[Array, " n"]
    gain: Float[Array, ""]

    @classmethod
    def start(cls, t: Float[Array, "*batch n"]) -> "Drift":
        return cls(jnp.zeros_like(t), jnp.zeros_like(t), jnp.ones(t.shape[:-1], t.dtype))

    def follow(self, slope: Array) -> "Drift":
        """Speed up while successive slopes agree, and back off when they swing."""
        slope = jnp.nan_to_num(slope, posinf=0, neginf=0)
        velocity = slope + _MOMENTUM * self.velocity
        agreement = jnp.sum(slope * self.slope)
        can_grow = (agreement > 0) & (self.gain * norm(velocity) < _LONGEST_DRIFT)
        gain = jnp.where(can_grow, self.gain * _GAIN_UP, self.gain)
        gain = jnp.where(agreement < 0, gain * _GAIN_DOWN, gain)
        return Drift(slope, velocity, jnp.clip(gain, 0.01, 1e12))

    def follow_in_range(
        self, balls: CertifiedBalls, weight: Array, t: Array, by_t: Array
    ) -> "Drift":
        """`follow`, for a slope by `t` itself."""
        return self.follow(by_t * _room(balls, t, *balls.certificate_range(weight)))


class Tracked(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    drift: Drift
    warm: Any  # an exact solver's own
    slack: Float[Array, ""]
    status: Status = Status.successful
    slow: Bool[ArrayLike, ""] = False
    off_diagonal: Bool[ArrayLike, ""] = False


class _Descent(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    excess: Excess
    proved: Bool[Array, ""]
    slope: Float[Array, " n"]  # for `Drift.follow`
    is_wild: Bool[Array, ""]


def _room(balls: CertifiedBalls, t: Array, low: Array, high: Array) -> Array:
    """The scale on which the ball changes with `t`: the distance to the nearer end of its range."""
    return jnp.maximum(jnp.minimum(t - low, high - t), 1e-3 * balls.r * t)


def drifted(balls: CertifiedBalls, matrix: Array, t: Array, drift: Drift) -> Float[Array, " n"]:
    low, high = balls.certificate_range(matrix)
    move = jnp.clip(drift.gain * drift.velocity, -_LONGEST_DRIFT, _LONGEST_DRIFT)
    # When δ falls past t, the ball at the very end of the range would flatten the matrix.
    restart = jnp.minimum(1.2 * low, (low + high) / 2)
    t = jnp.where(t > 0.999 * low, t - move * _room(balls, t, low, high), restart)
    return jnp.clip(t, low, high)


def _slopes(balls: CertifiedBalls, matrix: Array, t: Array, normal: Array) -> tuple[Array, Array]:
    """The derivatives of `⟨normal, X⟩` by the matrix's diagonal and by `t`."""
    ball = balls.at(t)
    left_rate, right_rate = balls.log_slopes(t)
    products = normal * ball.normalise(matrix)
    by_diagonal = diagonal(normal) * ball.left * ball.right
    by_scales = jnp.sum(products, axis=1) * left_rate + jnp.sum(products, axis=0) * right_rate
    return by_diagonal, by_scales + balls.centre_slope * by_diagonal


def _descend(task: Task, t: Array, reach: Array) -> _Descent:
    """Polyak steps on the diagonal and `t` together, until the check passes. It may give up."""
    balls = task.balls
    low, high = balls.certificate_range(task.matrix)

    def examined(matrix: Array, t: Array, slope: Array, is_wild: Array) -> _Descent:
        excess = balls.at(t).excess(matrix)
        return _Descent(matrix, t, excess, excess.is_negative() & ~is_wild, slope, is_wild)

    def step(state: _Descent, count: Array) -> _Descent:
        current, t = state.matrix, state.certificate
        part = excess_part(state.excess, reach)
        weights = matmul(part, part)  # on the violated directions, and mostly on the worst
        total = jnp.sum(diagonal(weights)) + tiny(t)
        violation = norm(weights) / jnp.sqrt(total)
        normal = 2 * matmul(balls.at(t).normalise(current), weights) / total
        by_diagonal, by_t = _slopes(balls, current, t, normal)

        # Steepest descent in the ball's size and the diagonal's offset from the ball's centre.
        # Growing the ball helps every direction at once; it stops where the range of t ends.
        room = _room(balls, t, low, high)
        t_move = (balls.centre_slope * by_diagonal - by_t) * (room / t / balls.c) ** 2
        move = -by_diagonal - balls.centre_slope * t_move
        fall = -jnp.sum(by_diagonal * move + by_t * t_move)
        length = (1.2 + 0.3 * count.astype(t.dtype)) * violation / (fall + tiny(t))
        is_wild = ~(length * jnp.max(jnp.abs(t_move) / (room + tiny(t))) < 0.5) | ~(violation < 1)

        stepped = task.store(add_diagonal(current, length * move))
        slope = state.slope + violation * by_t * room / 4
        return examined(stepped, jnp.clip(t + length * t_move, low, high), slope, is_wild)

    start = examined(task.matrix, t, jnp.zeros_like(t), jnp.bool_(False))
    return bounded_loop(step, start, _DIAGONAL_STEPS, until=lambda end: end.proved | end.is_wild)


def solve_exactly(solver: AbstractSolver, task: Task, state: Tracked, may_widen: bool) -> Tracked:
    """With `may_widen`, a diagonal perturbation that fails moves the other entries too."""

    def solved(solver: AbstractSolver, task: Task) -> Tracked:
        end = solve_one(solver, task)
        warm = None if task.warm is None else solver.warm_start(end)
        found = state._replace(matrix=end.matrix, certificate=end.certificate, status=end.status)
        return found._replace(warm=state.warm if warm is None else warm)

    end = solved(solver, task)
    if task.perturbation != "diagonal" or not may_widen:
        return end
    wider = Task(task.matrix, task.balls, "diagonal first", task.guess, task.store)
    widen = lambda _: solved(Splitting(), wider)._replace(off_diagonal=True)
    return rarely(has_failed(end.status), widen, end)


def track(task: Task, state: Tracked, start: Array, slack: Array, may_widen: bool) -> Tracked:
    """Move `t`, and the matrix into its ball. `start` is the `X` of the weight before the step."""
    balls, matrix = task.balls, task.matrix
    t = drifted(balls, matrix, state.certificate, state.drift)
    ball = balls.at(t)
    reach = norm(ball.normalise(matrix) - start)
    if task.perturbation == "diagonal":
        found = _descend(task, t, reach)
        state = state._replace(
            matrix=found.matrix,
            certificate=found.certificate,
            drift=state.drift.follow(found.slope),
        )

        def slow(state: Tracked) -> Tracked:
            if may_widen:
                return solve_exactly(Splitting(), task, state, may_widen)
            given = Repaired(matrix, t, found.proved)
            shifted, new_t, proved = towards(task, given, *wide_centre(task, given))
            return state._replace(matrix=shifted, certificate=new_t, status=proof_status(proved))

        return rarely(~found.proved, slow, state._replace(slow=~found.proved))
    end = clip_by_products(ball, matrix, reach, slack, task.store, may_stay=False)
    _, slope = _slopes(balls, end.matrix, t, ball.as_normal(matrix - end.matrix))
    drift = state.drift.follow_in_range(balls, matrix, t, slope)
    return Tracked(end.matrix, t, drift, None, end.slack, proof_status(end.proved), end.slow)
