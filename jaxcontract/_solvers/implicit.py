"""The derivative of the splitting solver's result, from its fixed-point equation."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from .._batching import without_deadlock
from .._control_flow import bounded_loop, error_if, rarely
from .._spectral.matrices import finite_or_zero, matmul, norm, sym
from .._spectral.psd import linearise_psd
from .._spectral.rounding import epsilon, tiny
from .douglas_rachford import Stopping, iterate, residual
from .interface import Solution, Task
from .lift import Problem

# A derivative depends on which eigenvalues are active, and they settle later than the distance.
_SHARPER = 0.03
_RESTART = 12
_MAX_CYCLES = 400


class _Krylov(NamedTuple):
    basis: Float[Array, "length+1 size"]
    hessenberg: Float[Array, "length+1 length"]


class _Estimate(NamedTuple):
    x: Array
    residual: Array


def _gmres(apply: Callable[[Array], Array], rhs: Array, length: int) -> Array:
    """One cycle, for `‖rhs‖ = 1`. Those of lineax and JAX do not run inside `shard_map`."""

    def extend(old: _Krylov, step: Array) -> _Krylov:
        new = image = apply(old.basis[step].reshape(rhs.shape)).ravel()
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            new = new - matmul(matmul(old.basis, new), old.basis)
        is_exhausted = norm(new) <= epsilon(rhs) * norm(image)
        basis = old.basis.at[step + 1].set(jnp.where(is_exhausted, 0, new / norm(new)))
        return _Krylov(basis, old.hessenberg.at[:, step].set(matmul(basis, image)))

    basis = jnp.pad(rhs.reshape(1, -1), ((0, length), (0, 0)))
    start = _Krylov(basis, jnp.zeros((length + 1, length), rhs.dtype))
    basis, hessenberg = bounded_loop(extend, start, length)
    invert = without_deadlock(lambda h: jnp.linalg.pinv(finite_or_zero(h), 8 * epsilon(h)))
    return matmul(invert(hessenberg)[:, 0], basis[:-1]).reshape(rhs.shape)


def _solve_consistent(apply: Callable[[Array], Array], rhs: Array, tolerance: float) -> Array:
    """Some solution of a system that is singular wherever `t` is not unique.

    GMRES breaks down on such a system, so each of its cycles solves a slightly shifted one for
    the true residual. The shift then slows nothing and biases nothing.
    """
    shifted = lambda v: apply(v) + epsilon(rhs) ** 0.6 * v
    # Small systems can afford the longer memory that their slow directions need.
    length = _RESTART * (3 if len(rhs) < 24 else 1)
    size = norm(rhs) + tiny(rhs)

    def refine(old: _Estimate, _: Array) -> _Estimate:
        x = old.x + norm(old.residual) * _gmres(shifted, old.residual / norm(old.residual), length)
        return _Estimate(x, rhs / size - apply(x))

    start = _Estimate(jnp.zeros_like(rhs), rhs / size)
    end = bounded_loop(refine, start, _MAX_CYCLES, lambda new: ~(norm(new.residual) > tolerance))
    return error_if(
        end.x * size,
        jnp.isfinite(size) & ~(norm(end.residual) <= tolerance),
        "The linear solve for the projection's derivative failed. The derivative may not exist "
        "here; otherwise use float64.",
    )


def implicit_tangents(
    task: Task, solution: Solution, tangent: Task, stopping: Stopping
) -> tuple[Array, Array]:
    """The tangents of the nearest matrix and of its distance, from those of `(target, R₀)`."""
    # The projection is homogeneous in (matrix, R₀, 1/h), so its derivative has no unit.
    problem, tangents = Problem.of(task), (tangent.matrix, tangent.balls.max_growth)
    is_inside = jnp.all(solution.matrix == task.matrix)
    sharper = Stopping(stopping.rtol * _SHARPER, stopping.atol * _SHARPER, 4 * stopping.max_steps)
    state = rarely(~is_inside, lambda start: iterate(problem, start, sharper), solution.state)
    block = error_if(
        state.block,
        ~is_inside & ~state.converged,
        "The projection did not converge, so its derivative would be wrong. Raise max_steps.",
    )
    primal, psd_derivative = linearise_psd(block)

    def posed(target: Array, max_growth: Array) -> Problem:
        return replace(problem, target=target, balls=problem.balls._replace(max_growth=max_growth))

    def fixed_point(block: Array, primal: Array, data: tuple) -> tuple[Array, Array]:
        at = state._replace(block=sym(block), primal=primal)
        gap, point = residual(posed(*data), at)
        # Unknowns are square arrays, so the antisymmetric part gets an equation too: it is zero.
        return gap + at.block - block, point.matrix

    data = (problem.target, problem.balls.max_growth)
    _, by_iterate = jax.linearize(lambda v, z: fixed_point(v, z, data), block, primal)
    _, by_data = jax.linearize(lambda data: fixed_point(block, primal, data), data)

    def jacobian(direction: Array) -> tuple[Array, Array]:
        return by_iterate(direction, psd_derivative(direction))

    # Inside the set the system is singular and not needed, so it gets a zero right-hand side.
    gap_tangent, direct = by_data(
        optax.tree.where(is_inside, optax.tree.zeros_like(data), tangents)
    )
    solve = functools.partial(_solve_consistent, tolerance=max(stopping.rtol, 200 * epsilon(block)))
    direction = jax.lax.custom_linear_solve(lambda v: -jacobian(v)[0], gap_tangent, solve, solve)
    indirect = jnp.where(is_inside, 0, jacobian(direction)[1])
    matrix_tangent = jnp.where(is_inside, tangent.matrix, direct + indirect)

    # The distance needs no solve: by the envelope theorem it follows the multiplier.
    def constraint(target: Array, max_growth: Array) -> Array:
        return posed(target, max_growth).block(state.lift, state.point._replace(matrix=target))

    dual = state.lift.penalty * (primal - block)
    distance = jnp.where(is_inside, jnp.inf, problem.distance(state.point.matrix) + tiny(dual))
    weights = jnp.where(is_inside, 0, -dual / distance)
    return matrix_tangent, jnp.sum(weights * jax.jvp(constraint, data, tangents)[1])
