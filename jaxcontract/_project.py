"""`project`: the nearest admissible matrix, with its proof and its derivative."""

import functools
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from ._batching import in_turn_on_a_cpu, over_leading_axes
from ._checks import as_matrices, check_certificate, check_stack
from ._constraint import Contraction, balls_of
from ._control_flow import vary_together
from ._no_derivative import first_order_only, without_derivative
from ._solvers.interface import AbstractSolver, Solution, Task, check_perturbation
from ._solvers.splitting import Splitting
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
        if self._has_derivative:
            return self._matrix
        return without_derivative(self._matrix, _ONLY_DISTANCE)


def check_solver(solver: AbstractSolver, constraint: Contraction) -> None:
    if not isinstance(solver, AbstractSolver):
        raise TypeError(f"solver must be Splitting() or GradientFlow(), got {solver!r}.")
    solver.check_constraint(constraint)


def _harmless(task: Task) -> tuple[Task, Status]:
    """Swap a problem that has no answer for a trivial one, so that no solver loops on it."""
    matrix, balls = task.matrix, task.balls
    status = Status.where(balls.is_empty(), Status.empty_set, Status.successful)
    status = Status.where(jnp.isfinite(norm(matrix)), status, Status.precision_exhausted)
    status = Status.where(jnp.all(jnp.isfinite(matrix)), status, Status.nonfinite)
    trivial = jnp.zeros_like(matrix), balls._replace(max_growth=jnp.ones_like(balls.max_growth))
    matrix, balls = optax.tree.where(has_failed(status), trivial, (matrix, balls))
    return replace(task, matrix=matrix, balls=balls), status


def solve_one(solver: AbstractSolver, task: Task) -> Solution:
    """Project any one matrix. A failure leaves its cause in the status, and NaN in the matrix."""
    task, status = _harmless(vary_together(task))
    solution = solver.solve(task)
    status = Status.where(has_failed(status), status, solution.status)
    matrix = jnp.where(has_failed(status), jnp.nan, solution.matrix)
    return solution._replace(matrix=matrix, status=status)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(solver: AbstractSolver, task: Task) -> tuple[Array, Array, Solution]:
    solution = in_turn_on_a_cpu(lambda task: solve_one(solver, task))(task)
    return solution.matrix, norm(solution.matrix - task.matrix), solution


@_differentiable.defjvp
def _differentiable_jvp(solver: AbstractSolver, primals: tuple, tangents: tuple) -> tuple:
    (task,) = first_order_only(primals)
    nearest, distance, solution = _differentiable(solver, task)
    task, _ = _harmless(task)
    failed = has_failed(solution.status)
    # A failed solve is differentiated as if nothing had moved, and then made NaN.
    usable = solution._replace(matrix=jnp.where(failed, task.matrix, nearest))
    poison = jnp.where(failed, jnp.nan, jnp.ones_like(distance))
    results = (poison * result for result in solver.tangents(task, usable, *tangents))
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, solution)
    return (nearest, distance, solution), (*results, zeros)


@functools.partial(jax.jit, static_argnums=0)
def _project(solver: AbstractSolver, stack: Task) -> Projection:
    def project_one(matrix: Array, guess: Array | None) -> Projection:
        task = vary_together(replace(stack, matrix=matrix, guess=guess))
        nearest, distance, (_, t, status, stats, _) = _differentiable(solver, task)
        return Projection(nearest, distance, t, status, stats, solver.differentiates_matrix)

    return over_leading_axes(project_one, stack.matrix.ndim - 2)(stack.matrix, stack.guess)


def project(
    matrix: ArrayLike,
    constraint: Contraction,
    *,
    perturbation: str = "full",
    solver: AbstractSolver = Splitting(),  # noqa: B008  (immutable)
    certificate: ArrayLike | None = None,
    stacked: bool = False,
    throw: bool = True,
) -> Projection:
    """Move a matrix to the nearest one, in Frobenius norm, that is proved admissible.

    The result is admissible as stored, in its own dtype. A matrix that `certificate` proves, or
    that lies well inside the set, comes back unchanged. `.matrix` and `.distance` are
    differentiable in `matrix` and in `constraint.delta`, implicitly.

    Args:
        matrix: The `A` of `σ(Ax + b)`, float32 or float64.
        constraint: The set to project on.
        perturbation: `"full"`, or `"diagonal"` to keep every off-diagonal entry.
        solver: `Splitting()` or `GradientFlow()`.
        certificate: The certificate of a nearby matrix, as a warm start.
        stacked: Whether `matrix` may have leading axes, which then index separate layers.
        throw: Whether to raise when no admissible matrix is found. If false, the matrix is NaN and
            `status` gives the cause. A stop at `max_steps` never raises: it is admissible.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=None, delta=-0.2)
        >>> result = jc.project(jnp.array([[-1.0, 2.0], [-2.0, -1.0]]), constraint)
        >>> bool(jc.verify(result.matrix, constraint, result.certificate))
        True
    """
    matrix = as_matrices(matrix)
    check_stack(matrix.shape, "matrix", stacked)
    check_perturbation(perturbation)
    balls = balls_of(constraint, matrix.dtype)
    check_solver(solver, constraint)
    guess = None
    if certificate is not None:
        guess = jnp.asarray(certificate, matrix.dtype)
        check_certificate(guess.shape, matrix.shape)
    result = _project(solver, Task(matrix, balls, perturbation, guess))
    return raise_on_failure(result, result.status) if throw else result
