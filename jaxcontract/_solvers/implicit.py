"""The derivative of the splitting solver's result, from its fixed-point equation."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optax
from jaxtyping import Array

from .._control_flow import rarely
from .._spectral.matrices import norm, sym
from .._spectral.psd import linearise_psd
from .._spectral.rounding import epsilon, tiny
from . import douglas_rachford
from .douglas_rachford import Iterate
from .lift import Problem

# A derivative depends on which eigenvalues are active, and they settle later than the distance.
_SHARPER = 0.03
_RESTART = 12
_MAX_CYCLES = 400


def _solve_consistent(apply: Callable[[Array], Array], rhs: Array, tolerance: float) -> Array:
    """Some solution of a system that is singular wherever `t` is not unique.

    GMRES breaks down on such a system, so each of its cycles solves a slightly shifted one for
    the true residual. The shift then slows nothing and biases nothing.
    """
    shift = epsilon(rhs) ** 0.6
    operator = lx.FunctionLinearOperator(
        lambda v: apply(v) + shift * v, jax.eval_shape(lambda: rhs)
    )
    # Small systems can afford the longer memory that their slow directions need.
    one_cycle = lx.GMRES(0, 0, max_steps=2, restart=_RESTART * (3 if len(rhs) < 24 else 1))
    size = norm(rhs) + tiny(rhs)
    goal = rhs / size

    def refine(carry: tuple) -> tuple:
        x, residual, count = carry
        length = norm(residual)
        x = x + length * lx.linear_solve(operator, residual / length, one_cycle, throw=False).value
        return x, goal - apply(x), count + 1

    x, residual, _ = jax.lax.while_loop(
        lambda carry: (norm(carry[1]) > tolerance) & (carry[2] < _MAX_CYCLES),
        refine,
        (jnp.zeros_like(rhs), goal, jnp.int32(0)),
    )
    return eqx.error_if(
        x * size,
        jnp.isfinite(size) & ~(norm(residual) <= tolerance),
        "The linear solve for the projection's derivative failed. The derivative may not exist "
        "here; otherwise use float64.",
    )


def implicit_tangents(
    problem: Problem,
    state: Iterate,
    diagonal: bool,
    is_inside: Array,
    rtol: float,
    atol: float,
    max_steps: int,
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """The tangents of the nearest matrix and of its distance, from those of `(target, R₀)`."""
    sharper = rtol * _SHARPER, atol * _SHARPER
    state = rarely(
        ~is_inside,
        lambda start: douglas_rachford.iterate(problem, start, diagonal, *sharper, 4 * max_steps),
        state,
    )
    block = eqx.error_if(
        state.block,
        ~is_inside & ~state.converged,
        "The projection did not converge, so its derivative would be wrong. Raise max_steps.",
    )
    primal, psd_derivative = linearise_psd(block)

    def posed(target: Array, max_growth: Array) -> Problem:
        return problem._replace(target=target, balls=problem.balls._replace(max_growth=max_growth))

    def fixed_point(block: Array, primal: Array, data: tuple) -> tuple[Array, Array]:
        at = state._replace(block=sym(block), primal=primal)
        gap, point = douglas_rachford.residual(posed(*data), at, diagonal)
        # Unknowns are square arrays, so the antisymmetric part gets an equation too: it is zero.
        return gap + at.block - block, point.matrix

    data = (problem.target, problem.balls.max_growth)
    _, by_iterate = jax.linearize(lambda v, z: fixed_point(v, z, data), block, primal)
    _, by_data = jax.linearize(lambda data: fixed_point(block, primal, data), data)

    def jacobian(direction: Array) -> tuple[Array, Array]:
        return by_iterate(direction, psd_derivative(direction))

    # Inside the set the system is singular and not needed, so it gets a zero right-hand side.
    gap_tangent, direct = by_data(
        optax.tree.where(is_inside, jax.tree.map(jnp.zeros_like, data), tangents)
    )
    solve = functools.partial(_solve_consistent, tolerance=max(rtol, 200 * epsilon(block)))
    direction = jax.lax.custom_linear_solve(lambda v: -jacobian(v)[0], gap_tangent, solve, solve)
    matrix_tangent = jnp.where(
        is_inside, tangents[0], direct + jnp.where(is_inside, 0, jacobian(direction)[1])
    )

    # The distance needs no solve: by the envelope theorem it follows the multiplier.
    def constraint(target: Array, max_growth: Array) -> Array:
        return posed(target, max_growth).block(state.lift, state.point._replace(matrix=target))

    dual = state.lift.penalty * (primal - block)
    distance = jnp.where(is_inside, jnp.inf, norm(state.point.matrix - problem.target) + tiny(dual))
    weights = jnp.where(is_inside, 0, -dual / distance)
    return matrix_tangent, jnp.sum(weights * jax.jvp(constraint, data, tangents)[1])
