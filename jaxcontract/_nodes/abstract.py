"""`AbstractNode`: what a kind of constrained weight must be able to do."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._checks import FinalIfConcrete
from .._solvers.interface import AbstractSolver
from .._status import Status
from .._verify import Verdict


class Options(eqx.Module):
    """The caller's choices, with a schedule for `delta` evaluated. A kind may ignore them."""

    perturbation: str = eqx.field(static=True)
    solver: AbstractSolver | None = eqx.field(static=True)
    throw: bool = eqx.field(static=True, default=True)
    delta: Any = None


class Proposal(NamedTuple):
    """The optimiser's step for one node.

    Attributes:
        before: The node before the step.
        after: The node where the step ends.
        length: The `distance` between them.
        slack: How deep inside its set to put a node that must be moved.
        memory: The kind's own, from `init_memory` or the last `Settled`.
        options: The `perturbation`, `solver` and `delta` of `keep_contractive`.
    """

    before: Any
    after: Any
    length: Float[Array, ""]
    slack: Float[Array, ""]
    memory: Any
    options: Options

    def store(self, node: Any) -> Any:
        """The node as `optax.apply_updates` will round it. This is the one to prove."""
        rounded = lambda new, old, end: jnp.where(new == end, new, old + (new - old))
        return jax.tree.map(rounded, node, self.before, self.after)


class Settled(NamedTuple):
    """Where a step ends.

    Attributes:
        node: The node, as it will be stored.
        slack: Every node within this `distance` of it is proved admissible. If it is negative or
            NaN, nothing is proved and the step fails.
        memory: The kind's own, with the shapes and dtypes that it had.
        has_moved: False promises that `node` is `proposal.after`, which saves passes over it.
        slow: Whether to count the step in `slow_steps`.
        off_diagonal: Whether to count it in `off_diagonal_steps`.
        status: The cause of a failure, if there is a better one than rounding.
    """

    node: Any
    slack: Float[ArrayLike, ""]
    memory: Any = None
    has_moved: Bool[ArrayLike, ""] = True
    slow: Bool[ArrayLike, ""] = False
    off_diagonal: Bool[ArrayLike, ""] = False
    status: Status = Status.successful


class AbstractNode(FinalIfConcrete):
    """Arrays that carry their own constraint. Subclass it for a new kind of weight.

    `keep_contractive`, `project_params` and `verify_params` find nodes anywhere in a pytree. Every
    field that is not static must hold arrays. `distance`, `recheck` and `settle` run under `jit`.
    """

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes of all the arrays, if it holds a stack. A step maps over them."""
        return ()

    def init_memory(self, options: Options) -> Any:
        """Arrays for the kind's own use between steps, with the stack's axes."""

    def accepted(self, update: Self) -> Self:
        """The optimiser's update, with zeros for any array that it must not train."""
        return update

    @abc.abstractmethod
    def distance(self, other: Self, memory: Any, options: Options) -> Float[Array, ""]:
        """How far it is from `other`, rounded up, in units in which the set's radius is about 1."""

    @abc.abstractmethod
    def recheck(self, memory: Any) -> tuple[Bool[Array, ""], Any]:
        """Whether a node changed since its proof is admissible up to rounding, and its memory."""

    @abc.abstractmethod
    def settle(self, proposal: Proposal) -> Settled:
        """Prove this node, which is `proposal.after`, or else move it inside and prove that."""

    @abc.abstractmethod
    def project(self, options: Options) -> Self:
        """The nearest admissible node."""

    @abc.abstractmethod
    def verify(self) -> Verdict:
        """Prove or refute the node as stored, in float64 on the host."""


def is_node(value: Any) -> bool:
    return isinstance(value, AbstractNode)


def matrix_of(weight: Any) -> Array:
    """For a weight that is either a node around one matrix, or left free."""
    return weight.matrix if is_node(weight) else weight
