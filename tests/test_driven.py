import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.io
from cases import constraint, gaussian
from oracles import assert_admissible

import jaxcontract as jc
from jaxcontract.experiments import export_matrices, load, save

SAMPLE_TIME = 0.5
INPUTS = np.repeat(100 + 20 * gaussian(20, 2), 10, axis=0)


def plant(u):
    """Two tanks in a row, fed by two pumps."""
    levels, record = np.ones(2), []
    for pumps in u / 100:
        record.append(levels[1:] * 1000)
        flows = np.sqrt(levels)
        levels = levels + 0.2 * np.array([pumps.mean() - flows[0], flows[0] - flows[1]])
    return np.array(record, np.float32)


@functools.cache
def identified(metric):
    y = plant(INPUTS)
    model = jc.DrivenODE(
        2, 1, width=4, sample_time=SAMPLE_TIME, substeps=2, metric=metric, key=jax.random.key(0),
        input_mean=INPUTS.mean(0), input_scale=INPUTS.std(0),
        output_mean=y.mean(), output_scale=y.std(),
    )  # fmt: skip
    optimizer = optax.chain(optax.adam(2e-2), jc.keep_contractive())
    loss = lambda model: jnp.mean((model.simulate(INPUTS) - y) ** 2) / y.var()

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (model, _), losses = jax.lax.scan(step, (model, optimizer.init(model)), length=300)
    assert losses[-1] < 0.01
    return model


both_metrics = pytest.mark.parametrize("metric", [False, True])


@both_metrics
def test_two_runs_close_at_the_proved_rate(metric):
    model = identified(metric)
    rate, overshoot, _ = model.report()
    assert jc.verify_params(model) and rate < -0.019 * model.leak and (overshoot > 1) == metric
    starts = 5 * gaussian(2, 50, 4)
    first, second = (model.states(np.broadcast_to(INPUTS, (50, 200, 2)), x0) for x0 in starts)
    apart = np.asarray(first - second)
    decay = np.exp(float(rate) * SAMPLE_TIME * np.arange(201))
    for weights, factor in [(1, float(overshoot)), (np.asarray(model.metric), 1)]:
        gaps = np.linalg.norm(apart * weights, axis=-1)
        assert np.all(gaps <= factor * decay * gaps[:, :1] + 1e-4)


def worst_gain(model, inputs):
    def ratio(change):
        change = 0.1 * inputs.std() * change / jnp.linalg.norm(change)
        return jnp.linalg.norm(
            model.simulate(inputs + change) - model.simulate(inputs)
        ) / jnp.linalg.norm(change)

    def climb(change, _):
        value, slope = jax.value_and_grad(ratio)(change)
        return change + 0.3 * slope / jnp.linalg.norm(slope) * jnp.linalg.norm(change), value

    return jax.lax.scan(climb, jnp.ones_like(inputs), length=40)[1].max()


@both_metrics
def test_gradient_ascent_never_exceeds_the_proved_gain(metric):
    model = identified(metric)
    assert 5 < worst_gain(model, INPUTS) <= model.report().gain == jc.lipschitz_bound(model)


def test_the_gain_is_attained_by_a_linear_lag():
    model = jc.DrivenODE(
        1,
        1,
        width=1,
        sample_time=3.0,
        substeps=3,
        activation=jc.LeakyReLU(1.0),
        input_scale=2.0,
        output_scale=5.0,
        key=jax.random.key(0),
    )
    assert 0.9 * model.report().gain < worst_gain(model, gaussian(3000, 1)) <= model.report().gain


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_exported_matrices_simulate_and_prove_alone(suffix, tmp_path):
    model, path = identified(True), tmp_path / f"plant{suffix}"
    export_matrices(path, model)
    f = dict(np.load(path)) if suffix == ".npz" else scipy.io.loadmat(path, squeeze_me=True)
    h, x, record = f["sample_time"] / f["substeps"], f["x0"], []
    for u in INPUTS:
        record.append(f["C"] @ x + f["D"] @ u + f["d"])
        for _ in range(int(f["substeps"])):
            x = x + h * (np.tanh(f["A"] @ x + f["U"] @ u + f["b"]) - f["leak"] * x)
    np.testing.assert_allclose(np.ravel(record), model.simulate(INPUTS)[:, 0], rtol=1e-4)
    b = f["metric"][:, None] * f["A"] / f["metric"]
    assert_admissible(
        b, constraint(float(f["min_slope"]), float(h), float(f["delta"]), float(f["leak"]))
    )
    assert f["activation"] == "Tanh" and f["certificate"].shape == (4,)


def test_saves_loads_and_continues_a_long_record(tmp_path):
    model = identified(True)
    assert eqx.tree_equal(load(save(tmp_path, model)), model)
    inputs = np.tile(INPUTS, (500, 1))
    whole = model.simulate(inputs)
    rest = model.simulate(inputs[:200], model.states(inputs[:200])[-1])
    assert whole.shape == (100_000, 1) and np.isfinite(whole).all()
    np.testing.assert_allclose(rest, whole[200:400], rtol=1e-4)


def test_an_expanding_model_has_no_gain():
    model = jc.DrivenODE(1, 1, width=2, delta=None, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.block.weight, model, 2 * jnp.eye(2))
    assert model.report().rate > 0 and model.report().gain == np.inf


def test_errors():
    with pytest.raises(ValueError, match=r"u\[:, None\]"):
        identified(False).simulate(np.ones(10))
    with pytest.raises(ValueError, match="initial_state must have shape"):
        identified(False).simulate(INPUTS, np.ones(3))
    with pytest.raises(ValueError, match="input_scale must be finite and positive"):
        jc.DrivenODE(1, 1, input_scale=0.0, key=jax.random.key(0))
