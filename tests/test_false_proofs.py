"""Models that must not be called proved, and bounds at the ends of their range."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, RUNTIME_ERRORS, SELECT, constraint, gaussian, run

import jaxcontract as jc
from jaxcontract.experiments import export_matrices, save

KEY = jax.random.key(0)
LINEAR = eqx.nn.Linear(3, 3, key=KEY)


def before_a_block(layer):
    return eqx.nn.Sequential([layer, jc.NeuralODE(3, key=KEY)])


@pytest.mark.parametrize(
    "options", [{"solver": diffrax.Tsit5()}, {"solver": diffrax.Heun(), "tolerance": 1e-2}]
)
def test_a_bound_on_the_exact_flow_must_be_asked_for(options):
    block = jc.NeuralODE(8, delta=-0.2, key=KEY, **options)
    model = jc.Classifier(2, 2, width=8, blocks=[block], key=KEY)
    for part in (block, model, eqx.nn.Sequential([block])):
        with pytest.raises(ValueError, match="exact_flow=True"):
            jc.lipschitz_bound(part)
        verdict = jc.verify_params(part)
        assert verdict.status == "proved for the exact flow" and verdict.status in str(verdict)
    with pytest.raises(ValueError, match="exact flow"):
        jc.certified_radius(model, jnp.ones(2), norm=2)
    assert jc.lipschitz_bound(block, exact_flow=True) <= np.exp(-0.2)


def test_the_default_solve_is_as_contractive_as_its_flow():
    block = jc.NeuralODE(8, delta=-0.2, solver=diffrax.Tsit5(), key=KEY)
    stiff = eqx.tree_at(lambda b: b.weight, block, jax.tree.map(lambda w: 9 * w, block.weight))
    jacobians = jax.jit(jax.vmap(jax.jacobian(stiff)))(gaussian(50, 8))
    assert np.linalg.norm(jacobians, 2, (1, 2)).max() <= jc.lipschitz_bound(stiff, exact_flow=True)


@pytest.mark.parametrize("make", [jc.NeuralODE, jc.PotentialODE])
def test_a_weight_from_a_block_with_shorter_steps(make, tmp_path):
    donor = make(8, num_steps=100, key=KEY)
    edited = eqx.tree_at(lambda b: b.weight, make(8, key=KEY), donor.weight)
    assert jc.verify_params(edited).status == "refuted"
    for use in (jc.keep_contractive().init, lambda model: save(tmp_path, model)):
        with pytest.raises(ValueError, match=r"does not describe this block(.|\n)*project_params"):
            use(edited)
    assert jc.verify_params(jc.project_params(edited))


@pytest.mark.parametrize(
    ("make", "free"),
    [
        (lambda: jc.Classifier(4, 2, width=3, delta=None, key=KEY), ".blocks[0].weight"),
        (lambda: jc.Classifier(4, 2, width=3, max_norm=None, key=KEY), ".encoder"),
        (lambda: jc.DrivenODE(1, 1, width=3, delta=None, key=KEY), ".field.network"),
        (lambda: jc.Classifier(4, 2, width=3, blocks=[LINEAR], key=KEY), ".blocks[0]"),
        (lambda: before_a_block(eqx.nn.LayerNorm(3)), ".layers[0]"),
        (lambda: before_a_block(eqx.nn.Sequential([LINEAR])), ".layers[0].layers[0]"),
    ],
)
def test_a_free_part_is_named(make, free):
    verdict = jc.verify_params(make())
    assert not verdict and verdict.status == "unconstrained"
    assert verdict.unconstrained == ("params" + free,) and free[1:] in str(verdict)


def test_a_kernel_is_no_stack():
    flax_kernel, torch_kernel = {"A": jnp.zeros((3, 3, 8, 8))}, jnp.zeros((8, 8, 3, 3))
    calls = [
        lambda: jc.project_params(flax_kernel, EULER, **SELECT),
        lambda: jc.verify_params(flax_kernel, EULER, **SELECT),
        lambda: jc.keep_contractive(EULER, **SELECT).init(flax_kernel),
        lambda: jc.verify(flax_kernel["A"], EULER),
        lambda: jc.NormCapped(torch_kernel, 1.0),
        lambda: jc.Contractive(torch_kernel, torch_kernel[..., 0], EULER),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"stacked=True.*convolution"):
            call()


def test_vmap_makes_a_stack():
    blocks = jax.vmap(lambda key: jc.NeuralODE(4, key=key))(jax.random.split(KEY, 3))
    history, _ = run(optax.chain(optax.adam(0.1), jc.keep_contractive()), blocks)
    last = jax.tree.map(lambda h: h[-1], history)
    assert "proved, as a stack of 3" in str(jc.verify_params(last))
    assert np.all(jax.vmap(jc.lipschitz_bound)(last) <= 1 + 1e-5)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jc.lipschitz_bound(last)


@pytest.mark.parametrize(
    "base", [jc.NeuralODE, jc.PotentialODE, jc.Classifier, jc.DrivenODE, jc.Tanh, jc.NormCapped]
)
def test_concrete_classes_are_final(base):
    with pytest.raises(TypeError, match="is final"):
        type("Mine", (base,), {})


def test_a_subclass_of_a_solver_or_of_a_layer_is_not_trusted():
    solver, layer = type("Mine", (diffrax.Heun,), {})(), type("Mine", (eqx.nn.Linear,), {})
    assert jc.NeuralODE(2, solver=solver, key=KEY).is_exact_flow
    with pytest.raises(TypeError, match="Cannot bound a Mine"):
        jc.lipschitz_bound(eqx.nn.Sequential([layer(2, 2, key=KEY)]))


@pytest.mark.parametrize("function", [jax.nn.standardize, jax.nn.softmax, jnp.cumsum, jnp.flip])
def test_an_activation_that_mixes_entries_is_refused(function):
    with pytest.raises(ValueError, match="each entry by itself"):
        jc.Activation(function, 0.0)


def test_a_radius_allows_for_rounding_before_the_head():
    model = jc.Classifier(1, 2, width=1, blocks=[], input_mean=1e7, key=KEY)
    parts = jnp.ones((1, 1)), jnp.array([[-1.0], [1.0]]), jnp.array([0.5, -0.5])
    model = eqx.tree_at(lambda m: (m.encoder.matrix, m.head, m.head_bias), model, parts)
    assert jc.certified_radius(model, np.array([1e7 + 0.49]), norm=2) < 0.01
    assert 900 < jc.certified_radius(model, np.array([1e7 + 1000]), norm=2) < 999.5


def test_nan_is_neither_proved_nor_bounded():
    model = jc.Classifier(2, 2, width=2, key=KEY)
    model = eqx.tree_at(lambda m: m.head_bias, model, jnp.full(2, jnp.nan))
    with pytest.raises(ValueError, match="head_bias contains NaN"):
        jc.verify_params(model)
    assert jc.lipschitz_bound(model) == np.inf


@pytest.mark.parametrize("size", [1e-308, 1e-320])
def test_a_tiny_expanding_matrix_is_refuted(size):
    for h in (None, 0.1):
        assert not jc.verify(size * np.eye(3), constraint(0.1, h))


def test_a_bound_never_underflows_to_zero():
    block = jc.NeuralODE(2, delta=-1.5, t1=100.0, num_steps=1000, key=KEY)
    assert 0 < jc.lipschitz_bound(block) < 1e-30


def test_a_trajectory_keeps_its_rate_between_steps():
    block = jc.NeuralODE(1, delta=-2.5, activation=jc.LeakyReLU(1.0), num_steps=1, key=KEY)
    ts = np.linspace(0, 1, 21)
    assert np.all(np.abs(block.trajectory(jnp.ones(1), ts)[:, 0]) <= np.exp(-2.5 * ts) + 1e-6)


def test_a_looser_delta_in_training_is_not_trusted(tmp_path):
    model = jc.DrivenODE(1, 1, width=4, key=KEY)
    transform, still = jc.keep_contractive(delta=0.5), optax.tree.zeros_like(model)
    update = eqx.tree_at(lambda m: m.field.weights.linear, still, 1.2 * jnp.eye(4, 5))
    model = optax.apply_updates(model, transform.update(update, transform.init(model), model)[0])
    export_matrices(tmp_path / "plant.npz", model)
    assert np.load(tmp_path / "plant.npz")["delta"] >= model.report().rate > 0
    block = jc.NeuralODE(4, delta=-0.02, leak=1.0, activation=jc.Tanh(), key=KEY)
    history, _ = run(optax.chain(optax.adam(0.3), jc.keep_contractive(delta=0.5)), block)
    with pytest.raises(RUNTIME_ERRORS, match="weights that prove it"):
        jax.tree.map(lambda h: h[-1], history).equilibrium().block_until_ready()
