import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.io
import scipy.signal
from cases import approx, gaussian, run
from oracles import growth_of, network_gain, network_matrix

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


def fitted(model, u, y, steps):
    schedule = optax.cosine_decay_schedule(2e-2, steps)
    optimizer = optax.chain(optax.adam(schedule), jc.keep_contractive())
    loss = lambda model: jnp.mean((model.simulate(u) - y) ** 2) / y.var()

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (model, _), losses = jax.lax.scan(step, (model, optimizer.init(model)), length=steps)
    return model, losses[-1]


@functools.cache
def identified(metric):
    y = plant(INPUTS)
    model = jc.DrivenODE(
        2, 1, width=4, hidden=5, sample_time=SAMPLE_TIME, substeps=2, metric=metric,
        input_mean=INPUTS.mean(0), input_scale=INPUTS.std(0),
        output_mean=y.mean(), output_scale=y.std(), key=jax.random.key(0),
    )  # fmt: skip
    model, loss = fitted(model, INPUTS, y, 400)
    assert loss < 0.01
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
    times = SAMPLE_TIME * np.arange(201)
    decay, declared = np.exp(float(rate) * times), np.exp(-0.02 * model.leak * times)
    for weights, factor in [(np.eye(4), float(overshoot) * decay), (model.metric, declared)]:
        gaps = np.linalg.norm(apart @ np.asarray(weights).T, axis=-1)
        assert np.all(gaps <= factor * gaps[:, :1] + 1e-4)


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
    hidden = lambda x, u: np.tanh(f["H"] @ x + f["U"] @ u + f["b"])
    for u in INPUTS:
        record.append(f["C"] @ x + f["E"] @ hidden(x, u) + f["D"] @ u + f["d"])
        for _ in range(int(f["substeps"])):
            x = x + h * (f["F"] @ x + f["G"] @ hidden(x, u) + f["B"] @ u + f["c"])
    np.testing.assert_allclose(np.ravel(record), model.simulate(INPUTS)[:, 0], rtol=1e-4)
    field = {"layers": [f["H"], f["G"]], "linear": f["F"], "leak": 0, "step": h, "slope": 0}
    metric, growth = f["metric"].T @ f["metric"], growth_of(field, 0.999 * f["delta"])
    assert (
        np.linalg.eigvalsh(network_matrix(field, metric, np.diag(f["scales"] ** 2), growth))[-1] < 0
    )
    assert f["activation"] == "Tanh" and f["delta"] <= -0.02 * model.leak and not f["J"].any()


@pytest.mark.parametrize("substeps", [1, 2])
def test_training_keeps_a_prescribed_gain(substeps, tmp_path):
    model = jc.DrivenODE(
        2, 1, width=3, hidden=4, depth=2, substeps=substeps, metric=substeps == 1, gain=3.0,
        input_scale=[1.0, 5.0], output_scale=10.0, key=jax.random.key(0),
    )  # fmt: skip
    history, _ = run(optax.chain(optax.adam(0.05), jc.keep_contractive()), model)
    assert jc.verify_params(history)
    model = jax.tree.map(lambda h: h[-1], history)
    assert worst_gain(model, gaussian(200, 2)) <= model.report().gain <= 3.01
    assert eqx.tree_equal(load(save(tmp_path, model)), model)
    if substeps == 1:
        m = jax.tree.map(np.float64, model.matrices())
        layers = [np.hstack([m.H, m.U])[:4], m.J[4:, :4], m.G[:, 4:]]
        field = {
            "layers": layers,
            "linear": np.hstack([m.F, m.B]),
            "leak": 0,
            "step": 1,
            "slope": 0,
        }
        best = network_gain(field | {"output": np.hstack([m.C, m.D, m.E[:, 4:]])})
        assert 2 < best <= 3 and model.report().gain == approx(best, rel=0.01)
    louder = eqx.tree_at(lambda m: m.field.weights.output, model, 10 * model.field.weights.output)
    assert not jc.verify_params(louder)


def test_the_default_model_holds_a_light_resonance():
    u = gaussian(600, 1)
    y = scipy.signal.lfilter([0, 0.2], [1, -2 * 0.98 * np.cos(0.6), 0.98**2], u, axis=0)
    model = jc.DrivenODE(1, 1, output_scale=y.std(), key=jax.random.key(0))
    assert fitted(model, u, y, 1500)[1] < 1e-3


def test_samples_with_their_own_times():
    model, kept = identified(True), np.array([0, 3, 10, 20, 21, 30, 40, 47])
    u, regular = INPUTS[kept], model.simulate(INPUTS[:50])
    np.testing.assert_allclose(model.simulate(u, ts=7 + SAMPLE_TIME * kept), regular[kept], 1e-5)
    between = model.simulate(INPUTS[:2], ts=[0, 2.5 * SAMPLE_TIME])[1]
    np.testing.assert_allclose(between, regular[2:4].mean(0), 1e-5)


def test_saves_loads_and_continues_a_long_record(tmp_path):
    model = identified(True)
    assert eqx.tree_equal(load(save(tmp_path, model)), model)
    inputs = np.tile(INPUTS, (500, 1))
    whole = model.simulate(inputs)
    rest = model.simulate(inputs[:200], model.states(inputs[:200])[-1])
    assert whole.shape == (100_000, 1) and np.isfinite(whole).all()
    np.testing.assert_allclose(rest, whole[200:400], rtol=1e-4)


def test_the_export_claims_no_rate_that_its_certificate_does_not_prove(tmp_path):
    model = jc.DrivenODE(1, 1, width=2, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.field.network.certificate.scales, model, jnp.full(16, 1e-9))
    export_matrices(tmp_path / "plant.npz", model)
    with np.load(tmp_path / "plant.npz") as exported:
        assert exported["delta"] == np.inf and exported["rate"] < 0


def test_an_expanding_model_has_no_gain():
    model = jc.DrivenODE(1, 1, width=2, delta=None, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.field.weights.linear, model, jnp.eye(2, 3))
    assert model.report().rate > 0 and model.report().gain == np.inf


def test_errors():
    for options in ({"gain": 0.0}, {"gain": 1e-9}, {"gain": 1.0, "delta": None}):
        with pytest.raises(ValueError, match="reachable"):
            jc.DrivenODE(1, 1, key=jax.random.key(0), **options)
    with pytest.raises(ValueError, match=r"u\[:, None\]"):
        identified(False).simulate(np.ones(10))
    with pytest.raises(ValueError, match="initial_state must have shape"):
        identified(False).simulate(INPUTS, np.ones(3))
    with pytest.raises(ValueError, match="input_scale must be finite and positive"):
        jc.DrivenODE(1, 1, input_scale=0.0, key=jax.random.key(0))
