"""Project or verify every constrained weight of a pytree at once."""

import dataclasses

from jaxtyping import PyTree

from .._checks import check_finite
from .._models.survey import blocks_in, check_parts, required_nodes
from .._nodes.abstract import AbstractNode, Options
from .._solvers.interface import AbstractSolver, check_perturbation
from .._solvers.splitting import Splitting
from .._verify import FOR_THE_FLOW, Verdict
from .selection import NOTHING_FOUND, Constraint, Selection, Where


@dataclasses.dataclass(frozen=True)
class ParamsVerdict:
    """The verdicts on a model. It is truthy only when every weight is proved and none is free.

    Attributes:
        verdicts: A `Verdict` for each constrained weight, by its path in the parameters.
        unconstrained: The paths of the weights and layers that a block or a chain leaves free.
        exact_flow: The paths of the blocks that only approximate the flow that their proof is for.
    """

    verdicts: dict[str, Verdict]
    unconstrained: tuple[str, ...] = ()
    exact_flow: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        """`"refuted"`, `"unknown"`, `"unconstrained"`, `"proved for the exact flow"` or `"proved"`.

        It is the first of these that applies to some part of the model.
        """
        statuses = {verdict.status for verdict in self.verdicts.values()}
        if failures := [status for status in ("refuted", "unknown") if status in statuses]:
            return failures[0]
        if self.unconstrained:
            return "unconstrained"
        return "proved" + FOR_THE_FLOW * bool(self.exact_flow)

    def __bool__(self) -> bool:
        return self.status.startswith("proved")

    def __str__(self) -> str:
        rows = self.verdicts | dict.fromkeys(self.unconstrained, "unconstrained: nothing is proved")
        return "\n".join(f"{name.removeprefix('params.'):<18} {row}" for name, row in rows.items())


def project_params(
    params: PyTree,
    constraint: Constraint | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
    stacked: bool = False,
    perturbation: str = "full",
    solver: AbstractSolver = Splitting(),  # noqa: B008  (immutable)
) -> PyTree:
    """Move every constrained weight to the nearest admissible one.

    An optimiser's `init` cannot change parameters, so call this first on weights that the library
    did not initialise. A weight in a block gets the constraint that the block needs. The arguments
    are those of `keep_contractive`.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=0.1)
        >>> select = dict(where=lambda p: p["A"], layout="A@x")
        >>> params = jc.project_params({"A": jnp.eye(3)}, constraint, **select)
        >>> jc.verify_params(params, constraint, **select).status
        'proved'
    """
    check_perturbation(perturbation)
    selection = Selection(constraint, where, layout, stacked)
    found, required = selection.find(params), required_nodes(params)
    if not found.names:
        raise ValueError(NOTHING_FOUND)
    for index, name in found.names.items():
        node = required.get(name) or found.leaves[index]
        found.leaves[index] = node.project(Options(perturbation, solver))
    return selection.unflatten(found, found.leaves)


def verify_params(
    params: PyTree,
    constraint: Constraint | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
    stacked: bool = False,
) -> ParamsVerdict:
    """Verify a model in float64, on its weights as stored.

    A weight in a block is held to the constraint that follows from the block's step, activation and
    solver, whatever its node says. The arguments are those of `keep_contractive`.
    """
    found = Selection(constraint, where, layout, stacked).find(params)
    check_parts(params)
    check_finite(params)
    required = required_nodes(params)
    nodes = {name: found.leaves[index] for index, name in found.names.items()} | required
    if not nodes:
        raise ValueError(NOTHING_FOUND)
    blocks = blocks_in(params)

    def verdict_on(name: str, node: AbstractNode) -> Verdict:
        verdict = node.verify()
        for path, block in blocks:
            verdict = block._as_it_runs(verdict) if name.startswith(path + ".") else verdict
        return verdict

    return ParamsVerdict(
        {name: verdict_on(name, node) for name, node in nodes.items() if node is not None},
        tuple(name for name, node in nodes.items() if node is None),
        tuple(name for name, block in blocks if block.is_exact_flow),
    )
