"""`Contractive`: the square weight of `σ(Ax + b)`."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from .._balls import CertifiedBalls
from .._checks import check_certificate, check_square, check_stack
from .._constraint import Contraction
from .._project import check_solver, project
from .._solvers.best_certificate import search
from .._solvers.interface import Task
from .._solvers.tracking import Tracked, solve_exactly, track
from .._spectral.ball import separation
from .._verify import Verdict, verify
from .abstract import Options, Proposal
from .certified import AbstractCertified


class _AbstractContractive(AbstractCertified):
    matrix: eqx.AbstractVar[Array]

    def __check_init__(self) -> None:
        check_square(self.matrix.shape, "matrix")
        if self.certificate is not None:
            check_certificate(self.certificate.shape, self.matrix.shape)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    @property
    def _weight(self) -> Array:
        return self.matrix

    def _nearest(self, options: Options) -> Any:
        choices = {"solver": options.solver} if options.solver else {}
        return project(
            self.matrix, self.constraint, perturbation=options.perturbation,
            certificate=self.certificate, stacked=True, throw=options.throw, **choices,
        )  # fmt: skip

    def _cold_start(self, options: Options) -> tuple[Array, Any]:
        if options.solver is not None:
            check_solver(options.solver, self.constraint)
        t = self._nearest(options).certificate if self.certificate is None else self.certificate
        return t, None if options.solver is None else options.solver.cold_start(self.matrix)

    def _proves(self, balls: CertifiedBalls, t: Array, margins: float) -> Bool[Array, ""]:
        return balls.proves(self.matrix, t, margins)

    def _separation(self, balls: CertifiedBalls, t: Array, other: Array) -> Float[Array, ""]:
        return separation(balls.at(t), self.matrix, other)

    def _search(self, balls: CertifiedBalls) -> tuple[Bool[Array, ""], Array]:
        best = search(self.matrix, balls, sharpness=1e-5, stop_when_clear=True)
        return ~(best.floor > balls.max_growth), best.certificate

    def _move(self, proposal: Proposal, start: Tracked, store: Callable) -> Tracked:
        options, t = proposal.options, start.certificate
        task = Task(self.matrix, self._balls(options), options.perturbation, t, store, start.warm)
        # Under the flow with m > 0, a diagonal can always reach the set.
        may_widen = self.constraint.euler_step is not None or self.constraint.min_slope == 0
        if options.solver is not None:
            return solve_exactly(options.solver, task, start, may_widen)
        before = self._last_balls(proposal.memory).at(t).normalise(proposal.before.matrix)
        return track(task, start, before, proposal.slack, may_widen)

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
