"""Convolutional blocks, alone and in chains."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import constraint, gaussian, run
from oracles import assert_admissible, convolution_matrix

import jaxcontract as jc
from jaxcontract.experiments import load, pgd, save

KEYS = jax.random.split(jax.random.key(0), 6)
X = gaussian(5, 6, 2)
BLOCKS = {
    "downsample": lambda: jc.Downsample(2, 5, key=KEYS[0]),
    "widen": lambda: jc.Downsample(2, 3, patch=1, key=KEYS[0]),
    "patches": lambda: jc.PatchODE(2, key=KEYS[0]),
    "shifted": lambda: jc.PatchODE(2, patch=3, shift=2, activation=jc.Tanh(), key=KEYS[0]),
    "kernel": lambda: jc.ConvODE(2, (5, 6), delta=-0.3, key=KEYS[0]),
    "circular": lambda: jc.ConvODE(
        2, (5, 6), padding="CIRCULAR", solver=diffrax.Heun(), key=KEYS[0]
    ),
    "free": lambda: jc.ConvODE(2, (5, 6), delta=None, key=KEYS[0]),
    "centre": lambda: jc.Centre([1000.1, -3.0]),
}


def shaken(block, size):
    return jax.tree.map(lambda leaf: leaf + size * gaussian(*leaf.shape), block)


@pytest.mark.parametrize("kind", BLOCKS)
def test_bounds_hold_after_any_edit(kind):
    for size in (0.0, 0.3):
        block = shaken(BLOCKS[kind](), size)
        jacobians = jax.vmap(jax.jacfwd(block))(gaussian(20, *X.shape)).reshape(20, -1, X.size)
        bound = jc.lipschitz_bound(block)
        assert np.linalg.norm(np.float64(jacobians), 2, axis=(1, 2)).max() <= bound * (1 + 1e-6)
        assert size or kind == "free" or bound < 1.001
        rounded, allowed = (
            block(jnp.asarray(X)),
            block.rounding_error(jnp.asarray(X), jnp.zeros(())),
        )
        with jax.enable_x64(True):
            exact = optax.tree.cast(block, float)(jnp.asarray(X, float))
            assert 0 < np.linalg.norm(exact - rounded) <= allowed


def test_patches_are_those_that_the_manual_names():
    block, x = shaken(jc.PatchODE(2, shift=1, key=KEYS[0]), 0.1), X.copy()
    for i, j in [(1, 1), (1, 3), (3, 1), (3, 3)]:
        x[i : i + 2, j : j + 2] = block.block(X[i : i + 2, j : j + 2].ravel()).reshape(2, 2, 2)
    np.testing.assert_allclose(block(X), x, atol=1e-6)
    np.testing.assert_array_equal(block(X[:1]), X[:1])
    whole = jc.Downsample(2, 32, patch=4, key=KEYS[0])(X)
    assert whole.shape == (2, 2, 32) and np.isclose(np.linalg.norm(whole), np.linalg.norm(X), 1e-4)


def test_a_trained_field_is_admissible_and_its_bound_has_a_gradient():
    block = jc.ConvODE(2, (4,), delta=-0.3, key=KEYS[0])
    history, _ = run(optax.chain(optax.adam(0.3), jc.keep_contractive()), block)
    matrices = [convolution_matrix(kernel, (4,), "SAME") for kernel in history.kernel]
    assert_admissible(matrices, constraint(0.1, 0.1, -0.3))
    block = jax.tree.map(lambda leaf: leaf[-1], history)
    direction = shaken(optax.tree.zeros_like(block), 1.0)
    along = lambda step: jc.lipschitz_bound(optax.tree.add_scale(block, step, direction))
    assert np.isclose(jax.grad(along)(0.0), (along(1e-3) - along(-1e-3)) / 2e-3, rtol=0.05)


def test_a_kernel_is_held_to_the_block_that_runs_it():
    block = jc.ConvODE(2, (5, 6), key=KEYS[0])
    stiff = jc.ConvODE(2, (5, 6), num_steps=100, key=KEYS[0]).weight
    moved = eqx.tree_at(lambda block: block.weight, block, stiff)
    assert jc.verify_params(moved).status == "refuted" and jc.lipschitz_bound(moved) > 1
    assert jc.verify_params(jc.project_params(moved))
    assert jc.verify_params(BLOCKS["free"]()).status == "unconstrained"
    with pytest.raises(ValueError, match="or smaller"):
        block(jnp.ones((6, 6, 2)))
    with pytest.raises(TypeError, match="Euler"):
        jc.ConvODE(2, (5, 6), solver=diffrax.Tsit5(), key=KEYS[0])


def stem():
    return [
        jc.Downsample(2, 4, key=KEYS[0]),
        jc.Centre([0.1, 0.2, 0.3, 0.4]),
        jc.PatchODE(4, shift=1, key=KEYS[1]),
        eqx.nn.Dropout(0.5),
        jc.ConvODE(4, (3, 3), key=KEYS[2]),
    ]


MODELS = {
    "classifier": lambda: jc.Classifier(X.shape, 3, width=6, stem=stem(), key=KEYS[3]),
    "chain": lambda: eqx.nn.Sequential([*stem(), jc.Flatten(), eqx.nn.Linear(36, 3, key=KEYS[3])]),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_with_dropout_trains_and_is_proved_at_inference(kind, tmp_path):
    model, optimizer = MODELS[kind](), optax.chain(optax.adamw(0.05), jc.keep_contractive())
    assert not np.allclose(model(X, key=KEYS[4]), model(X, key=KEYS[5]))
    params = eqx.filter(model, eqx.is_array)
    grads = eqx.filter_grad(lambda model: model(X, key=KEYS[4])[0])(model)
    model = eqx.apply_updates(model, optimizer.update(grads, optimizer.init(params), params)[0])
    assert jc.verify_params(model).status == "unconstrained"
    with pytest.raises(ValueError, match="inference_mode"):
        jc.certified_radius(model, X, norm=2)

    model = eqx.nn.inference_mode(model)
    assert jc.verify_params(model) and eqx.tree_equal(load(save(tmp_path, model)), model)
    label, radius = jnp.argmax(model(X)), jc.certified_radius(model, X, norm=2)
    after = lambda size: jnp.argmax(model(pgd(model, X, label, size, norm=2, input_range=None)))
    assert radius > 0 and after(radius) == label != after(100.0)


def test_a_classifier_refuses_scrambled_axes_and_names_a_free_stem():
    model = jc.Classifier(X.shape, 3, width=6, stem=[BLOCKS["free"]()], key=KEYS[3])
    np.testing.assert_array_equal(model(X.ravel()), model(X))
    assert jc.verify_params(model).unconstrained == ("params.stem[0].weight",)
    with pytest.raises(ValueError, match=r"images of shape \(5, 6, 2\)"):
        model(np.moveaxis(X, 2, 0))
    with pytest.raises(ValueError, match=r"\(height, width, 2\)"):
        jc.Classifier(X.size, 3, stem=stem(), key=KEYS[3])


def test_a_stack_of_image_classifiers_is_verified():
    make = lambda key: jc.Classifier(X.shape, 3, blocks=[], stem=[jc.PatchODE(2, key=key)], key=key)
    assert jc.verify_params(jax.vmap(make)(KEYS[:2]))


@pytest.mark.parametrize(("width", "hidden"), [(2048, 4), (4, 2048), (512, 256)])
@pytest.mark.parametrize("bias", [-30.0, 0.0, 30.0])
def test_rounding_is_covered_where_equal_terms_make_errors_align(width, hidden, bias):
    block = jc.PotentialODE(width, hidden=hidden, t1=2.0, num_steps=1, key=KEYS[0])
    equal = jnp.full((hidden, width), 0.999 / (width * hidden) ** 0.5)
    block = eqx.tree_at(lambda b: (b.weight.matrix, b.bias), block, (equal, block.bias + bias))
    inputs = jnp.outer(jnp.geomspace(0.1, 1e4, 64), jnp.ones(width))
    rounded = jax.jit(lambda inputs: jax.vmap(block)(inputs))(inputs)  # may fuse its constants
    allowed = jax.vmap(block.rounding_error, (0, None))(inputs, jnp.zeros(()))
    x, matrix = np.float64(inputs), np.float64(equal)
    exact = x - 2 * np.maximum(x @ matrix.T + bias, 0) @ matrix
    assert np.all(np.linalg.norm(exact - rounded, axis=1) <= allowed)
