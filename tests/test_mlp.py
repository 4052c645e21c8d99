"""A user's own MLP, against CVXPY and against its real trajectories."""

import itertools

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import RUNTIME_ERRORS, approx, gaussian, pushes, run, scan
from oracles import network_room

import jaxcontract as jc

KEY, SIZE = jax.random.key(0), 3
FLOW = jc.MLPContraction(euler_step=None, delta=-0.1, max_overshoot=10)
EULER = jc.MLPContraction(euler_step=0.2, delta=-0.1, max_overshoot=10)
SELECT = {"where": lambda p: jc.Layers(p["weights"], linear=p["F"]), "layout": "A@x"}


def network(depth=1, dtype="float32", layout="A@x", seed=0, size=1.0):
    sizes = [SIZE, *[5, 4, 6][:depth], SIZE]
    shapes = [(rows, cols) for cols, rows in itertools.pairwise(sizes)]
    weights = [size * gaussian(*shape, seed=seed + i) for i, shape in enumerate(shapes)]
    params = {"weights": weights, "F": gaussian(SIZE, SIZE, seed=seed + 9)}
    return jax.tree.map(lambda w: jnp.asarray(w.T if layout == "x@A" else w, dtype), params)


def described(params, c, layout="A@x"):
    """For the oracles."""
    params = jax.tree.map(lambda w: np.asarray(w.T if layout == "x@A" else w, float), params)
    linear = params.get("F", np.zeros((SIZE, SIZE)))
    settings = {"leak": c.leak, "step": c.euler_step or 0, "slope": c.min_slope}
    return {"layers": params["weights"], "linear": linear, **settings}


def room(params, c, layout="A@x"):
    return network_room(described(params, c, layout), c.delta, c.max_overshoot)


def assert_pairs_close(field, c):
    """With ReLU and random biases. Small Euler steps err by less than the 1 % that is allowed."""
    rng, step = np.random.default_rng(0), c.euler_step or 2e-3
    biases = [rng.normal(size=(1, len(w))) for w in field["layers"]]
    x = rng.normal(size=(40, SIZE))
    first = np.linalg.norm(x[::2] - x[1::2], axis=1)
    for count in range(1, 300):
        z = x
        for w, b in zip(field["layers"][:-1], biases, strict=False):
            z = np.maximum(z @ w.T + b, 0)
        x = x + step * (x @ field["linear"].T - c.leak * x + z @ field["layers"][-1].T)
        bound = 1.01 * c.max_overshoot * np.exp(c.delta * count * step) * first
        assert np.all(np.linalg.norm(x[::2] - x[1::2], axis=1) <= bound)


@pytest.mark.parametrize(
    ("depth", "layout", "c", "precision"),
    [
        (1, "A@x", FLOW, "float32"),
        (1, "x@A", EULER, "float64"),
        (2, "x@A", FLOW, "float64"),
        (2, "A@x", EULER, "float32"),
        (3, "x@A", EULER, "float32"),
        (3, "A@x", FLOW, "float64"),
    ],
)
def test_stored_weights_are_proved_at_any_learning_rate(depth, layout, c, precision):
    select = SELECT | {"layout": layout}
    with jax.enable_x64(precision == "float64"):
        params = jc.project_params(network(depth, precision, layout), c, **select)
        transform = jc.keep_contractive(c, **select)

        @jax.jit
        def train(rate, state):
            optimizer = optax.chain(optax.adam(rate), transform)
            state = optax.adam(rate).init(params), state
            return scan(optimizer, params, state, pushes(params, 8))[1]

        state = transform.init(params)
        for rate in (1e-4, 1e-2, 1.0):
            history = train(rate, state)
            for index in range(8):
                stored = jax.tree.map(lambda h, i=index: np.asarray(h)[i], history)
                assert room(stored, c, layout) > -1e-7
            assert_pairs_close(described(stored, c, layout), c)
            assert jc.verify_params(stored, c, **select)
            assert not np.array_equal(stored["F"], params["F"])


