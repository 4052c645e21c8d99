"""`keep_contractive`: the optax transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._models.survey import check_nodes_fit
from .._nodes.abstract import Options
from .._nodes.step import init_memory, step
from .._solvers.interface import AbstractSolver, check_perturbation
from .._status import raise_on_failure
from .selection import NOTHING_FOUND, Constraint, Selection, Where, is_live

_LINE_SEARCH = (
    "keep_contractive cannot follow a line search, such as that of optax.lbfgs: the search scores "
    "weights that the constraint then moves. Leave keep_contractive out and minimise "
    "loss(jaxcontract.project_params(params)), which is differentiable in Contractive weights, or "
    "use an optimiser that takes no value_fn, such as optax.adam."
)


class KeepContractiveState(NamedTuple):
    """The state of `keep_contractive`. In a chain, use `optax.tree.get(state, "slow_steps")`.

    Attributes:
        num_steps: The steps so far.
        slow_steps: Those of them in which some weight took the slow path.
        off_diagonal_steps: Those in which a diagonal perturbation could not reach the set, and so
            moved other entries too.
        distance: How far the last step moved the weights from where the optimiser put them.
        memories: One private record for each weight.
    """

    num_steps: Int[Array, ""]
    slow_steps: Int[Array, ""]
    off_diagonal_steps: Int[Array, ""]
    distance: Float[Array, ""]
    memories: Any


def keep_contractive(
    constraint: Constraint | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
    stacked: bool = False,
    perturbation: str = "full",
    solver: AbstractSolver | None = None,
    delta: ArrayLike | Callable[[Array], ArrayLike] | None = None,
    throw: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Change each update so that the weights are admissible, and proved so, once it is applied.

    It must be last in `optax.chain`, and `update` needs `params`. It finds every node, such as
    `Contractive` and `NormCapped`. For plain arrays, give `constraint`, `where` and `layout`.

    Args:
        constraint: The set for the weights that `where` picks.
        where: A function from the parameters to one weight or several: `lambda p: p["A"]`.
            It wraps a convolution in `Kernel`, and for an `MLPContraction` it returns `Layers`.
            Both ignore `perturbation` and `solver`.
        layout: `"A@x"` if the model computes `A @ x`, or `"x@A"` for `x @ A`, as in Flax.
        stacked: Whether leading axes of those weights are separate layers.
        perturbation: `"full"`, or `"diagonal"` to keep the optimiser's off-diagonal entries
            whenever the diagonal alone can reach the set.
        solver: `Splitting()` or `GradientFlow()` for an exact projection at every step. By default
            the projection is tracked instead, with matrix products and Cholesky checks.
        delta: A rate, or a schedule of the step count, to use in place of each constraint's own.
        throw: Whether a step that cannot be proved raises. If false its update is NaN, and the
            compiled step has no host callback, as `jax.export` requires.

    Example:
        >>> block = jc.NeuralODE(4, delta=-0.2, key=jax.random.key(0))
        >>> optimizer = optax.chain(optax.adam(1.0), jc.keep_contractive())
        >>> grads = jax.grad(lambda block: jnp.sum(block(jnp.ones(4))))(block)
        >>> updates, state = optimizer.update(grads, optimizer.init(block), block)
        >>> bool(jc.verify_params(optax.apply_updates(block, updates)))
        True
    """
    check_perturbation(perturbation)
    selection = Selection(constraint, where, layout, stacked)

    def options_at(num_steps: Array) -> Options:
        return Options(perturbation, solver, throw, delta(num_steps) if callable(delta) else delta)

    def init(params: PyTree) -> KeepContractiveState:
        memories: Any = 0  # optax.tree_map_params probes init with a tree that has no leaves
        if jax.tree.leaves(params):
            found, options = selection.find(params), options_at(jnp.int32(0))
            if not found.names:
                raise ValueError(NOTHING_FOUND)
            check_nodes_fit(params)
            memories = tuple(init_memory(found.leaves[index], options) for index in found.names)
        counts = jnp.int32(0), jnp.int32(0), jnp.int32(0)
        return KeepContractiveState(*counts, jnp.float32(0), memories)

    def update(
        updates: PyTree, state: KeepContractiveState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, KeepContractiveState]:
        if params is None:
            raise ValueError(
                "keep_contractive needs params: optimizer.update(grads, state, params)."
            )
        if "value_fn" in extra_args:
            raise ValueError(_LINE_SEARCH)
        found, options = selection.find(params), options_at(state.num_steps)
        if len(found.names) != len(state.memories):
            raise ValueError("params has other constrained weights than those that init was given.")
        check_nodes_fit(params)
        changes, memories = selection.flatten_like(found, updates), list(state.memories)
        squares, slow, off_diagonal = jnp.float32(0), jnp.bool_(False), jnp.bool_(False)
        for number, (index, name) in enumerate(found.names.items()):
            if not is_live(changes[index], f"The update of {name}"):
                continue
            end = step(found.leaves[index], changes[index], memories[number], options)
            # The error must feed the update, but passing the update through it would copy it.
            one = raise_on_failure(jnp.asarray(1.0), end.status) if throw else 1
            changes[index], memories[number] = optax.tree.scale(one, end.update), end.memory
            squares += jnp.sum(end.distance**2).astype(jnp.float32)
            slow, off_diagonal = slow | jnp.any(end.slow), off_diagonal | jnp.any(end.off_diagonal)
        return selection.unflatten(found, changes), KeepContractiveState(
            optax.safe_increment(state.num_steps),
            state.slow_steps + slow.astype(jnp.int32),
            state.off_diagonal_steps + off_diagonal.astype(jnp.int32),
            jnp.sqrt(squares),
            tuple(memories),
        )

    return optax.GradientTransformationExtraArgs(init, update)
