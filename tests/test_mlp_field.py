"""`MLPField` and `MLPBlock`."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import approx, gaussian, run
from oracles import network_gain, network_matrix, network_room

import jaxcontract as jc
from jaxcontract._nodes.abstract import Options
from jaxcontract.experiments import load, save

KEY, TIMES = jax.random.key(0), np.array([1.0, 1.3, 2.05, 4.0, 9.0])


def make(**options):
    return jc.MLPField(2, **{"width": 6, "euler_step": None, "key": KEY} | options)


def shaken(field, size=0.3, seed=0):
    """Far from the start, and not proved."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda w: w + (size * rng.normal(size=w.shape)).astype(w.dtype), field)


def pushed(model):
    history, _ = run(optax.chain(optax.adam(0.05), jc.keep_contractive()), model)
    return jax.tree.map(lambda h: h[-1], history)


def described(field):
    weights, slope = field.weights, field.activation.min_slope
    output = np.eye(2, 2 + field.in_size + len(weights.layers[-2]))
    settings = {"leak": 0, "step": field.euler_step or 0, "slope": slope, "output": output}
    return {"layers": weights.layers, "linear": np.asarray(weights.linear, float), **settings}


@pytest.mark.parametrize("step", [None, 0.1, 5.0])
@pytest.mark.parametrize("delta", [-3.0, 0.0, 2.0])
def test_it_starts_proved(step, delta):
    for depth, activation in [(1, jc.Softplus()), (4, jc.LeakyReLU(0.9))]:
        delta_here = max(delta, -0.5) if step == 5 else delta
        field = make(euler_step=step, delta=delta_here, depth=depth, activation=activation)
        assert jc.verify_params(field) and network_room(described(field), min(delta_here, 0), 1) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"activation": jc.ELU(), "couplings": 3},
        {"euler_step": 0.25, "activation": jc.LeakyReLU(0.2)},
        {"euler_step": 0.25, "method": "rk4", "activation": jc.Sigmoid(), "max_overshoot": 1},
    ],
)
def test_trained_trajectories_obey_the_report(options, tmp_path):
    field = pushed(make(delta=-0.2, in_size=1, **options))
    rate, overshoot, gain = field.report()
    assert jc.verify_params(field) and rate <= -0.2
    assert eqx.tree_equal(load(save(tmp_path, field)), field)
    path = diffrax.LinearInterpolation(jnp.asarray(TIMES), gaussian(5, 1))
    runs = jax.vmap(lambda x: field.trajectory(x, TIMES, path))(2 * gaussian(60, 2))
    gaps = np.linalg.norm(runs[::2] - runs[1::2], axis=-1)
    assert np.all(gaps <= overshoot * np.exp(-0.2 * (TIMES - 1))[None] * gaps[:, :1] + 1e-3)
    if options.get("method") == "rk4":
        assert overshoot == 1 and gain == np.inf
    elif "couplings" not in options:
        assert gain == approx(network_gain(described(field)), rel=0.01)


@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        (diffrax.Tsit5(), diffrax.BacksolveAdjoint()),
        (diffrax.Heun(), diffrax.RecursiveCheckpointAdjoint()),
    ],
)
def test_diffeqsolve_agrees_with_trajectory(solver, adjoint):
    field = shaken(make(in_size=1, couplings=2, delta=None), 0.1)
    path = diffrax.LinearInterpolation(jnp.asarray(TIMES), gaussian(5, 1))

    def solved(field):
        term, saveat = diffrax.ODETerm(field), diffrax.SaveAt(ts=TIMES)
        options = {"saveat": saveat, "adjoint": adjoint}
        return diffrax.diffeqsolve(term, solver, 1, 9, 0.01, jnp.ones(2), path, **options).ys.sum()

    own = jax.value_and_grad(lambda field: field.trajectory(jnp.ones(2), TIMES, path).sum())(field)
    error = optax.tree.sub(jax.value_and_grad(solved)(field), own)
    assert optax.tree.norm(error) < 0.01 * optax.tree.norm(own)


def test_fixed_steps_read_the_input_at_each_stage():
    path = diffrax.LinearInterpolation(jnp.asarray(TIMES), gaussian(5, 1))
    exact, stepped = make(in_size=1), make(in_size=1, euler_step=0.05, method="rk4")
    ends = [shaken(f).trajectory(jnp.ones(2), TIMES[:4], path) for f in (exact, stepped)]
    np.testing.assert_allclose(*ends, atol=1e-3)


@pytest.mark.parametrize("couplings", [0, 3])
def test_the_goal_is_exact(couplings):
    goal = jnp.array([0.3, -1.7])
    field = shaken(make(goal=goal, couplings=couplings, activation=jc.LeakyReLU(0.3)))
    assert not jax.jit(jax.vmap(lambda x: field(0, x)))(jnp.stack([goal] * 9)).any()
    near = jax.jacobian(field, 1)(0, goal + 1e-4)
    np.testing.assert_allclose(jax.jacobian(field, 1)(0, goal), near, rtol=0.02, atol=0.01)
    np.testing.assert_allclose(field(0, goal + 1e-4), near.sum(1) * 1e-4, rtol=0.05, atol=1e-5)


