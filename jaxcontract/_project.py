"""`project`: the nearest admissible matrix, with its proof and its derivative."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from ._balls import CertifiedBalls
from ._batching import in_turn_on_a_cpu, over_leading_axes
from ._checks import as_matrices, check_certificate, is_diagonal
from ._constraint import Contraction, balls_of
from ._no_derivative import first_order_only, without_derivative
from ._solvers.interface import AbstractSolver, Solution
from ._solvers.splitting import Splitting
from ._spectral.clip import Store, unrounded
from ._spectral.matrices import norm
from ._status import Status, has_failed, raise_on_failure

_ONLY_DISTANCE = (
    "This solver differentiates only .distance. To differentiate .matrix, use the default solver, "
    "Splitting()."
)


class Projection(eqx.Module):
    """The result of `project`. Every field has the leading axes of the input.

    Attributes:
        distance: The Frobenius distance of `matrix` from the input.
        certificate: The vector `t` that proves it, for `verify` or as a warm start. Up to n = 14
            `GradientFlow` proves its matrix corner by corner, and then `t` is only a warm start.
        status: A `Status`.
        stats: What the solver reports; always `num_steps`.
    """

    _matrix: Float[Array, "*batch n n"]
    distance: Float[Array, "*batch"]
    certificate: Float[Array, "*batch n"]
    status: Status
    stats: dict[str, Array]
    _has_derivative: bool = eqx.field(static=True)

    @property
    def matrix(self) -> Float[Array, "*batch n n"]:
        """The nearest admissible matrix."""
        # Refusing only on use leaves `distance` differentiable.
        return (
            self._matrix
            if self._has_derivative
            else without_derivative(self._matrix, _ONLY_DISTANCE)
        )


def check_solver(solver: AbstractSolver, constraint: Contraction) -> None:
    if not isinstance(solver, AbstractSolver):
        raise TypeError(f"solver must be Splitting() or GradientFlow(), got {solver!r}.")
    solver.check_constraint(constraint)


def _harmless(matrix: Array, balls: CertifiedBalls) -> tuple[Array, CertifiedBalls, Status]:
    """Swap a problem that has no answer for a trivial one, so that no solver loops on it."""
    status = Status.where(balls.is_empty(), Status.empty_set, Status.successful)
    status = Status.where(jnp.isfinite(norm(matrix)), status, Status.precision_exhausted)
    status = Status.where(jnp.all(jnp.isfinite(matrix)), status, Status.nonfinite)
    trivial = jnp.zeros_like(matrix), balls._replace(max_growth=jnp.ones_like(balls.max_growth))
    return *optax.tree.where(has_failed(status), trivial, (matrix, balls)), status


def solve_one(
    solver: AbstractSolver,
    diagonal: bool,
    matrix: Array,
    balls: CertifiedBalls,
    guess: Array | None,
    store: Store = unrounded,
    warm: Any = None,
) -> Solution:
    """Project any one matrix. A failure leaves its cause in the status, and NaN in the matrix."""
    matrix, balls, status = _harmless(matrix, balls)
    solution = solver.solve(matrix, balls, diagonal, guess, store, warm)
    status = Status.where(has_failed(status), status, solution.status)
    matrix = jnp.where(has_failed(status), jnp.nan, solution.matrix)
    return solution._replace(matrix=matrix, status=status)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    solver: AbstractSolver,
    diagonal: bool,
    matrix: Array,
    balls: CertifiedBalls,
    guess: Array | None,
) -> tuple[Array, Array, Solution]:
    solve = in_turn_on_a_cpu(lambda *problem: solve_one(solver, diagonal, *problem))
    solution = solve(matrix, balls, guess)
    return solution.matrix, norm(solution.matrix - matrix), solution


@_differentiable.defjvp
def _differentiable_jvp(
    solver: AbstractSolver, diagonal: bool, primals: tuple, tangents: tuple
) -> tuple:
    primals = first_order_only(primals)
    outputs = _differentiable(solver, diagonal, *primals)
    solution = outputs[2]
    matrix, balls, _ = _harmless(*primals[:2])
    failed = has_failed(solution.status)
    # A failed solve is differentiated as if nothing had moved, and then made NaN.
    usable = solution._replace(matrix=jnp.where(failed, matrix, solution.matrix))
    results = solver.tangents(
        matrix, balls, diagonal, usable, (tangents[0], tangents[1].max_growth)
    )
    poison = jnp.where(failed, jnp.nan, jnp.ones_like(balls.max_growth))
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, solution)
    return outputs, (*(poison * result for result in results), zeros)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _project(
    solver: AbstractSolver, diagonal: bool, matrix: Array, numbers: Array, guess: Array | None
) -> Projection:
    balls = CertifiedBalls(*numbers)

    def project_one(matrix: Array, guess: Array | None) -> Projection:
        nearest, distance, solution = _differentiable(solver, diagonal, matrix, balls, guess)
        return Projection(
            nearest,
            distance,
            solution.certificate,
            solution.status,
            solution.stats,
            solver.differentiates_matrix,
        )

    return over_leading_axes(project_one, matrix.ndim - 2)(matrix, guess)


def project(
    matrix: ArrayLike,
    constraint: Contraction,
    *,
    perturbation: str = "full",
    solver: AbstractSolver = Splitting(),  # noqa: B008  (immutable)
    certificate: ArrayLike | None = None,
    throw: bool = True,
) -> Projection:
    """Move a matrix to the nearest one, in Frobenius norm, that is proved admissible.

    The result is admissible as stored, in its own dtype. A matrix that `certificate` proves, or
    that lies well inside the set, comes back unchanged. `.matrix` and `.distance` are
    differentiable in `matrix` and in `constraint.delta`, implicitly.

    Args:
        matrix: The `A` of `σ(Ax + b)`, float32 or float64, with any leading batch axes.
        constraint: The set to project on.
        perturbation: `"full"`, or `"diagonal"` to keep every off-diagonal entry.
        solver: `Splitting()` or `GradientFlow()`.
        certificate: The certificate of a nearby matrix, as a warm start.
        throw: Whether to raise when no admissible matrix is found. If false, the matrix is NaN and
            `status` gives the cause. A stop at `max_steps` never raises: it is admissible.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=None, delta=-0.2)
        >>> result = jc.project(jnp.array([[-1.0, 2.0], [-2.0, -1.0]]), constraint)
        >>> bool(jc.verify(result.matrix, constraint, result.certificate))
        True
    """
    matrix = as_matrices(matrix)
    balls = balls_of(constraint, matrix.dtype)
    check_solver(solver, constraint)
    guess = None
    if certificate is not None:
        guess = jnp.asarray(certificate, matrix.dtype)
        check_certificate(guess.shape, matrix.shape)
    # One array reaches the device faster than seven scalars.
    numbers = (np if isinstance(balls.max_growth, np.generic) else jnp).asarray(balls)
    result = _project(solver, is_diagonal(perturbation), matrix, numbers, guess)
    return raise_on_failure(result, result.status) if throw else result
