"""`Contractive`: the square weight of `σ(Ax + b)`."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks import check_certificate, check_square, check_stack
from .._constraint import Contraction, balls_of
from .._control_flow import rarely
from .._project import check_solver, project
from .._solvers.best_certificate import search
from .._solvers.interface import Task
from .._solvers.tracking import Drift, Tracked, solve_exactly, track
from .._spectral.ball import LENIENT, ScaledBall, separation
from .._status import Status
from .._verify import Verdict, verify
from .abstract import AbstractNode, Options, Proposal, Settled

# Times √n. Slack acts as a lower δ, so more is spent only where a clip costs more.
_MAX_SLACK = 0.002


class _Memory(NamedTuple):
    certificate: Array | None  # only for a weight that does not carry its own
    drift: Drift
    max_growth: Float[Array, ""]  # of the last proof
    loosest_growth: Float[Array, ""]  # an average of past weights meets only this
    warm: Any  # the exact solver's own


class _AbstractContractive(AbstractNode):
    matrix: eqx.AbstractVar[Array]
    certificate: eqx.AbstractVar[Any]
    constraint: eqx.AbstractVar[Contraction]

    def __check_init__(self) -> None:
        if not isinstance(self.constraint, Contraction):
            raise TypeError(f"constraint must be a Contraction, got {self.constraint!r}.")
        if not isinstance(self.constraint.delta, float):
            raise TypeError("A node's delta must be a number. Schedule it in keep_contractive.")
        check_square(self.matrix.shape, "matrix")
        if self.certificate is not None:
            check_certificate(self.certificate.shape, self.matrix.shape)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    def _with(self, matrix: Array, t: Any) -> Self:
        if self.certificate is None:
            return eqx.tree_at(lambda node: node.matrix, self, matrix)
        t = t.astype(self.certificate.dtype)
        return eqx.tree_at(lambda node: (node.matrix, node.certificate), self, (matrix, t))

    def _t(self, memory: _Memory) -> Array:
        t: Any = memory.certificate if self.certificate is None else self.certificate
        return t.astype(self.matrix.dtype)

    def _balls(self, options: Options | None = None) -> Any:
        delta = self.constraint.delta if options is None or options.delta is None else options.delta
        return balls_of(dataclasses.replace(self.constraint, delta=delta), self.matrix.dtype)

    def _last_ball(self, memory: _Memory) -> ScaledBall:
        return self._balls()._replace(max_growth=memory.max_growth).at(self._t(memory))

    def _nearest(self, options: Options) -> Any:
        choices = {"solver": options.solver} if options.solver else {}
        return project(
            self.matrix, self.constraint, perturbation=options.perturbation,
            certificate=self.certificate, stacked=True, throw=options.throw, **choices,
        )  # fmt: skip

    def init_memory(self, options: Options) -> _Memory:
        if options.solver is not None:
            check_solver(options.solver, self.constraint)
        first = self._balls(options).max_growth
        loosest = jnp.maximum(self._balls().max_growth, first)
        return _Memory(
            self._nearest(options).certificate if self.certificate is None else None,
            Drift.start(self.matrix[..., 0]),
            jnp.full(self.stack_shape, self._balls().max_growth),
            jnp.full(self.stack_shape, loosest),
            None if options.solver is None else options.solver.cold_start(self.matrix),
        )

    def accepted(self, update: Self) -> Self:
        return self._with(update.matrix, jnp.zeros_like(self.matrix[..., 0]))

    def distance(self, other: Self, memory: _Memory, options: Options) -> Float[Array, ""]:
        balls, t, ball = self._balls(options), self._t(memory), self._last_ball(memory)
        # A proof in another ball, or for a looser δ, leaves no slack in this one.
        is_same_ball = jnp.all(t == other._t(memory)) & (balls.max_growth >= memory.max_growth)
        return jnp.where(is_same_ball, separation(ball, self.matrix, other.matrix), jnp.inf)

    def recheck(self, memory: _Memory) -> tuple[Bool[Array, ""], _Memory]:
        balls, t = self._balls()._replace(max_growth=memory.loosest_growth), self._t(memory)
        is_proved = balls.proves(self.matrix, t, LENIENT)
        if self.certificate is not None and memory.warm is None:
            return is_proved, memory  # t travelled with the weight, so it is the one to ask

        def search_again(_: tuple) -> tuple[Array, Array]:
            # The state's t need not prove an average or a checkpoint, nor GradientFlow's its own.
            best = search(self.matrix, balls, sharpness=1e-5, stop_when_clear=True)
            return ~(best.floor > balls.max_growth), best.certificate

        is_proved, t = rarely(~is_proved, search_again, (is_proved, t))
        return is_proved, memory._replace(certificate=t if self.certificate is None else None)

    def settle(self, proposal: Proposal) -> Settled:
        memory, options = proposal.memory, proposal.options
        balls, t = self._balls(options), self._t(memory)
        slack = jnp.minimum(proposal.slack, _MAX_SLACK * len(t) ** 0.5)
        store = lambda matrix: proposal.store(self._with(matrix, t)).matrix
        task = Task(self.matrix, balls, options.perturbation, t, store, memory.warm)
        # Under the flow with m > 0, a diagonal can always reach the set.
        may_widen = self.constraint.euler_step is not None or self.constraint.min_slope == 0

        def move(kept: Settled) -> Settled:
            start = Tracked(self.matrix, t, memory.drift, memory.warm, jnp.zeros_like(slack))
            if options.solver is not None:
                end = solve_exactly(options.solver, task, start, may_widen)
            else:
                before = self._last_ball(memory).normalise(proposal.before.matrix)
                end = track(task, start, before, slack, may_widen)
            node = proposal.store(self._with(end.matrix, end.certificate))
            own = kept.memory._replace(drift=end.drift, warm=end.warm)
            own = own._replace(certificate=end.certificate) if self.certificate is None else own
            status = Status.where(balls.is_empty(), Status.empty_set, end.status)
            return Settled(node, end.slack, own, True, end.slow, end.off_diagonal, status)

        loosest = jnp.maximum(memory.loosest_growth, balls.max_growth)
        own = memory._replace(max_growth=balls.max_growth, loosest_growth=loosest)
        kept = Settled(self, jnp.zeros_like(slack), own, has_moved=False)
        return rarely(~balls.proves(self.matrix, t), move, kept)

    def project(self, options: Options) -> Self:
        nearest = self._nearest(options)
        return self._with(nearest.matrix, nearest.certificate)

    def verify(self) -> Verdict:
        return verify(self.matrix, self.constraint, self.certificate, stacked=True)


class Contractive(_AbstractContractive):
    """A square weight `A` of `σ(Ax + b)`, with its proof.

    The certificate is a parameter beside the weight, so a checkpoint or an average of parameters
    keeps its proof. `keep_contractive` overwrites whatever update an optimiser gives it.

    Args:
        matrix: The weight, applied as `A @ x`.
        certificate: The `t` that proves it, from `project`.
        constraint: The set that it is kept in.
        stacked: Whether leading axes are separate blocks. `jax.vmap` can stack them without it.
    """

    matrix: Float[Array, "*stack n n"]
    certificate: Float[Array, "*stack n"]
    constraint: Contraction = eqx.field(static=True)

    def __init__(
        self, matrix: Array, certificate: Array, constraint: Contraction, *, stacked: bool = False
    ):
        check_stack(np.shape(matrix), "matrix", stacked)
        check_certificate(np.shape(certificate), np.shape(matrix))
        self.matrix, self.certificate, self.constraint = matrix, certificate, constraint


class PickedMatrix(_AbstractContractive):
    """The temporary node around a plain array. Its certificate lives in the optimiser's state."""

    matrix: Float[Array, "*stack n n"]
    certificate: None = eqx.field(static=True)
    constraint: Contraction = eqx.field(static=True)