@hypothesis.given(
    depth=st.integers(1, 3),
    step=st.sampled_from([None, 0.1]),
    slope=st.sampled_from([0.0, 0.3]),
    overshoot=st.sampled_from([1, 2, 100]),
    size=st.sampled_from([0.05, 0.3, 1.0]),
    seed=st.integers(0, 10**6),
)
@hypothesis.settings(max_examples=25)
def test_the_verdict_has_the_best_rate_of_cvxpy(depth, step, slope, overshoot, size, seed):
    c = jc.MLPContraction(euler_step=step, leak=2.0, min_slope=slope, max_overshoot=overshoot)
    params = network(depth, seed=seed, size=size)
    (verdict,) = jc.verify_params(params, c, **SELECT).verdicts.values()
    field, width = described(params, c), 0.01 * abs(verdict.upper)
    assert network_room(field, verdict.upper + 1e-6, overshoot) > -1e-7
    assert network_room(field, verdict.upper - width, overshoot) < 1e-7
    assert verdict.lower <= verdict.upper and verdict.overshoot <= overshoot
    assert bool(verdict) == (verdict.upper <= 0)


def test_a_refutation_comes_with_slopes_that_grow():
    params = network(2)
    (verdict,) = jc.verify_params(params, FLOW, **SELECT).verdicts.values()
    (first, second, last), slopes = map(np.float64, params["weights"]), verdict.slopes[:, None]
    jacobian = params["F"] + last @ (slopes[5:] * second) @ (slopes[:5] * first)
    assert verdict.status == "refuted"
    assert np.linalg.eigvals(jacobian).real.max() == approx(verdict.lower, rel=1e-4)


def oscillator(frequency, scale=1.0):
    linear = scale * jnp.array([[0, 1, 0], [-(frequency**2), -0.5, 0], [0, 0, -1]])
    first, last = network(size=0.01)["weights"]
    return {"weights": [first, scale * last], "F": linear}


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_certificate_moves_before_any_weight(scale):
    c = jc.MLPContraction(euler_step=None, delta=-0.1 * scale, max_overshoot=10)
    params = oscillator(5, scale)
    assert eqx.tree_equal(jc.project_params(params, c, **SELECT), params)
    (verdict,) = jc.verify_params(params, c, **SELECT).verdicts.values()
    assert 4 < verdict.overshoot < 10 and "overshoot" in str(verdict)


def test_the_overshoot_is_capped():
    params = oscillator(20)
    assert jc.verify_params(params, FLOW, **SELECT).status == "unknown"
    assert room(jc.project_params(params, FLOW, **SELECT), FLOW) > -1e-7


def test_a_field_just_outside_moves_little():
    params = oscillator(1) | {"weights": network(size=0.22)["weights"]}
    (verdict,) = jc.verify_params(params, FLOW, **SELECT).verdicts.values()
    c = jc.MLPContraction(euler_step=None, delta=verdict.upper - 0.02, max_overshoot=10)
    moved = optax.tree.norm(optax.tree.sub(jc.project_params(params, c, **SELECT), params))
    assert 0 < moved < 0.02 * SIZE**0.5 * 1.5  # what a shift of F by 0.02 would move, and a half


def test_a_leak_in_place_of_a_linear_term_and_a_schedule():
    c = jc.MLPContraction(euler_step=0.2, leak=1.0, min_slope=0.2, max_overshoot=1)
    select = SELECT | {"where": lambda p: jc.Layers(p["weights"])}
    params = jc.project_params({"weights": network(2)["weights"]}, c, **select)
    transform = jc.keep_contractive(c, **select, delta=optax.linear_schedule(0, -0.8, 20))
    last = jax.tree.map(lambda h: h[-1], run(optax.chain(optax.adam(0.1), transform), params)[0])
    assert (
        network_room(described(last, c), -0.8, 1)
        > -1e-7
        > network_room(described(params, c), -0.8, 1)
    )


