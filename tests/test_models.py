import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from cases import RUNTIME_ERRORS, approx, gaussian
from oracles import assert_admissible

import jaxcontract as jc

KEY = jax.random.key(0)
ACTIVATIONS = [
    jc.SmoothLeakyReLU(0.1),
    jc.SmoothLeakyReLU(1.0),
    jc.LeakyReLU(0.3),
    jc.ReLU(),
    jc.Tanh(),
]


def shaken(model, size=0.3, seed=0):
    """Every parameter moved, with no regard for the constraints."""
    return jax.tree.map(lambda p: p + size * gaussian(*p.shape, seed=seed).astype(p.dtype), model)


def steepest(model, size):
    jacobians = jax.jit(jax.vmap(jax.jacobian(model)))(2 * gaussian(500, size))
    return np.linalg.norm(np.asarray(jacobians, float), 2, axis=(1, 2)).max()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations_have_the_slopes_they_state(activation, x64):
    z = np.linspace(-15, 15, 30_000)
    slopes = np.diff(activation(z)) / np.diff(z)
    assert slopes.min() == approx(activation.min_slope, abs=1e-9)
    assert slopes.max() == approx(1, abs=1e-6)
    middles = (z[1:] + z[:-1]) / 2
    errors = np.abs(jax.vmap(jax.grad(activation))(middles) - slopes)
    assert np.sort(errors)[-2] < 1e-3  # a kink spoils one difference


def test_bad_activations_are_refused():
    with pytest.raises(TypeError, match="bare function"):
        jc.NeuralODE(4, activation=jax.nn.leaky_relu, key=KEY)
    for function, claim in [(jax.nn.gelu, 0.0), (jax.nn.leaky_relu, 0.1), (lambda z: 2 * z, 1.0)]:
        with pytest.raises(ValueError, match="not within"):
            jc.Activation(function, claim)
    with pytest.raises(ValueError, match="degenerate"):
        jc.NeuralODE(4, activation=jc.Tanh(), key=KEY)
    assert jc.Activation(jax.nn.elu, 0.0)(jnp.float32(2)) == 2


@pytest.mark.parametrize(
    "solver", [diffrax.Euler(), diffrax.Heun(), jc.RK4(), diffrax.Tsit5()], ids=type
)
def test_blocks_start_admissible(solver):
    for activation in ACTIVATIONS:
        for delta, leak, num_steps in [(0.5, 0, 10), (-0.2, 1, 10), (-1.5, 2, 100), (0, 3, 2)]:
            block = jc.NeuralODE(
                6,
                delta=delta,
                activation=activation,
                leak=leak,
                num_steps=num_steps,
                solver=solver,
                key=KEY,
            )
            assert_admissible(block.weight.matrix, block.weight.constraint)
            assert jc.verify_params(block)
    assert jc.verify_params(jc.NeuralODE(6, delta=-1.8, solver=solver, key=KEY))


def test_euler_steps_and_trajectory_by_hand():
    block = shaken(jc.NeuralODE(3, activation=jc.Tanh(), leak=0.5, t1=2.0, num_steps=20, key=KEY))
    states = [np.array([1.0, -2.0, 0.5])]
    for _ in range(20):
        x = states[-1]
        states.append(
            x
            + 0.1
            * (np.tanh(np.asarray(block.weight.matrix) @ x + np.asarray(block.bias)) - 0.5 * x)
        )
    np.testing.assert_allclose(block(states[0]), states[-1], atol=1e-5)
    expected = [states[0], (states[3] + states[4]) / 2, states[-1]]
    np.testing.assert_allclose(block.trajectory(states[0], [0, 0.35, 2]), expected, atol=1e-5)
    np.testing.assert_allclose(block.trajectory(states[0], [0, 4])[1], block(states[-1]), atol=1e-5)
    with pytest.raises(RUNTIME_ERRORS, match="traced ones must lie"):
        jax.jit(lambda ts: block.trajectory(states[0], ts))(jnp.array([0, 3.0])).block_until_ready()
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        block(jnp.ones((5, 3)))


@pytest.mark.parametrize("options", [{}, {"tolerance": 1e-6}])
def test_another_solver_follows_the_exact_flow(options):
    block = jc.NeuralODE(
        3, delta=-0.5, activation=jc.Tanh(), leak=1.0, solver=diffrax.Tsit5(), key=KEY, **options
    )
    assert block.weight.constraint.euler_step is None
    a, x, ts = np.asarray(block.weight.matrix, float), np.array([1.0, -2.0, 0.5]), [0.25, 1.0]
    exact = scipy.integrate.solve_ivp(
        lambda t, x: np.tanh(a @ x) - x, (0, 1), x, t_eval=ts, rtol=1e-9
    )
    np.testing.assert_allclose(block.trajectory(x, ts), exact.y.T, atol=1e-3)
    value, grads = jax.value_and_grad(lambda block: jnp.sum(block(x)))(block)
    assert value == approx(exact.y[:, -1].sum(), abs=1e-3) and np.abs(grads.bias).max() > 0


MODELS = {
    "neural": lambda: jc.NeuralODE(4, delta=-0.5, key=KEY),
    "free": lambda: jc.NeuralODE(4, delta=None, key=KEY),
    "potential": lambda: jc.PotentialODE(4, hidden=7, key=KEY),
    "classifier": lambda: jc.Classifier(4, 3, width=5, input_scale=0.25, input_mean=1.0, key=KEY),
}


