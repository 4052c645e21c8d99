"""What the solvers work out about the balls, against the manual's formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CONSTRAINTS, gaussian, name
from oracles import hard_matrices

from jaxcontract._constraint import balls_of
from jaxcontract._solvers.interface import Task
from jaxcontract._solvers.lift import Problem
from jaxcontract._solvers.start import scalar_certificate
from jaxcontract._solvers.tracking import _slopes

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.parametrize("c", [c for c in CONSTRAINTS if c.min_slope < 1], ids=name),
]
start = jax.jit(scalar_certificate)


def ball(c, t):
    """`L`, `R` and the diagonal of the centre."""
    m, h = c.min_slope, c.euler_step or 0
    middle, alpha = (1 + m) / 2, 1 - h * c.leak
    r0 = (np.exp(2 * c.delta * h) - alpha**2) / h if h else 2 * (c.delta + c.leak)
    left = t * (1 - middle**2 * h * t) / (1 - m * h * t)
    return left, r0 + alpha**2 * m * t, -middle * alpha * t


def test_slopes_match_finite_differences(c):
    matrix, normal = gaussian(2, 5, 5).astype(float)
    balls = balls_of(c, jnp.float64)
    low, high = map(float, balls.certificate_range(jnp.asarray(matrix)))
    t = low + min(high - low, 10) * np.linspace(0.1, 0.9, 5)

    def inner_product(matrix, t):
        left, right, centre = ball(c, t)
        return np.sum(normal * (matrix - np.diag(centre)) / np.sqrt(np.outer(left, right)))

    by_diagonal, by_t = jax.jit(_slopes)(balls, matrix, t, normal)
    for i, step in enumerate(1e-6 * np.eye(5)):
        moved = [inner_product(matrix + sign * np.diag(step), t) for sign in (1, -1)]
        assert float(by_diagonal[i]) == pytest.approx((moved[0] - moved[1]) / 2e-6, abs=1e-6)
        moved = [inner_product(matrix, t + sign * step) for sign in (1, -1)]
        assert float(by_t[i]) == pytest.approx((moved[0] - moved[1]) / 2e-6, abs=1e-6)


def test_the_start_is_nearly_the_nearest_scalar_ball(c):
    def distance(matrix, t):
        left, right, centre = ball(c, t)
        values = np.linalg.svd(matrix - centre * np.eye(len(matrix)), compute_uv=False)
        return np.linalg.norm(np.maximum(values - np.sqrt(left * right), 0))

    balls = jax.tree.map(jnp.asarray, balls_of(c, jnp.float64))
    for matrix in hard_matrices(8).values():
        low, high = balls.certificate_range(jnp.asarray(matrix, float))
        problem = Problem.of(Task(jnp.asarray(matrix, float), balls, "full"))
        found = start(problem)[0] * problem.unit
        grid = float(low) + np.geomspace(1e-5, min(float(high - low), 1e5), 400)
        best = min(distance(matrix, t) for t in grid)
        assert distance(matrix, float(found)) <= 1.01 * best + 0.01 * np.linalg.norm(matrix) + 1e-4
