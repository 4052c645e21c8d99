"""`keep_contractive`: the optax transform."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._balls import CertifiedBalls
from .._batching import over_leading_axes
from .._checks import is_diagonal
from .._constraint import Contraction, balls_of
from .._project import check_solver, project
from .._solvers.interface import AbstractSolver
from .._solvers.tracking import Drift
from .jobs import Job, run_jobs
from .selection import Selection, Site, Where
from .step import Memory, capped_step, contractive_step, fingerprint


class KeepContractiveState(NamedTuple):
    """The state of `keep_contractive`. In a chain, use `optax.tree.get(state, "slow_steps")`.

    Attributes:
        num_steps: The steps so far.
        slow_steps: Those of them in which some weight took the slow path.
        distance: How far the last step moved the weights from where the optimiser put them.
        memories: One private record for each weight.
    """

    num_steps: Int[Array, ""]
    slow_steps: Int[Array, ""]
    distance: Float[Array, ""]
    memories: Any


def keep_contractive(
    constraint: Contraction | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
    perturbation: str = "full",
    solver: AbstractSolver | None = None,
    delta: ArrayLike | Callable[[Array], ArrayLike] | None = None,
    throw: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Change each update so that the weights are admissible, and proved so, once it is applied.

    It must be last in `optax.chain`, and `update` needs `params`. It finds every `Contractive` and
    `NormCapped` node by itself. For plain arrays, give `constraint`, `where` and `layout`.

    Args:
        constraint: The set for the weights that `where` picks.
        where: A function from the parameters to one weight or several: `lambda p: p["A"]`.
        layout: `"A@x"` if the model computes `A @ x`, or `"x@A"` for `x @ A`, as in Flax.
        perturbation: `"full"`, or `"diagonal"` to keep the optimiser's off-diagonal entries.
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
    selection, diagonal = Selection(constraint, where, layout), is_diagonal(perturbation)

    def balls_at(site: Site, dtype: Any, num_steps: Array) -> CertifiedBalls:
        assert site.constraint is not None
        if solver is not None:
            check_solver(solver, site.constraint)
        if delta is None:
            return balls_of(site.constraint, dtype)
        rate = delta(num_steps) if callable(delta) else delta
        return balls_of(dataclasses.replace(site.constraint, delta=rate), dtype)

    def first_memory(site: Site, leaves: list) -> Memory:
        matrix, t = jnp.asarray(site.read(leaves)), site.certificate(leaves)
        batch = matrix.shape[:-2]
        memory = Memory(over_leading_axes(fingerprint, len(batch))(matrix))
        if site.constraint is None:
            return memory
        balls = balls_at(site, matrix.dtype, jnp.int32(0))
        declared = jnp.full(batch, balls_of(site.constraint, matrix.dtype).max_growth)
        if t is None:
            t = project(
                matrix, site.constraint, perturbation=perturbation, stacked=True, throw=throw
            ).certificate
            memory = memory._replace(certificate=t)
        return memory._replace(
            drift=Drift.start(t.astype(matrix.dtype)),
            max_growth=declared,
            loosest_growth=jnp.maximum(declared, balls.max_growth),
            warm=None if solver is None else solver.cold_start(matrix),
        )

    def job_at(site: Site, leaves: list, change: Array, memory: Memory, num_steps: Array) -> Job:
        weight = site.read(leaves)
        if site.constraint is None:
            node = leaves[site.position]
            cap = node.orthonormal, node.max_norm
            return Job(capped_step, cap, (), (weight, change, memory), can_go_at_once=True)
        balls = balls_at(site, weight.dtype, num_steps)
        stacked = weight, change, site.certificate(leaves), memory
        is_tracked_clip = solver is None and not diagonal
        return Job(contractive_step, (solver, diagonal), (balls,), stacked, is_tracked_clip)

    def init(params: PyTree) -> KeepContractiveState:
        memories: Any = 0  # optax.tree_map_params probes init with a tree that has no leaves
        if jax.tree.leaves(params):
            sites, leaves, _ = selection.find(params)
            memories = tuple(first_memory(site, leaves) for site in sites)
        return KeepContractiveState(jnp.int32(0), jnp.int32(0), jnp.float32(0), memories)

    def update(
        updates: PyTree, state: KeepContractiveState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, KeepContractiveState]:
        del extra_args
        if params is None:
            raise ValueError(
                "keep_contractive needs params: optimizer.update(grads, state, params)."
            )
        sites, leaves, structure = selection.find(params)
        if len(sites) != len(state.memories):
            raise ValueError("params has other constrained weights than those that init was given.")
        changes, memories = structure.flatten_up_to(updates), list(state.memories)
        jobs = {
            number: job_at(site, leaves, site.read(changes), memories[number], state.num_steps)
            for number, site in enumerate(sites)
            if eqx.is_array(site.read(changes))
        }
        distance, slow = jnp.float32(0), jnp.bool_(False)
        for number, step in run_jobs(jobs, throw).items():
            t: Any = sites[number].certificate(leaves)
            sites[number].write(changes, step.update, None if t is None else step.certificate - t)
            memories[number] = step.memory
            distance += jnp.sum(step.distance**2).astype(jnp.float32)
            slow |= jnp.any(step.slow)
        return jax.tree.unflatten(structure, changes), KeepContractiveState(
            optax.safe_increment(state.num_steps),
            state.slow_steps + slow.astype(jnp.int32),
            jnp.sqrt(distance),
            tuple(memories),
        )

    return optax.GradientTransformationExtraArgs(init, update)