@pytest.mark.parametrize("kind", MODELS)
def test_lipschitz_bound_holds_even_for_a_stale_proof(kind):
    model = MODELS[kind]()
    for size in (0.0, 0.3, 2.0):
        edited = shaken(model, size)
        assert steepest(edited, 4) <= jc.lipschitz_bound(edited) * (1 + 1e-6)
    if kind in ("neural", "potential"):
        assert jc.lipschitz_bound(model) <= {"neural": np.exp(-0.5), "potential": 1 + 1e-5}[kind]


@pytest.mark.parametrize("kind", MODELS)
def test_gradient_of_the_lipschitz_bound(kind, x64):
    model = shaken(MODELS[kind]())
    direction = jax.tree.map(lambda p, q: q - p, model, shaken(model, 1.0, seed=1))
    at = lambda s: jc.lipschitz_bound(jax.tree.map(lambda p, d: p + s * d, model, direction))
    assert jax.grad(at)(0.0) == approx((at(1e-6) - at(-1e-6)) / 2e-6, rel=1e-5)


def test_gradient_of_the_bound_is_finite_at_repeated_singular_values():
    grads = jax.grad(jc.lipschitz_bound)(MODELS["classifier"]())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_a_broken_certificate_gives_no_bound():
    block = eqx.tree_at(lambda b: b.weight.certificate, MODELS["neural"](), jnp.full(4, 200.0))
    assert jc.lipschitz_bound(block) == np.inf


def test_equilibrium_and_its_gradient(dtype):
    block = jc.NeuralODE(5, delta=-0.3, key=KEY)
    with_bias = lambda bias: eqx.tree_at(lambda b: b.bias, block, bias)
    bias = 3 * gaussian(5).astype(dtype)
    # With no leak, the steady state is where Ax + b = 0.
    inverse = np.linalg.inv(np.asarray(block.weight.matrix, float))
    tolerance = 1e-9 if dtype == "float64" else 1e-4
    np.testing.assert_allclose(with_bias(bias).equilibrium(), -inverse @ bias, atol=tolerance)
    np.testing.assert_allclose(
        jax.jacobian(lambda b: with_bias(b).equilibrium())(bias), -inverse, atol=tolerance
    )


def test_equilibrium_is_where_trajectories_end():
    block = jc.NeuralODE(
        5, delta=-0.5, activation=jc.Tanh(), leak=1.0, t1=40.0, num_steps=400, key=KEY
    )
    for seed in range(10):
        driven = eqx.tree_at(lambda b: b.bias, block, jnp.asarray(10 * gaussian(5, seed=seed)))
        np.testing.assert_allclose(
            block.equilibrium(driven.bias), eqx.filter_jit(driven)(jnp.ones(5)), atol=1e-4
        )
    with pytest.raises(ValueError, match="delta < 0"):
        jc.NeuralODE(5, key=KEY).equilibrium()


def test_radius_of_a_linear_model_is_the_distance_to_the_boundary():
    model = jc.Classifier(2, 3, width=2, blocks=[], input_scale=0.5, key=KEY)
    head = jnp.array([[1.0, 0.0], [-1.0, 0.0], [0.0, 0.1]])
    model = eqx.tree_at(lambda m: (m.encoder.matrix, m.head), model, (jnp.eye(2), head))
    radius = jc.certified_radius(model, jnp.array([3.0, 0.0]), norm=2)
    assert 3 / 1.01**0.5 * (1 - 1e-4) < radius <= 3 / 1.01**0.5
    assert jc.certified_radius(model, jnp.array([3.0, 0.0]), norm=np.inf) == approx(radius / 2**0.5)
    for x in ([0.0, -1.0], [0.0, 0.0], [np.nan, 0.0]):  # ties, and no prediction at all
        assert jc.certified_radius(model, jnp.array(x), norm=2) == 0
    loss = jc.margin_loss(model, jnp.array([0.5, 0.0]), 0, margin=0.5, temperature=4.0)
    assert loss == approx(np.log(1 + np.exp(-2) + np.exp(2 - 4 / 1.01**0.5)), rel=1e-5)


def test_classifier_errors():
    model = MODELS["classifier"]()
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        model(jnp.ones((8, 4)))
    with pytest.raises(ValueError, match="norm must be"):
        jc.certified_radius(model, jnp.ones(4), norm=1)
    with pytest.raises(ValueError, match="width"):
        jc.Classifier(4, 3, blocks=[MODELS["neural"]()], key=KEY)
    with pytest.raises(TypeError, match="use verify"):
        jc.lipschitz_bound({"A": jnp.eye(2)})


def test_a_set_too_thin_for_float32_is_refused_when_the_block_is_built():
    emptiest = 10 * np.log(0.9 / 1.1)
    with pytest.raises(ValueError, match="Use float64"):
        jc.NeuralODE(6, delta=emptiest * (1 - 1e-6), key=jax.random.key(0))


@pytest.mark.parametrize(("width", "hidden"), [(1, 1), (784, 64), (300, 300)])
def test_an_orthonormal_start_is_inside_its_cap(width, hidden):
    weight = jc.PotentialODE(width, hidden=hidden, key=jax.random.key(0)).weight
    assert 0.999 < np.linalg.norm(np.asarray(weight.matrix, float), 2) <= weight.max_norm == 1
