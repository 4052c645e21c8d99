"""What `project` and `keep_contractive` need from a solver."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from .._balls import CertifiedBalls
from .._constraint import Contraction
from .._spectral.clip import Store
from .._status import Status


class Solution(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    status: Status
    stats: dict[str, Array]
    state: Any  # whatever the solver's derivative rules need


class AbstractSolver(eqx.Module):
    """The base class of `Splitting` and `GradientFlow`."""

    differentiates_matrix: ClassVar[bool] = True

    @staticmethod  # Equinox takes 0.1 ms to bind a method, and every call of `project` would pay
    def check_constraint(constraint: Contraction) -> None:
        """Raise if the solver cannot handle this constraint."""

    def cold_start(self, matrix: Float[Array, "*batch n n"]) -> Any:
        """What to pass as `warm` at the first step of training."""

    def warm_start(self, solution: Solution) -> Any:
        """What the next step of training can reuse, besides the certificate."""

    @abc.abstractmethod
    def solve(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        guess: Array | None,
        store: Store,
        warm: Any,
    ) -> Solution:
        """Project one finite matrix on a set that is not empty.

        `guess` is a certificate, and `warm` is `None` or what `warm_start` last returned.
        """

    @abc.abstractmethod
    def tangents(
        self,
        matrix: Array,
        balls: CertifiedBalls,
        diagonal: bool,
        solution: Solution,
        tangents: tuple,
    ) -> tuple[Array, Array]:
        """The tangents of the result and of the distance, from those of `(matrix, balls.max_growth)`."""
