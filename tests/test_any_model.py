"""Random models, edited at random: whatever is not refused must be true of the model that runs."""

import contextlib

import diffrax
import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcontract as jc

WIDTH = 3
SOLVERS = [diffrax.Euler(), diffrax.Heun(), jc.RK4(), diffrax.Midpoint(), diffrax.Tsit5()]
ACTIVATIONS = [jc.SmoothLeakyReLU(0.1), jc.LeakyReLU(0.3), jc.Tanh(), jc.ReLU()]
KEY = jax.random.key(0)


def neural(solver, num_steps, activation):
    return jc.NeuralODE(
        WIDTH, delta=-0.2, leak=0.5, solver=solver, num_steps=num_steps, activation=activation,
        key=KEY,
    )  # fmt: skip


def potential(solver, num_steps, activation):
    return jc.PotentialODE(WIDTH, hidden=4, num_steps=num_steps, activation=activation, key=KEY)


def mlp(solver, num_steps, activation):
    method = {diffrax.Euler: "euler", diffrax.Heun: "heun", jc.RK4: "rk4"}.get(type(solver))
    field = jc.MLPField(
        WIDTH, width=4, delta=-0.2, activation=activation, max_overshoot=1.5, key=KEY,
        euler_step=method and 1 / num_steps, method=method or "euler",
    )  # fmt: skip
    return jc.MLPBlock(field)


def weight_of(block):
    return block.field.network if hasattr(block, "field") else block.weight


def build(kind, make_block, settings, offset):
    """A model, and the way to its block."""
    block = make_block(*settings)
    if kind == "block":
        return block, lambda model: model
    if kind == "classifier":
        model = jc.Classifier(WIDTH, 2, width=WIDTH, blocks=[block], input_mean=offset, key=KEY)
        return model, lambda model: model.blocks[0]
    if kind == "sequential":
        layers = [block, jc.Tanh(), eqx.nn.Linear(WIDTH, 2, key=KEY)]
        return eqx.nn.Sequential(layers), lambda model: model.layers[0]
    model = jc.DrivenODE(1, 1, width=WIDTH, substeps=settings[1], activation=settings[2], key=KEY)
    return model, lambda model: model


def with_another_node(model, block_of, edit, donor):
    """Edits that change the model's structure."""
    own = lambda model: weight_of(block_of(model))
    shapes = lambda node: [leaf.shape for leaf in jax.tree.leaves(node)]
    weight, is_mlp = own(model), hasattr(block_of(model), "field")
    if edit == "transplant" and shapes(weight_of(donor)) == shapes(weight):
        return eqx.tree_at(own, model, weight_of(donor))
    if edit == "unwrap":
        return eqx.tree_at(own, model, weight.weights if is_mlp else weight.matrix)
    if edit == "broadcast":
        bias = lambda m: block_of(m).field.offset if is_mlp else block_of(m).bias
        return eqx.tree_at(bias, model, jnp.zeros((2, 1)))
    return model


def with_other_numbers(model, block_of, rng):
    """The model as it is, and then edits that keep its structure, and so its compiled programs."""
    yield model
    for _ in range(6):
        factor, noise = 10 ** rng.uniform(-0.5, 1.5), 10 ** rng.uniform(-3, 0)
        weight = jax.tree.map(lambda w, f=factor: w * w.dtype.type(f), weight_of(block_of(model)))
        yield eqx.tree_at(lambda m: weight_of(block_of(m)), model, weight)
        shake = lambda w, s=noise: w + (s * rng.normal(size=w.shape)).astype(w.dtype)
        yield jax.tree.map(shake, model)


@jax.jit
def outputs_and_jacobians(model, inputs):
    return jax.vmap(lambda x: (model(x), jax.jacobian(model)(x)))(inputs)


@jax.jit
def radii_of(model, inputs):
    return jax.vmap(lambda x: jc.certified_radius(model, x, norm=2))(inputs)


def steepest(model, inputs):
    jacobians = np.asarray(outputs_and_jacobians(model, inputs)[1], float)
    jacobians = jacobians.reshape(len(inputs), -1, inputs[0].size)
    return np.linalg.norm(jacobians[np.isfinite(jacobians).all((1, 2))], 2, (1, 2)).max(initial=0)


@np.errstate(all="ignore")  # an edited model may overflow
def assert_no_flip(model, inputs):
    """Walk down the winner's lead. Each round starts from the last, so it closes on a boundary."""
    rows = np.arange(len(inputs))
    for _ in range(4):
        radii = np.asarray(radii_of(model, inputs), float)
        logits, jacobians = map(np.asarray, outputs_and_jacobians(model, inputs))
        rival, winner = np.argsort(logits)[:, -2:].T
        way = np.nan_to_num(jacobians[rows, rival] - jacobians[rows, winner].astype(float)) + 1e-30
        inputs = inputs + 0.999 * radii[:, None] * way / np.linalg.norm(way, axis=1)[:, None]
        moved = np.asarray(outputs_and_jacobians(model, inputs)[0])
        assert np.all((moved.argmax(1) == winner) | (radii == 0))


@pytest.mark.parametrize("kind", ["block", "classifier", "sequential", "driven"])
@hypothesis.given(
    make_block=st.sampled_from([neural, mlp, potential]),
    settings=st.tuples(
        st.sampled_from(SOLVERS), st.sampled_from([1, 2, 5]), st.sampled_from(ACTIVATIONS)
    ),
    is_float64=st.booleans(),
    offset=st.sampled_from([0.0, 1e3, 1e7]),
    edit=st.sampled_from([None, None, "transplant", "transplant", "unwrap", "broadcast"]),
    seed=st.integers(0, 2**31),
)
@hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])
def test_a_bound_is_refused_or_true(kind, make_block, settings, is_float64, offset, edit, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(100, 8, 1) if kind == "driven" else (100, WIDTH))
    inputs = inputs + offset * (kind == "classifier")
    with jax.enable_x64(is_float64):
        model, block_of = build(kind, make_block, settings, offset)
        donor = make_block(diffrax.Euler(), 100, settings[2])
        model = with_another_node(model, block_of, edit, donor)
        try:
            jc.lipschitz_bound(model)
        except ValueError as error:
            assert "exact flow" in str(error) or edit == "broadcast"
            with contextlib.suppress(ValueError):
                assert jc.verify_params(model).status != "proved"
            return
        for edited in with_other_numbers(model, block_of, rng):
            gain = steepest(edited, inputs) * (1 - 1e-5)  # for the Jacobian's own rounding
            assert gain <= jc.lipschitz_bound(edited)
            if kind == "block" and jc.verify_params(edited).status == "proved":
                assert (
                    gain
                    <= {neural: np.exp(-0.2), mlp: 1.5 * np.exp(-0.2), potential: 1}[make_block]
                )
            if kind in ("classifier", "sequential"):
                assert_no_flip(edited, inputs)
