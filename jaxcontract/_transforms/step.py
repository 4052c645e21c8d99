"""What `keep_contractive` does to one matrix in one step.

With `at_once` a step has no branch. If it fails, that only means that it needs one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, UInt32

from .._balls import CertifiedBalls
from .._control_flow import rarely
from .._project import solve_one
from .._solvers.best_certificate import search
from .._solvers.interface import AbstractSolver, Task
from .._solvers.splitting import Splitting
from .._solvers.tracking import Drift, drifted, track_diagonal, track_full
from .._spectral.ball import NormBall, contains
from .._spectral.clip import clip_by_products, orthonormalise
from .._spectral.matrices import norm
from .._status import Status, has_failed, proof_status

# Averaging or restoring proved weights rounds them. That is no misuse, so the recheck is lenient.
_LENIENCE = -4.0
_FINGERPRINT_ENTRIES = 4096


class Memory(NamedTuple):
    """What is kept about a weight between steps. A capped weight needs only the fingerprint."""

    fingerprint: UInt32[Array, ""]
    certificate: Array | None = None  # only for a weight that has no node to hold it
    drift: Drift | None = None
    max_growth: Float[Array, ""] | None = None  # of the last step
    loosest_growth: Float[Array, ""] | None = None  # an average of past weights meets only this
    warm: Any = None  # the exact solver's own


class Step(NamedTuple):
    update: Array
    certificate: Array | None
    memory: Memory
    distance: Float[Array, ""]
    slow: Bool[Array, ""]
    status: Status


def fingerprint(matrix: Array) -> UInt32[Array, ""]:
    """A sum of bit patterns: exact in any order, so every device and compilation agrees on it."""
    # A misplaced transform changes every row, so a large matrix needs only some of them summed.
    rows = matrix[:: max(1, matrix.size // _FINGERPRINT_ENTRIES)]
    return jnp.sum(jax.lax.bitcast_convert_type(rows, jnp.uint32), dtype=jnp.uint32)


class _Proposal(NamedTuple):
    """The optimiser's step, and how `optax.apply_updates` will round a change to it."""

    weight: Array
    update: Array
    matrix: Array  # where the step ends
    is_finite: Bool[Array, ""]

    @classmethod
    def of(cls, weight: Array, update: Array) -> "_Proposal":
        # Fused into the sum below, the update's last product would skip a rounding that the stored
        # weight gets. A GPU's compiler stops at the barrier, and a CPU's at the choice.
        update = jax.lax.optimization_barrier(update.astype(weight.dtype))
        update = jnp.where(jnp.isfinite(update), update, jnp.nan)
        return cls(weight, update, weight + update, jnp.isfinite(norm(weight + update)))

    def update_to(self, matrix: Array) -> Array:
        return jnp.where(matrix == self.matrix, self.update, matrix - self.weight)

    def store(self, matrix: Array) -> Array:
        return jnp.where(matrix == self.matrix, matrix, self.weight + (matrix - self.weight))

    def conclude(
        self, matrix: Array, t: Array | None, old: Memory, new: Memory, slow: Array, status: Status
    ) -> Step:
        """A step that is not finite, or not proved, shows as NaN and leaves the memory alone."""
        status = Status.where(self.is_finite, status, Status.successful)
        is_good = self.is_finite & ~has_failed(status)
        update = jnp.where(is_good, self.update_to(matrix), jnp.nan)
        new = new._replace(fingerprint=fingerprint(matrix))
        distance = jnp.where(is_good, norm(matrix - self.matrix), 0)
        return Step(
            update, t, optax.tree.where(is_good, new, old), distance, slow & is_good, status
        )

    def was_changed(self, memory: Memory) -> Bool[Array, ""]:
        return self.is_finite & (fingerprint(self.weight) != memory.fingerprint)


def capped_step(
    orthonormal: bool, max_norm: float, weight: Array, update: Array, memory: Memory, at_once: bool
) -> Step:
    proposal, ball = _Proposal.of(weight, update), NormBall(max_norm)
    is_misused = proposal.was_changed(memory)
    if not at_once:
        recheck = lambda _: ~contains(ball, weight, _LENIENCE)
        is_misused = rarely(is_misused, recheck, jnp.bool_(False))
    moved = norm(ball.normalise(proposal.update))
    if orthonormal:
        move = orthonormalise
        clipped = move(ball, proposal.matrix, moved == 0, proposal.store)
    else:
        clip = clip_by_products
        clipped = clip(ball, proposal.matrix, moved, proposal.store)
    status = Status.where(is_misused, Status.changed_after_proof, proof_status(clipped.proved))
    return proposal.conclude(clipped.matrix, None, memory, memory, clipped.slow, status)


