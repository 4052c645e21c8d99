"""One training step of a node of any kind.

A node that must be moved goes a little deeper into its set than it has to, and is remembered as
the anchor. The triangle inequality then proves each later weight within that slack of the anchor.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._control_flow import rarely
from .._status import Status, has_failed, proof_status
from .abstract import AbstractNode, Options, Proposal

_SLACK_PER_STEP = 1.0  # in lengths of the step, so that the slack vanishes as training settles
_MAX_SLACK = 0.005


class Memory(NamedTuple):
    anchor: list[Array]  # the leaves of the node that was last settled
    slack: Float[Array, ""]  # negative until the first proof
    own: Any


class Step(NamedTuple):
    update: Any
    memory: Memory
    distance: Float[Array, ""]
    slow: Bool[Array, ""]
    off_diagonal: Bool[Array, ""]
    status: Status


def init_memory(node: AbstractNode, options: Options) -> Memory:
    # Copies, since a caller may donate the parameters and the state to one call.
    anchor = [jnp.array(leaf) for leaf in jax.tree.leaves(node)]
    return Memory(
        anchor, jnp.full(node.stack_shape, -1, anchor[0].dtype), node.init_memory(options)
    )


def as_applied(weight: Array, update: Array) -> Array:
    """The update, such that `weight + update` rounds here as it will in `optax.apply_updates`."""
    # Fused into that sum, the update's last product would skip a rounding that the stored weight
    # gets. A GPU's compiler stops at the barrier, and a CPU's at the choice.
    update = jax.lax.optimization_barrier(update.astype(weight.dtype))
    return jnp.where(jnp.isfinite(update), update, jnp.nan)


def _differs(array: Array, other: Array) -> Bool[Array, ""]:
    return jnp.any(array != other)


def _step_one(options: Options, node: AbstractNode, update: AbstractNode, memory: Memory) -> Step:
    update = jax.tree.map(as_applied, node, node.accepted(update))
    after = optax.tree.add(node, update)
    anchor = jax.tree.unflatten(jax.tree.structure(node), memory.anchor)
    may_have_changed = ~(node.distance(anchor, memory.own, options) <= jnp.maximum(memory.slack, 0))
    is_covered = after.distance(anchor, memory.own, options) <= memory.slack
    no, dtype = jnp.bool_(False), memory.slack.dtype

    def settle(kept: Step) -> Step:
        is_finite = jnp.isfinite(optax.tree.norm(after))
        differs = jnp.any(jnp.array(jax.tree.leaves(jax.tree.map(_differs, node, anchor))))
        recheck = lambda _: node.recheck(memory.own)
        was_sound, own = rarely(may_have_changed & differs & is_finite, recheck, (~no, memory.own))
        length = after.distance(node, own, options)
        slack = jnp.where(length < jnp.inf, jnp.minimum(_SLACK_PER_STEP * length, _MAX_SLACK), 0)
        proposal = Proposal(node, after, length, slack, own, options)
        end = after.settle(proposal)

        status = Status.where(has_failed(end.status), end.status, proof_status(end.slack >= 0))
        status = Status.where(was_sound, status, Status.changed_after_proof)
        change = lambda new, old, ended, given: jnp.where(new == ended, given, new - old)
        settled = Step(
            jax.tree.map(change, end.node, node, after, kept.update),
            Memory(jax.tree.leaves(end.node), jnp.asarray(end.slack, dtype), end.memory),
            optax.tree.norm(optax.tree.sub(node.accepted(end.node), node.accepted(after))),
            jnp.asarray(end.slow),
            jnp.asarray(end.off_diagonal),
            status,
        )
        # A step that is not finite, or not proved, shows as NaN and leaves the memory alone.
        failed = kept._replace(
            update=optax.tree.full_like(update, jnp.nan),
            status=Status.where(is_finite, status, Status.successful),
        )
        return optax.tree.where(is_finite & ~has_failed(status), settled, failed)

    kept = Step(update, memory, jnp.zeros((), dtype), no, no, Status.successful)
    return rarely(may_have_changed | ~is_covered, settle, kept)


@eqx.filter_jit
def step(node: AbstractNode, update: AbstractNode, memory: Memory, options: Options) -> Step:
    arrays, rest = eqx.partition(options, eqx.is_array)
    in_turn = in_turn_on_a_cpu(lambda arrays, *args: _step_one(eqx.combine(arrays, rest), *args))
    each = lambda *args: in_turn(arrays, *args)
    return over_leading_axes(each, len(node.stack_shape))(node, update, memory)