def test_an_old_state_serves_other_proved_weights_and_no_unproved_ones():
    optimizer = optax.chain(optax.sgd(1e-3), jc.keep_contractive(FLOW, **SELECT))
    state, update = optimizer.init(oscillator(5)), jax.jit(optimizer.update)
    other = oscillator(0.5)
    assert room(optax.apply_updates(other, update(other, state, other)[0]), FLOW) > -1e-7
    with pytest.raises(RUNTIME_ERRORS, match="project_params"):
        jax.block_until_ready(update(other, state, network()))


def test_an_equinox_mlp_with_inputs():
    make = lambda **options: eqx.nn.MLP(SIZE + 1, SIZE, 6, 2, key=KEY, **options)
    c = jc.MLPContraction(euler_step=None, delta=-0.1, leak=0.12)
    select = {"where": lambda mlp: jc.Layers(mlp, in_size=1), "layout": "A@x"}
    mlp = jc.project_params(make(activation=jnp.tanh), c, **select)
    params, static = eqx.partition(mlp, eqx.is_array)
    history, _ = run(optax.chain(optax.adam(0.05), jc.keep_contractive(c, **select)), params)
    mlp = eqx.combine(jax.tree.map(lambda h: h[-1], history), static)
    assert jc.verify_params(mlp, c, **select)
    assert room({"weights": [layer.weight for layer in mlp.layers]}, c) > -1e-7
    with pytest.raises(ValueError, match=r"slopes from -0\.1"):
        jc.verify_params(make(activation=jax.nn.gelu), c, **select)
    with pytest.raises(ValueError, match="final_activation"):
        jc.verify_params(make(final_activation=jnp.tanh), c, **select)
    with pytest.raises(ValueError, match="in_size=0"):
        jc.verify_params(mlp, c, where=jc.Layers, layout="A@x")


def test_a_stack_of_fields():
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), oscillator(1), network())
    with pytest.raises(ValueError, match="stacked=True"):
        jc.verify_params(stack, FLOW, **SELECT)
    assert jc.verify_params(stack, FLOW, **SELECT, stacked=True).status == "refuted"
    stack = jc.project_params(stack, FLOW, **SELECT, stacked=True)
    assert jc.verify_params(stack, FLOW, **SELECT, stacked=True)


@pytest.mark.parametrize(
    ("where", "layout", "message"),
    [
        (lambda p: jc.Layers(p["weights"]), "A@x", "linear=F.*leak="),
        (SELECT["where"], "x@A", "do not chain.*They do with layout='A@x'"),
        (lambda p: jc.Layers(p["weights"][::2], p["F"]), "A@x", "gives 5 values .* takes 4"),
        (lambda p: jc.Layers(p["weights"][:1], p["F"]), "A@x", "at least two"),
        (lambda p: jc.Layers(p["weights"], p["weights"][0]), "A@x", "twice"),
        (lambda p: jc.Layers([*p["weights"], p["b"]]), "A@x", "biases"),
        (lambda p: jc.Layers(p["weights"], p["b"]), "A@x", "linear has shape"),
        (lambda p: p["F"], "A@x", "must return jaxcontract.Layers"),
    ],
)
def test_bad_selections(where, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.verify_params(network(2) | {"b": jnp.ones(3)}, FLOW, where=where, layout=layout)


def test_a_frozen_linear_term_is_not_taken_for_an_absent_one():
    c = jc.MLPContraction(euler_step=None, leak=1.0)
    with pytest.raises(ValueError, match="frozen"):
        jc.keep_contractive(c, **SELECT).init(network() | {"F": None})


def test_weights_that_are_not_finite():
    params = network() | {"F": jnp.full((SIZE, SIZE), jnp.nan)}
    for call in (jc.verify_params, jc.project_params):
        with pytest.raises(RUNTIME_ERRORS, match="NaN or Inf"):
            call(params, FLOW, **SELECT)
