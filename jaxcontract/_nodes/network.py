"""`ContractiveNetwork`: all the weights of an MLP vector field, under one certificate."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._checks import check_finite
from .._control_flow import rarely
from .._networks.bounds import find_certificate, verdict_on
from .._networks.constraint import MLPContraction
from .._networks.inequality import Certificate
from .._networks.repair import Requirement
from .._networks.system import Units, Weights, check_weights
from .._spectral.ball import LENIENT
from .._status import Status, proof_status, raise_on_failure
from .._verify import Verdict, worst_of
from .abstract import AbstractNode, Options, Proposal, Settled

_MAX_SLACK = 0.01  # it acts as a lower δ, by about this share of the field's own rates
_PATIENCE, _COLD_PATIENCE = 12, 200


class _Memory(NamedTuple):
    certificate: Certificate | None  # only for weights that do not carry their own
    growth: Float[Array, ""]  # of the last proof
    loosest_growth: Float[Array, ""]
    may_call_host: dict | None  # part of the structure, so that it is known under jit


class ContractiveNetwork(AbstractNode):
    """Without a certificate, it is the temporary node around a user's own layers."""

    weights: Weights
    certificate: Any  # a `Certificate`, or `{}`
    constraint: MLPContraction = eqx.field(static=True)
    cap: Units | None = eqx.field(static=True, default=None)  # in these units the gain is at most 1

    def __check_init__(self) -> None:
        if not isinstance(self.constraint, MLPContraction):
            raise TypeError(f"constraint must be an MLPContraction, got {self.constraint!r}.")
        is_gap = lambda part: part is None or isinstance(part, optax.MaskedNode)
        if not all(map(eqx.is_array, jax.tree.leaves((self.weights, self.certificate), is_gap))):
            return  # frozen or masked out
        check_weights(self.weights)
        if not self.weights.has_linear:
            self.constraint.check_leak_suffices()
        if self.certificate:
            shapes = lambda certificate: [leaf.shape for leaf in jax.tree.leaves(certificate)]
            needed = shapes(jax.eval_shape(Certificate.plain, self.weights))
            if shapes(self.certificate) != needed:
                raise ValueError(f"The certificate's arrays must have the shapes {needed}.")

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.weights.layers[0].shape[:-2]

    def _with(self, weights: Weights, certificate: Certificate | None) -> Self:
        if not self.certificate:
            return eqx.tree_at(lambda node: node.weights, self, weights)
        return eqx.tree_at(lambda n: (n.weights, n.certificate), self, (weights, certificate))

    def _proof(self, memory: _Memory) -> Certificate:
        return optax.tree.cast(self.certificate or memory.certificate, self.weights.dtype)

    def _requirement(self, growth: Any) -> Requirement:
        return Requirement(self.constraint, jnp.asarray(growth, self.weights.dtype), self.cap)

    def _growth(self, options: Options | None = None) -> Any:
        return self.constraint.growth(self.weights.dtype, options and options.delta)

    def _search(self) -> Certificate:
        def find(weights: Weights) -> Certificate:
            found = find_certificate(weights, self.constraint, self.cap)
            pace = self._requirement(self._growth()).decay(weights)[1]
            return dataclasses.replace(found, pace=pace)

        return over_leading_axes(find, len(self.stack_shape))(self.weights)

    def init_memory(self, options: Options) -> _Memory:
        loosest = jnp.maximum(self._growth(), self._growth(options))
        return _Memory(
            self._search() if not self.certificate else None,
            jnp.full(self.stack_shape, self._growth()),
            jnp.full(self.stack_shape, loosest),
            {} if options.throw else None,
        )

    def accepted(self, update: Self) -> Self:
        return self._with(update.weights, optax.tree.zeros_like(self.certificate))

    def distance(self, other: Self, memory: _Memory, options: Options) -> Float[Array, ""]:
        proof, growth = self._proof(memory), self._growth(options)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, proof, other._proof(memory)))
        change = self._requirement(growth).separation(self.weights, other.weights, proof)
        return jnp.where(jnp.array([*same, growth >= memory.growth]).all(), change, jnp.inf)

    def recheck(self, memory: _Memory) -> tuple[Bool[Array, ""], _Memory]:
        requirement, proof = self._requirement(memory.loosest_growth), self._proof(memory)
        if not self.certificate and memory.may_call_host is not None:
            # The state's certificate need not prove a checkpoint.
            proof = rarely(
                ~requirement.proves(self.weights, proof, 0), lambda _: self._search(), proof
            )
            memory = memory._replace(certificate=proof)
        return requirement.proves(self.weights, proof, LENIENT), memory

    def settle(self, proposal: Proposal) -> Settled:
        memory, requirement = proposal.memory, self._requirement(self._growth(proposal.options))

        def store(weights: Weights, certificate: Certificate) -> tuple[Weights, Certificate]:
            node = proposal.store(self._with(weights, certificate))
            return node.weights, node.certificate or certificate

        slack = jnp.minimum(proposal.slack, _MAX_SLACK)
        end = requirement.repair(
            self.weights, self._proof(memory), slack, store, _PATIENCE, proposal.before.weights
        )
        memory = memory._replace(
            certificate=end.certificate if not self.certificate else None,
            growth=requirement.growth,
            loosest_growth=jnp.maximum(memory.loosest_growth, requirement.growth),
        )
        has_room, has_moved = requirement.decay(self.weights)[1] > 0, end.steps > 0
        status = Status.where(has_room | end.proved, proof_status(end.proved), Status.empty_set)
        node = self._with(end.weights, end.certificate)
        return Settled(
            node, slack * has_moved, memory, has_moved, end.steps > _PATIENCE, False, status
        )

    @eqx.filter_jit
    def project(self, options: Options) -> Self:
        def of_one(node: Self) -> tuple[Self, Status]:
            requirement = node._requirement(node._growth())
            weights, own = node.weights, optax.tree.cast(node.certificate, node.weights.dtype)
            if not own:
                proof = node._search()
            else:
                proof = rarely(~requirement.proves(weights, own, 1), lambda _: node._search(), own)
            end = requirement.repair(weights, proof, 0.0, lambda *kept: kept, _COLD_PATIENCE)
            is_finite = jnp.isfinite(optax.tree.norm(weights, "inf"))
            status = Status.where(is_finite, proof_status(end.proved), Status.nonfinite)
            return node._with(end.weights, end.certificate), status

        each = over_leading_axes(in_turn_on_a_cpu(of_one), len(self.stack_shape))
        return raise_on_failure(*each(self))

    def verify(self) -> Verdict:
        check_finite(self)
        ones = (
            jax.tree.map(lambda x, i=i: np.asarray(x)[i], self)
            for i in np.ndindex(self.stack_shape)
        )
        return worst_of([verdict_on(*parts_of(n), n.constraint, n.cap) for n in ones])


def parts_of(network: "ContractiveNetwork | Weights") -> tuple[Weights, Certificate | None]:
    """For weights that are either in a node, or left free."""
    if isinstance(network, ContractiveNetwork):
        return network.weights, network.certificate or None
    return network, None
