"""The models as people call them: in other dtypes and units, chains, and JAX's transformations."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import approx, gaussian, run

import jaxcontract as jc

KEY = jax.random.key(0)
X = jnp.array([1.0, -2.0, 0.5])
BLOCKS = {
    "euler": lambda: jc.NeuralODE(3, key=KEY),
    "rk4": lambda: jc.NeuralODE(3, solver=jc.RK4(), num_steps=2, key=KEY),
    "tsit5": lambda: jc.NeuralODE(3, solver=diffrax.Tsit5(), key=KEY),
    "potential": lambda: jc.PotentialODE(3, key=KEY),
    "classifier": lambda: jc.Classifier(3, 3, width=3, key=KEY),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_copy_in_bfloat16_runs(kind):
    block = BLOCKS[kind]()
    half, call = optax.tree.cast(block, jnp.bfloat16), jax.jit(lambda block, x: block(x))
    for x in (X, X.astype(jnp.bfloat16)):
        assert call(half, x).dtype == x.dtype
        np.testing.assert_allclose(call(half, x).astype(float), call(block, X), atol=0.1)


def test_a_driven_copy_in_bfloat16_runs():
    model, u = jc.DrivenODE(1, 1, width=3, key=KEY), gaussian(20, 1)
    half = optax.tree.cast(model, jnp.bfloat16)
    np.testing.assert_allclose(half.simulate(u), model.simulate(u), atol=0.05)


def test_blocks_run_in_a_sequential():
    first, second, head = BLOCKS["euler"](), BLOCKS["potential"](), eqx.nn.Linear(3, 2, key=KEY)
    model = eqx.nn.Sequential([first, eqx.nn.Sequential([second, jc.Tanh()]), head])
    np.testing.assert_allclose(model(X), head(jnp.tanh(second(first(X)))), atol=1e-6)
    product = jc.lipschitz_bound(first) * np.linalg.norm(head.weight, 2)
    assert jc.lipschitz_bound(model) == approx(product, rel=1e-4)
    assert jc.verify_params(model).status == "proved" and jc.certified_radius(model, X, norm=2) > 0


def test_an_adaptive_solve_has_forward_and_second_derivatives():
    block = jc.NeuralODE(3, solver=diffrax.Bosh3(), activation=jc.Tanh(), leak=1.0, key=KEY)
    energy = lambda x: jnp.sum(block(x) ** 2)
    slope = jax.jit(jax.grad(energy))
    along = jax.jit(jax.grad(lambda x: jax.jvp(energy, (x,), (X,))[1]))(X)
    np.testing.assert_allclose(along, (slope(1.01 * X) - slope(0.99 * X)) / 0.02, atol=2e-3)


def test_an_implicit_solver_needs_no_tolerance():
    block = jc.NeuralODE(3, solver=diffrax.Kvaerno3(), key=KEY)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(block(X), BLOCKS["tsit5"]()(X), atol=1e-3)


@pytest.mark.parametrize(
    "adjoint", [diffrax.RecursiveCheckpointAdjoint(), diffrax.BacksolveAdjoint()], ids=type
)
def test_a_chosen_adjoint_takes_the_proved_steps(adjoint):
    options = {"num_steps": 200, "t1": 0.1, "activation": jc.Tanh(), "leak": 1.0, "key": KEY}
    blocks = [jc.NeuralODE(3, adjoint=choice, **options) for choice in (None, adjoint)]
    blocks = [jax.tree.map(lambda w: w / 200, block) for block in blocks]
    both = jax.jit(jax.value_and_grad(lambda block: jnp.sum(block(X) ** 2)))
    (expected, by_scan), (value, by_adjoint) = map(both, blocks)
    assert value == approx(expected, rel=1e-5) and not blocks[1].is_exact_flow
    np.testing.assert_allclose(by_adjoint.bias, by_scan.bias, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("drive", [1e-6, 1e3, 1e6])
def test_an_equilibrium_at_any_scale(drive):
    block = jc.NeuralODE(4, delta=-0.2, key=KEY)
    expected = -np.linalg.solve(block.weight.matrix, np.full(4, drive))
    np.testing.assert_allclose(block.equilibrium(jnp.full(4, drive)), expected, rtol=1e-3)


def test_a_model_of_pixels_takes_uint8():
    model, image = jc.Classifier(3, 2, width=3, pixels=True, key=KEY), np.uint8([0, 128, 255])
    for use in (model, lambda x: jc.certified_radius(model, x, norm=2)):
        np.testing.assert_allclose(use(image), use(image / 255), rtol=1e-4)
    with pytest.raises(RuntimeError, match="pixels / 255"):
        model(image.astype(np.int32))


def test_weight_decay_leaves_the_scaling_alone():
    model = jc.Classifier(3, 2, width=3, input_mean=0.5, key=KEY)
    optimizer = optax.chain(optax.adamw(1e-2, weight_decay=1.0), jc.keep_contractive())
    assert np.all(run(optimizer, model)[0].input_mean == 0.5)


def test_a_signal_far_from_zero_keeps_its_digits():
    noise = gaussian(50, 1).astype(float)
    scaling = {"input_mean": 1e5, "input_scale": 0.01, "output_mean": 1e5, "output_scale": 0.01}
    far, near = jc.DrivenODE(1, 1, key=KEY, **scaling), jc.DrivenODE(1, 1, key=KEY)
    outputs = far.simulate(1e5 + 0.01 * noise)
    np.testing.assert_allclose((outputs - 1e5) / 0.01, near.simulate(noise), atol=1e-5)
    with pytest.raises(ValueError, match="Pass NumPy float64"):
        jax.jit(lambda u: far.simulate(u))(1e5 + 0.01 * noise)


def test_a_rate_out_of_reach_is_named_in_the_callers_units():
    with pytest.raises(ValueError, match=r"must be at most 40000 "):
        jc.DrivenODE(1, 1, sample_time=0.001, leak=100.0, delta=-1e5, key=KEY)
