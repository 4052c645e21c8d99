"""Heun's method and RK4, proved as they run."""

import warnings

import cvxpy as cp
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import approx, gaussian

import jaxcontract as jc

KEY = jax.random.key(0)
SOLVERS = {"heun": diffrax.Heun(), "rk4": jc.RK4()}
TABLEAUS = {
    "heun": [[1], [1 / 2, 1 / 2]],
    "rk4": [[1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]],
}


def worst_step(method, euler):
    """The most that a step amplifies, over all fields whose Euler step amplifies by `euler`.

    The unknown is the Gram matrix of the difference of two states, and of their slopes.
    """
    basis = np.eye(len(TABLEAUS[method]) + 1)
    gram = cp.Variable(basis.shape, PSD=True)
    square, stage, conditions = lambda v: v @ gram @ v, basis[0], [gram[0, 0] == 1]
    for slope, row in zip(basis[1:], TABLEAUS[method], strict=True):
        conditions.append(square(stage + slope) <= euler**2 * square(stage))
        stage = basis[0] + np.array(row) @ basis[1 : 1 + len(row)]
    with warnings.catch_warnings(action="ignore"):
        return cp.Problem(cp.Maximize(square(stage)), conditions).solve(cp.CLARABEL) ** 0.5


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("euler", [0.05, 0.5, 0.9, 0.98, 1.0, 1.02, 1.3, 3.0])
def test_the_converted_rate_against_a_semidefinite_program(method, euler):
    c = jc.Contraction(min_slope=1.0, euler_step=1.0, delta=30.0, method=method)
    bound, worst = np.exp(jc.verify([[euler - 1]], c).lower), worst_step(method, euler)
    assert worst * (1 - 1e-6) <= bound
    assert bound == approx(worst, rel=1e-5) or (method == "rk4" and euler > 1)


@pytest.mark.parametrize("method", SOLVERS)
def test_the_steps_are_those_of_diffrax(method):
    block, x = jc.NeuralODE(3, solver=SOLVERS[method], num_steps=4, key=KEY), gaussian(3)
    term = diffrax.ODETerm(block.vector_field)
    with jax.numpy_rank_promotion("allow"):
        expected = diffrax.diffeqsolve(term, SOLVERS[method], 0.0, 1.0, 0.25, jnp.asarray(x)).ys[0]
    np.testing.assert_allclose(block(x), expected, atol=1e-5)


@pytest.mark.parametrize("method", SOLVERS)
def test_training_cannot_exploit_the_solver(method):
    block = jc.NeuralODE(8, delta=-0.2, solver=SOLVERS[method], key=KEY)
    optimizer, x = optax.chain(optax.adam(0.1), jc.keep_contractive()), gaussian(8)

    def step(carry, _):
        grads = jax.grad(lambda block: jnp.sum((block(x) - 2 * x) ** 2))(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (block, _), _ = jax.lax.scan(step, (block, optimizer.init(block)), length=1000)
    jacobians = np.asarray(jax.jit(jax.vmap(jax.jacobian(block)))(3 * gaussian(500, 8)), float)
    assert jc.verify_params(block).status == "proved"
    assert 0.3 < np.linalg.norm(jacobians, 2, (1, 2)).max() <= jc.lipschitz_bound(block) < 0.819
