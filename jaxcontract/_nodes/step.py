"""One training step of a node of any kind.

A node that must move goes a little deeper into its set than it has to, and is remembered as
the anchor. The triangle inequality then proves each later weight within that slack of the anchor.
"""

import zlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, UInt32

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._control_flow import rarely
from .._status import Status, has_failed, proof_status
from .abstract import AbstractNode, Options, Proposal

_SLACK_PER_STEP = 3.0  # in lengths of the step, so that the slack vanishes as training settles
_MAX_SLACK = 0.05


class Memory(NamedTuple):
    anchor: list[Array]  # the leaves of the node that was last settled
    slack: Float[Array, ""]  # negative until the first proof
    settings: UInt32[Array, ""]  # that the slack is for: a state may outlive its constraint
    own: Any


class Step(NamedTuple):
    update: Any
    memory: Memory
    distance: Float[Array, ""]
    slow: Bool[Array, ""]
    off_diagonal: Bool[Array, ""]
    status: Status


def _settings(node: AbstractNode) -> UInt32[Array, ""]:
    """A checksum of the node's static fields."""
    return jnp.uint32(zlib.crc32(str(jax.tree.structure(node)).encode()))


def init_memory(node: AbstractNode, options: Options) -> Memory:
    # Copies, since a caller may donate the parameters and the state to one call.
    anchor = [jnp.array(leaf) for leaf in jax.tree.leaves(node)]
    slack = jnp.full(node.stack_shape, -1, anchor[0].dtype)
    return Memory(anchor, slack, jnp.zeros_like(slack, jnp.uint32), node.init_memory(options))


def as_applied(weight: Array, update: Array) -> Array:
    """The update, such that `weight + update` rounds here as it will in `optax.apply_updates`."""
    # Fused into that sum, the update's last product would skip a rounding that the stored weight
    # gets. A GPU's compiler stops at the barrier, and a CPU's at the choice.
    update = jax.lax.optimization_barrier(update.astype(weight.dtype))
    return jnp.where(jnp.isfinite(update), update, jnp.nan)


def _step_one(options: Options, node: AbstractNode, update: AbstractNode, memory: Memory) -> Step:
    update = jax.tree.map(as_applied, node, node.accepted(update))
    after = optax.tree.add(node, update)
    anchor = jax.tree.unflatten(jax.tree.structure(node), memory.anchor)
    no, dtype, settings = jnp.bool_(False), memory.slack.dtype, _settings(node)
    room = jnp.where(memory.settings == settings, memory.slack, -1)
    is_covered = lambda other: other.distance(anchor, memory.own, options) <= room

    def recheck(unchanged: tuple) -> tuple[Array, Any]:
        is_same = jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, node, anchor))).all()
        return rarely(~is_same, lambda _: node.recheck(memory.own), unchanged)

    def settle(kept: Step) -> Step:
        was_sound, own = rarely(~is_covered(node), recheck, (~no, memory.own))
        length = after.distance(node, own, options)
        most = _MAX_SLACK if options.solver is None else 0
        slack = jnp.where(length < jnp.inf, jnp.minimum(_SLACK_PER_STEP * length, most), 0)
        end = after.settle(Proposal(node, after, length, slack, own, options))

        status = Status.where(has_failed(end.status), end.status, proof_status(end.slack >= 0))
        status = Status.where(was_sound, status, Status.changed_after_proof)
        new = Memory(jax.tree.leaves(end.node), jnp.asarray(end.slack, dtype), settings, end.memory)
        ended = Step(update, new, kept.distance, no | end.slow, no | end.off_diagonal, status)

        def redirect(step: Step) -> Step:
            change = lambda goal, old, end, given: jnp.where(goal == end, given, goal - old)
            return step._replace(
                update=jax.tree.map(change, end.node, node, after, update),
                distance=optax.tree.norm(node.accepted(optax.tree.sub(end.node, after))),
            )

        def fail(_: Step) -> Step:
            # It shows as NaN and leaves the memory alone. A NaN that came in is no error of ours.
            cause = Status.where(jnp.isfinite(optax.tree.norm(after)), status, Status.successful)
            return kept._replace(update=optax.tree.full_like(update, jnp.nan), status=cause)

        return rarely(has_failed(status), fail, rarely(end.has_moved, redirect, ended))

    kept = Step(update, memory, jnp.zeros((), dtype), no, no, Status.successful)
    return rarely(~is_covered(after), settle, kept)


@eqx.filter_jit
def step(node: AbstractNode, update: AbstractNode, memory: Memory, options: Options) -> Step:
    arrays, rest = eqx.partition(options, eqx.is_array)
    in_turn = in_turn_on_a_cpu(lambda arrays, *args: _step_one(eqx.combine(arrays, rest), *args))
    each = lambda *args: in_turn(arrays, *args)
    return over_leading_axes(each, len(node.stack_shape))(node, update, memory)
