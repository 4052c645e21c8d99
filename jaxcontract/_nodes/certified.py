"""What the weights of `σ(Ax + b)` share, dense or not: a certificate `t`, and a rate."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._balls import CertifiedBalls
from .._constraint import Contraction, balls_of
from .._control_flow import rarely
from .._solvers.tracking import Drift, Tracked
from .._spectral.ball import LENIENT
from .._status import Status
from .abstract import AbstractNode, Options, Proposal, Settled

# Times √n. Slack acts as a lower δ, so more is spent only where a clip costs more.
_MAX_SLACK = 0.002


class Memory(NamedTuple):
    certificate: Array | None  # only for a weight that does not carry its own
    drift: Drift
    max_growth: Float[Array, ""]  # of the last proof
    loosest_growth: Float[Array, ""]  # an average of past weights meets only this
    warm: Any  # the exact solver's own


class AbstractCertified(AbstractNode):
    """With `certificate=None` it is a temporary node, whose `t` lives in the optimiser's state."""

    certificate: eqx.AbstractVar[Any]
    constraint: eqx.AbstractVar[Contraction]

    def __check_init__(self) -> None:
        if not isinstance(self.constraint, Contraction):
            raise TypeError(f"constraint must be a Contraction, got {self.constraint!r}.")
        if not isinstance(self.constraint.delta, float):
            raise TypeError("A node's delta must be a number. Schedule it in keep_contractive.")

    @property
    @abc.abstractmethod
    def _weight(self) -> Array: ...

    @abc.abstractmethod
    def _cold_start(self, options: Options) -> tuple[Array, Any]:
        """A first `t` for the whole stack, and what an exact solver starts from."""

    @abc.abstractmethod
    def _proves(self, balls: CertifiedBalls, t: Array, margins: float) -> Bool[Array, ""]: ...

    @abc.abstractmethod
    def _separation(self, balls: CertifiedBalls, t: Array, other: Array) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def _search(self, balls: CertifiedBalls) -> tuple[Bool[Array, ""], Array]:
        """Whether the weight passes for admissible, and the best `t` for it."""

    @abc.abstractmethod
    def _move(self, proposal: Proposal, start: Tracked, store: Callable) -> Tracked:
        """Move the weight and `t`, to the depth of `proposal.slack` if it can."""

    def _with(self, weight: Array, t: Any) -> Self:
        if self.certificate is None:
            return eqx.tree_at(lambda node: node._weight, self, weight)
        t = t.astype(self.certificate.dtype)
        return eqx.tree_at(lambda node: (node._weight, node.certificate), self, (weight, t))

    def _t(self, memory: Memory) -> Array:
        t: Any = memory.certificate if self.certificate is None else self.certificate
        return t.astype(self._weight.dtype)

    def _balls(self, options: Options | None = None) -> Any:
        delta = self.constraint.delta if options is None or options.delta is None else options.delta
        return balls_of(dataclasses.replace(self.constraint, delta=delta), self._weight.dtype)

    def _last_balls(self, memory: Memory) -> CertifiedBalls:
        return self._balls()._replace(max_growth=memory.max_growth)

    def init_memory(self, options: Options) -> Memory:
        loosest = jnp.maximum(self._balls().max_growth, self._balls(options).max_growth)
        t, warm = self._cold_start(options)
        return Memory(
            t if self.certificate is None else None,
            Drift.start(t.astype(self._weight.dtype)),
            jnp.full(self.stack_shape, self._balls().max_growth),
            jnp.full(self.stack_shape, loosest),
            warm,
        )

    def accepted(self, update: Self) -> Self:
        no_move = None if self.certificate is None else jnp.zeros_like(self.certificate)
        return self._with(update._weight, no_move)

    def distance(self, other: Self, memory: Memory, options: Options) -> Float[Array, ""]:
        balls, t = self._balls(options), self._t(memory)
        # A proof in another ball, or for a looser δ, leaves no slack in this one.
        is_same_ball = jnp.all(t == other._t(memory)) & (balls.max_growth >= memory.max_growth)
        change = self._separation(self._last_balls(memory), t, other._weight)
        return jnp.where(is_same_ball, change, jnp.inf)

    def recheck(self, memory: Memory) -> tuple[Bool[Array, ""], Memory]:
        balls, t = self._balls()._replace(max_growth=memory.loosest_growth), self._t(memory)
        is_proved = self._proves(balls, t, LENIENT)
        if self.certificate is not None and memory.warm is None:
            return is_proved, memory  # t travelled with the weight, so it is the one to ask
        # The state's t need not prove an average or a checkpoint, nor GradientFlow's its own.
        is_proved, t = rarely(~is_proved, lambda _: self._search(balls), (is_proved, t))
        return is_proved, memory._replace(certificate=t if self.certificate is None else None)

    def settle(self, proposal: Proposal) -> Settled:
        memory = proposal.memory
        balls, t = self._balls(proposal.options), self._t(memory)
        slack = jnp.minimum(proposal.slack, _MAX_SLACK * len(t) ** 0.5)
        store = lambda weight: proposal.store(self._with(weight, t))._weight

        def move(kept: Settled) -> Settled:
            start = Tracked(self._weight, t, memory.drift, memory.warm, jnp.zeros_like(slack))
            end = self._move(proposal._replace(slack=slack), start, store)
            node = proposal.store(self._with(end.matrix, end.certificate))
            own = kept.memory._replace(drift=end.drift, warm=end.warm)
            own = own._replace(certificate=end.certificate) if self.certificate is None else own
            status = Status.where(balls.is_empty(), Status.empty_set, end.status)
            return Settled(node, end.slack, own, True, end.slow, end.off_diagonal, status)

        loosest = jnp.maximum(memory.loosest_growth, balls.max_growth)
        own = memory._replace(max_growth=balls.max_growth, loosest_growth=loosest)
        kept = Settled(self, jnp.zeros_like(slack), own, has_moved=False)
        return rarely(~self._proves(balls, t, 1.0), move, kept)