def _recheck(balls: CertifiedBalls, weight: Array, t: Array, is_own: bool) -> tuple[Array, Array]:
    """Whether weights that were changed since their proof are inadmissible, and a `t` for them."""
    if is_own:  # t travelled with the weights, so it is the one to ask
        return ~balls.proves(weight, t, _LENIENCE), t

    def search_again(_: tuple) -> tuple[Array, Array]:
        # The state's t belongs to the last weights, and need not prove an average or a checkpoint.
        best = search(weight, balls, sharpness=1e-5, stop_when_clear=True)
        return best.floor > balls.max_growth, best.certificate

    return rarely(~balls.proves(weight, t, _LENIENCE), search_again, (jnp.bool_(False), t))


class _Moved(NamedTuple):
    matrix: Array
    certificate: Array
    status: Status
    slow: Bool[Array, ""]
    memory: Any


def _exact(
    solver: AbstractSolver,
    balls: CertifiedBalls,
    diagonal: bool,
    proposal: _Proposal,
    t: Array,
    memory: Any,
) -> _Moved:
    perturbation = "diagonal" if diagonal else "full"
    task = Task(proposal.matrix, balls, perturbation, t, proposal.store, memory.warm)
    solution = solve_one(solver, task)
    memory = memory._replace(warm=solver.warm_start(solution))
    return _Moved(solution.matrix, solution.certificate, solution.status, jnp.bool_(False), memory)


def _tracked(
    balls: CertifiedBalls,
    diagonal: bool,
    proposal: _Proposal,
    old_t: Array,
    memory: Any,
    at_once: bool,
) -> _Moved:
    # A weight that is not being updated, as when its optimiser is set_to_zero, stays put.
    is_still = (norm(proposal.update) == 0) & (balls.max_growth == memory.max_growth)
    t = jnp.where(is_still, old_t, drifted(balls, proposal.matrix, old_t, memory.drift))
    before = balls._replace(max_growth=memory.max_growth).at(old_t).normalise(proposal.weight)
    step = norm(balls.at(t).normalise(proposal.matrix) - before)
    problem = balls, proposal.matrix, t, step, proposal.store
    found = track_diagonal(*problem) if diagonal else track_full(*problem, at_once)
    memory = memory._replace(drift=memory.drift.follow(found.slope))
    moved = _Moved(found.matrix, found.certificate, proof_status(found.proved), found.slow, memory)
    if diagonal:  # it has no slow path of its own
        exact = lambda _: _exact(Splitting(), balls, True, proposal, t, memory)
        moved = rarely(~found.proved, exact, moved)._replace(slow=~found.proved)
    return moved


def contractive_step(
    solver: AbstractSolver | None,
    diagonal: bool,
    balls: CertifiedBalls,
    weight: Array,
    update: Array,
    certificate: Array | None,
    memory: Any,
    at_once: bool,
) -> Step:
    has_node = certificate is not None
    stored_t = memory.certificate if certificate is None else certificate.astype(weight.dtype)
    proposal = _Proposal.of(weight, update)
    is_misused, t = proposal.was_changed(memory), stored_t
    if not at_once:
        loosest = balls._replace(max_growth=memory.loosest_growth)
        recheck = lambda _: _recheck(loosest, weight, stored_t, has_node and solver is None)
        is_misused, t = rarely(is_misused, recheck, (jnp.bool_(False), stored_t))
    if solver is None:
        moved = _tracked(balls, diagonal, proposal, t, memory, at_once)
    else:
        moved = _exact(solver, balls, diagonal, proposal, t, memory)
    status = Status.where(balls.is_empty(), Status.empty_set, moved.status)
    status = Status.where(is_misused, Status.changed_after_proof, status)
    t = jnp.where(proposal.is_finite & ~has_failed(status), moved.certificate, stored_t)
    new = moved.memory._replace(
        certificate=None if has_node else t,
        max_growth=balls.max_growth,
        loosest_growth=jnp.maximum(memory.loosest_growth, balls.max_growth),
    )
    return proposal.conclude(moved.matrix, t, memory, new, moved.slow, status)
