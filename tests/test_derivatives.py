import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from cases import RUNTIME_ERRORS, approx, constraint, gaussian
from oracles import nearest

import jaxcontract as jc

TIGHT = jc.Splitting(rtol=1e-10, atol=1e-12, max_steps=5000)
N = 5
WEIGHTS, DIRECTION = gaussian(N, N, seed=7).astype(float), gaussian(N, N, seed=8).astype(float)
SKEW = np.triu(gaussian(N, N), 1) - np.triu(gaussian(N, N), 1).T
SETS = {
    "flow": (0.1, None, 0.0),
    "euler": (0.1, 0.1, 0.0),
    "leaky": (0.0, 0.1, 1.0),
    "steep": (0.8, None, 0.0),
}


def layer(matrix, delta, kind, perturbation, solver):
    m, h, leak = SETS.get(kind, kind)
    result = jc.project(
        matrix, constraint(m, h, delta, leak), perturbation=perturbation, solver=solver
    )
    return jnp.stack([jnp.sum(result.matrix * WEIGHTS.astype(matrix.dtype)), result.distance])


def differences(matrix, *options, step=1e-4):
    """Of both outputs, along DIRECTION and by δ, in float64."""
    with jax.enable_x64(True):
        at = lambda s, d: np.asarray(layer(matrix + s * DIRECTION, -0.2 + d, *options, TIGHT))
        return np.stack([at(step, 0) - at(-step, 0), at(0, step) - at(0, -step)], 1) / (2 * step)


def reverse_mode(matrix, *options):
    outputs, pull_back = jax.vjp(
        lambda a, d: layer(a, d, *options), matrix, matrix.dtype.type(-0.2)
    )
    rows = [pull_back(row) for row in np.eye(2, dtype=outputs.dtype)]
    return np.array([[np.sum(np.asarray(by_a) * DIRECTION), by_delta] for by_a, by_delta in rows])


@pytest.mark.parametrize("perturbation", ["full", "diagonal"])
def test_gradients_agree_with_finite_differences(perturbation, dtype):
    cases = [(kind, 0.6 * gaussian(N, N, seed=4) + 0.5 * np.eye(N)) for kind in SETS]
    if perturbation == "full":  # repeated eigenvalues
        cases += [("flow", np.eye(N)), ("euler", np.eye(N)), ("flow", SKEW), ("euler", SKEW)]
    solver, tolerance = (TIGHT, 1e-5) if dtype == "float64" else (jc.Splitting(), 1e-2)
    for kind, matrix in cases:
        expected = differences(matrix.astype(float), kind, perturbation)
        found = reverse_mode(matrix.astype(dtype), kind, perturbation, solver)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=kind)


def test_gradient_agrees_with_differences_of_cvxpy():
    matrix, c = gaussian(N, N, seed=4), constraint(0.1, None, -0.2)
    ahead, behind = (nearest(matrix + s * DIRECTION, c)[0] for s in (1e-2, -1e-2))
    found = reverse_mode(matrix, "flow", "full", jc.Splitting())[0, 0]
    assert found == approx(np.sum((ahead - behind) * WEIGHTS) / 2e-2, rel=2e-2, abs=2e-2)


def test_closed_form_at_unit_slope(x64):
    def closed_form(matrix, delta):
        values, vectors = jnp.linalg.eigh((matrix + matrix.T) / 2)
        change = (vectors * jax.nn.relu(values - delta)[None]) @ vectors.T
        return jnp.stack([jnp.sum((matrix - change) * WEIGHTS), jnp.linalg.norm(change)])

    matrix = gaussian(N, N).astype(float)
    by_a, by_delta = jax.jacobian(closed_form, (0, 1))(matrix, -0.2)
    expected = np.stack([np.sum(np.asarray(by_a) * DIRECTION, (1, 2)), by_delta], 1)
    np.testing.assert_allclose(
        reverse_mode(matrix, (1.0, None, 0.0), "full", TIGHT), expected, atol=1e-5
    )


def test_identity_inside_and_on_a_projected_input():
    projected = np.asarray(jc.project(gaussian(N, N), constraint(0.1, None, -0.2)).matrix)
    for matrix in (-5 * np.eye(N, dtype=np.float32), projected):
        found = reverse_mode(matrix, "flow", "full", jc.Splitting())
        np.testing.assert_allclose(found, [[np.sum(WEIGHTS * DIRECTION), 0], [0, 0]], atol=1e-5)


def test_vmap_of_jvp_agrees_with_reverse_mode():
    matrices = np.stack([gaussian(N, N, seed=4), -5 * np.eye(N, dtype=np.float32)])
    options = ("euler", "full", jc.Splitting())
    forward = lambda a: jax.jvp(
        lambda a: layer(a, -0.2, *options), (a,), (DIRECTION.astype(a.dtype),)
    )[1]
    expected = [reverse_mode(matrix, *options)[:, 0] for matrix in matrices]
    np.testing.assert_allclose(jax.vmap(forward)(matrices), expected, rtol=1e-2, atol=1e-2)


def test_no_convergence_is_an_error_not_a_wrong_gradient():
    with pytest.raises(RUNTIME_ERRORS, match="did not converge"):
        reverse_mode(gaussian(N, N), "flow", "full", jc.Splitting(max_steps=1))


def test_second_derivatives_are_refused():
    distance = lambda a: jc.project(a, constraint(0.1, None)).distance
    with pytest.raises(NotImplementedError, match="Only first derivatives"):
        jax.eval_shape(jax.hessian(distance), gaussian(N, N))


def test_no_array_grows_with_the_steps_or_as_n_to_the_fourth():
    def largest(jaxpr):
        sizes = [getattr(v.aval, "size", 0) for eqn in jaxpr.eqns for v in eqn.outvars]
        return max(sizes + [largest(sub) for sub in jax.extend.core.subjaxprs(jaxpr)], default=0)

    def measure(max_steps, n=256):
        solve = functools.partial(jc.project, solver=jc.Splitting(max_steps=max_steps))
        loss = lambda a: jnp.sum(solve(a, constraint(0.1, None)).matrix ** 2)
        return largest(jax.make_jaxpr(jax.grad(loss))(jnp.eye(n)).jaxpr)

    assert measure(100) == measure(100_000) < 200 * 256**2


@pytest.mark.parametrize("matrix", [gaussian(N, N), SKEW - 2 * np.eye(N)], ids=["gaussian", "skew"])
def test_gradient_of_the_upper_bound(matrix, dtype):
    upper = lambda a: jc.log_norm_bounds(a, min_slope=0.1).upper
    found = np.sum(np.asarray(jax.grad(upper)(matrix.astype(dtype))) * DIRECTION)
    with jax.enable_x64(True):
        expected = (upper(matrix + 1e-5 * DIRECTION) - upper(matrix - 1e-5 * DIRECTION)) / 2e-5
    assert found == approx(float(expected), abs=1e-5 if dtype == "float64" else 1e-2)