@pytest.mark.parametrize("slope", [0.0, 0.9])
def test_the_distance_covers_the_rise_of_the_inequality(slope):
    """Slack rests on this. A wide first layer makes the slopes' quadratic term the largest."""
    field = make(euler_step=0.1, depth=1, activation=jc.LeakyReLU(slope))
    first = lambda node: node.weights.layers[0]
    old = eqx.tree_at(first, field.network, 300 * jnp.ones((6, 2)))
    new, options = eqx.tree_at(first, old, 299 * jnp.ones((6, 2))), Options("full", None)
    t, pace = np.float64(old.certificate.scales), float(old.certificate.pace)
    units = np.concatenate([np.full(2, pace**-0.5), 1 / t])

    def matrix(node):
        plain = described(field) | {"layers": node.weights.layers}
        return units * network_matrix(plain, np.eye(2), np.diag(t**2), 0) * units[:, None]

    rise = np.linalg.eigvalsh(matrix(new) - matrix(old))[-1]
    assert rise <= new.distance(old, old.init_memory(options), options) < 3 * rise


def test_the_couplings_bound_covers_their_jacobians():
    couplings = shaken(jc.MLPField(5, euler_step=None, couplings=1, key=KEY), 0.5).couplings
    for function in (couplings.forward, couplings.inverse):
        steepest = np.linalg.norm(
            jax.vmap(jax.jacobian(function))(gaussian(500, 5)), 2, (1, 2)
        ).max()
        assert couplings.lipschitz() / 4 < steepest <= couplings.lipschitz()


def test_the_report_has_first_derivatives(x64):
    field = shaken(make(in_size=1, euler_step=0.2, activation=jc.LeakyReLU(0.1)), 0.05)
    way = optax.tree.sub(shaken(field, 1.0, seed=1), field)
    report = lambda size: jnp.array(optax.tree.add_scale(field, size, way).report())[::2]
    np.testing.assert_allclose(
        jax.jacobian(report)(0.0), (report(1e-3) - report(-1e-3)) / 2e-3, 0.05
    )
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.hessian(report)(0.0)


def test_a_block_has_its_overshoot_in_the_bound(tmp_path):
    field = make(euler_step=0.01, activation=jc.ReLU())
    linear = jnp.array([[0.0, 1.0], [-25.0, -2.0]])
    block = jc.project_params(
        jc.MLPBlock(eqx.tree_at(lambda f: f.weights.linear, field, linear), 0.3)
    )
    steepest = np.linalg.norm(jax.vmap(jax.jacobian(block))(gaussian(50, 2)), 2, (1, 2)).max()
    assert 3 < steepest <= jc.lipschitz_bound(block) < 3 * steepest
    model = jc.Classifier(4, 2, width=2, blocks=[block], key=KEY)
    assert jc.verify_params(model).status == "proved"
    assert jc.certified_radius(model, jnp.ones(4), norm=2) > 0
    assert eqx.tree_equal(load(save(tmp_path, model)), model)


def test_a_network_from_another_field_is_held_to_this_one():
    stiff = make(delta=-20.0)
    field = eqx.tree_at(lambda f: f.network, make(euler_step=0.1), stiff.network)
    assert jc.verify_params(field).status == "refuted" and field.report().rate > 0
    with pytest.raises(ValueError, match="project_params"):
        jc.keep_contractive().init(field)
    assert jc.verify_params(jc.project_params(field))
    assert jc.verify_params(make(delta=None)).status == "unconstrained"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(euler_step=0.1, couplings=2), "couplings need euler_step=None"),
        (lambda: make(activation=jax.nn.silu), "bare function"),
        (lambda: make(activation=jc.Activation(jax.nn.silu, 0)), "slopes from"),
        (lambda: make(max_overshoot=0.5), "max_overshoot"),
        (lambda: make(goal=[1, 2, 3]), "goal"),
        (lambda: make(width=10**6), "limit"),
        (lambda: make(in_size=1)(0, jnp.ones(2)), "in_size=1"),
        (lambda: make()(0, jnp.ones((5, 2))), "jax.vmap"),
        (lambda: make().trajectory(jnp.ones(2), TIMES[::-1]), "must increase"),
        (lambda: jax.jit(lambda ts: make(euler_step=1).trajectory(ts[:2], ts))(TIMES), "traced"),
        (lambda: jc.MLPBlock(make(euler_step=0.3)), "whole number"),
        (lambda: jc.lipschitz_bound(jc.MLPBlock(make())), "exact flow"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
