"""Project or verify every constrained weight of a pytree at once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._constraint import Contraction
from .._nodes import NormCapped
from .._project import project
from .._solvers.interface import AbstractSolver
from .._solvers.splitting import Splitting
from .._spectral.ball import NormBall
from .._spectral.clip import clip, orthonormalise, unrounded
from .._spectral.matrices import finite_or_zero
from .._spectral.rounding import rounding
from .._status import Status, proof_status, raise_on_failure
from .._verify import Verdict, as_host_matrices, verify
from .selection import Selection, Where


@dataclasses.dataclass(frozen=True)
class ParamsVerdict:
    """The verdicts on all constrained weights. It is truthy only when every one is proved.

    Attributes:
        verdicts: A `Verdict` for each weight, by its path in the parameters.
    """

    verdicts: dict[str, Verdict]

    @property
    def status(self) -> str:
        """`"refuted"` if any weight is, else `"unknown"` if any is, else `"proved"`."""
        statuses = {verdict.status for verdict in self.verdicts.values()}
        return next(status for status in ("refuted", "unknown", "proved") if status in statuses)

    def __bool__(self) -> bool:
        return self.status == "proved"


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cap(matrix: Array, max_norm: float, orthonormal: bool) -> tuple[Array, Status]:
    def cap_one(matrix: Array) -> tuple[Array, Status]:
        ball, finite = NormBall(max_norm), finite_or_zero(matrix)
        if orthonormal:
            clipped = orthonormalise(ball, finite, jnp.bool_(False), unrounded)
        else:
            clipped = clip(ball, finite)
        status = proof_status(clipped.proved)
        return clipped.matrix, Status.where(jnp.all(finite == matrix), status, Status.nonfinite)

    return over_leading_axes(in_turn_on_a_cpu(cap_one), matrix.ndim - 2)(matrix)


def project_params(
    params: PyTree,
    constraint: Contraction | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
    perturbation: str = "full",
    solver: AbstractSolver = Splitting(),  # noqa: B008  (immutable)
) -> PyTree:
    """Move every constrained weight to the nearest admissible one.

    An optimiser's `init` cannot change parameters, so call this first on weights that the library
    did not initialise. The arguments are those of `keep_contractive`.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=0.1)
        >>> select = dict(where=lambda p: p["A"], layout="A@x")
        >>> params = jc.project_params({"A": jnp.eye(3)}, constraint, **select)
        >>> jc.verify_params(params, constraint, **select).status
        'proved'
    """
    sites, leaves, structure = Selection(constraint, where, layout).find(params)
    for site in sites:
        matrix, node = site.read(leaves), leaves[site.position]
        if site.constraint is None:
            site.write(
                leaves, raise_on_failure(*_cap(matrix, node.max_norm, node.orthonormal)), None
            )
        else:
            t = site.certificate(leaves)
            result = project(
                matrix,
                site.constraint,
                perturbation=perturbation,
                solver=solver,
                certificate=t,
                stacked=True,
            )
            site.write(leaves, result.matrix, result.certificate)
    return jax.tree.unflatten(structure, leaves)


def _verify_cap(node: NormCapped, matrix: np.ndarray) -> Verdict:
    largest = float(np.max(np.linalg.norm(matrix, 2, axis=(-2, -1))))
    error = rounding(matrix) / 8  # an SVD errs less than the Gram matrix that the margin is for
    return Verdict.of(largest * (1 - error), largest * (1 + error), node.max_norm, None)


def verify_params(
    params: PyTree,
    constraint: Contraction | None = None,
    *,
    where: Where | None = None,
    layout: str | None = None,
) -> ParamsVerdict:
    """Run `verify` on every constrained weight of a model, and check every norm cap in float64.

    The arguments are those of `keep_contractive`.
    """
    sites, leaves, _ = Selection(constraint, where, layout).find(params)
    verdicts = {}
    for site in sites:
        matrix = as_host_matrices(site.read(leaves), site.name)
        if site.constraint is None:
            verdicts[site.name] = _verify_cap(leaves[site.position], matrix)
        else:
            verdicts[site.name] = verify(matrix, site.constraint, site.certificate(leaves))
    return ParamsVerdict(verdicts)
