"""What `project` and `keep_contractive` need from a solver."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from .._balls import CertifiedBalls
from .._constraint import Contraction
from .._spectral.clip import Store, unrounded
from .._status import Status


def check_perturbation(perturbation: str) -> None:
    if perturbation not in ("full", "diagonal"):
        raise ValueError(f"perturbation must be 'full' or 'diagonal', got {perturbation!r}.")


class Task(eqx.Module):
    """One matrix to project."""

    matrix: Float[Array, "n n"]
    balls: CertifiedBalls
    perturbation: str = eqx.field(static=True)
    guess: Float[Array, " n"] | None = None  # the certificate of a nearby matrix
    store: Store = eqx.field(default=unrounded, static=True)
    warm: Any = None  # what the solver's `warm_start` last returned


class Solution(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    status: Status
    stats: dict[str, Array]
    state: Any  # whatever the solver's derivative rules need


class AbstractSolver(eqx.Module):
    """The base class of `Splitting` and `GradientFlow`."""

    differentiates_matrix: ClassVar[bool] = True

    def check_constraint(self, constraint: Contraction) -> None:
        """Raise if the solver cannot handle this constraint."""

    def cold_start(self, matrix: Float[Array, "*batch n n"]) -> Any:
        """What to pass as `warm` at the first step of training."""

    def warm_start(self, solution: Solution) -> Any:
        """What the next step of training can reuse, besides the certificate."""

    @abc.abstractmethod
    def solve(self, task: Task) -> Solution:
        """Project one finite matrix on a set that is not empty."""

    @abc.abstractmethod
    def tangents(self, task: Task, solution: Solution, tangent: Task) -> tuple[Array, Array]:
        """The tangents of the result and its distance, from those of the matrix and of `R₀`."""
