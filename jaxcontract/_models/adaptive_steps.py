"""An accurate solve, for the solvers whose steps cannot be proved."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._spectral.matrices import gram, norm

DEFAULT_TOLERANCE = 1e-5
MAX_ADAPTIVE_STEPS = 4096


def controlled(
    solver: diffrax.AbstractSolver, tolerance: float, matrix: Float[Array, "n n"], leak: float
) -> tuple[diffrax.AbstractSolver, Any]:
    """A solver that estimates its error, and its step size controller."""
    longest = None
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        # Near a steady state the error estimate vanishes, and the steps would grow until their
        # derivative, which the estimate does not see, exploded. ‖AᵀA‖_F is at least ‖A‖₂².
        stiffness = jnp.sqrt(norm(gram(jax.lax.stop_gradient(matrix)))) + leak
        longest = 1 / stiffness
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        solver = diffrax.HalfSolver(solver)
    return solver, diffrax.PIDController(tolerance, tolerance, dtmax=longest)
