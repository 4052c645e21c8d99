import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    CONSTRAINTS,
    EULER,
    FLOW,
    SELECT,
    approx,
    constraint,
    gaussian,
    name,
    node,
    pushes,
    run,
    scan,
)
from oracles import (
    assert_admissible,
    hard_matrices,
    in_its_ball,
    least_off_diagonal_move,
    worst_rate,
)

import jaxcontract as jc
from jaxcontract._nodes.step import as_applied

RATES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def runner(transform, steps=60):
    """Adam and the transform, compiled once for every learning rate and start."""

    @jax.jit
    def train(params, state, rate):
        optimizer = optax.chain(optax.adam(rate), transform)
        state = (optax.adam(rate).init(params), state)
        (_, state), history = scan(optimizer, params, state, pushes(params, steps))
        return history, state[1]

    return lambda params, rate: train(params, transform.init(params), rate)


@pytest.mark.parametrize("c", CONSTRAINTS, ids=name)
def test_every_weight_of_a_run_is_admissible(c):
    train = runner(jc.keep_contractive())
    for rate in RATES:
        history, state = train(node(c), rate)
        assert_admissible(history.matrix, c)
        assert state.num_steps == 60
    for matrix in hard_matrices(6).values():
        for scale in (1e-6, 1.0, 1e6):
            start = jc.project((scale * matrix).astype(np.float32), c)
            history, _ = train(jc.Contractive(start.matrix, start.certificate, c), 1e-2)
            assert_admissible(history.matrix, c)


@pytest.mark.parametrize("layout", ["A@x", "x@A"])
def test_plain_arrays_in_both_layouts(layout, dtype):
    select = {"where": lambda p: p["A"], "layout": layout}
    start = {"A": jnp.asarray(3 * gaussian(6, 6), dtype), "other": jnp.ones((2, 2), dtype)}
    params = jc.project_params(start, FLOW, **select)
    train = runner(jc.keep_contractive(FLOW, **select))
    for rate in RATES:
        history, _ = train(params, rate)
        acting = history["A"] if layout == "A@x" else history["A"].mT
        assert_admissible(acting, FLOW)
        assert worst_rate(acting.mT, FLOW).max() > FLOW.delta  # the layout matters
        assert jc.verify_params(jax.tree.map(lambda h: h[-1], history), FLOW, **select)
    assert np.abs(history["other"][-1] - 1).max() > 10


def test_tracking_stays_on_the_fast_path_and_near_the_exact_projection():
    target = 2 * gaussian(6, 6, seed=5)

    def fit(transform):
        optimizer, weight = optax.chain(optax.sgd(0.02), transform), node(FLOW)

        def step(carry, _):
            grads = jax.grad(lambda w: jnp.sum((w.matrix - target) ** 2) / 2)(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (weight, optimizer.init(weight)), length=1000)[0]

    best = jc.project(target, FLOW).distance
    for transform in (jc.keep_contractive(), jc.keep_contractive(solver=jc.Splitting())):
        weight, (_, state) = fit(transform)
        assert_admissible(weight.matrix, FLOW)
        assert np.linalg.norm(weight.matrix - target) < 1.02 * best
        assert state.slow_steps < 10
        assert state.distance == approx(0.02 * best, rel=0.3)


@pytest.mark.parametrize("kind", ["contractive", "capped", "orthonormal"])
def test_most_steps_need_no_clip_and_a_settled_run_ends_on_the_boundary(kind):
    weight, target = node(), 20 * gaussian(6, 6, seed=5)
    if kind != "contractive":
        weight = jc.project_params(jc.NormCapped(target, 1.0, kind == "orthonormal"))
    schedule = optax.cosine_decay_schedule(1e-4 if kind == "orthonormal" else 1e-3, 3000)
    optimizer = optax.chain(jc.tangent_gradients(), optax.adam(schedule), jc.keep_contractive())

    def step(carry, key):
        noisy = target + 20 * jax.random.normal(key, target.shape)
        grads = jax.grad(lambda w: jnp.sum((w.matrix - noisy) ** 2))(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        weight = optax.apply_updates(carry[0], updates)
        return (weight, state), (weight, state[-1].distance)

    keys = jax.random.split(jax.random.key(0), 3000)
    _, (history, moves) = jax.lax.scan(step, (weight, optimizer.init(weight)), keys)
    assert 0 < np.mean(moves > 0) < 0.35
    matrices = np.asarray(history.matrix, float)
    if kind == "contractive":
        assert_admissible(matrices, EULER)
        matrices = in_its_ball(matrices, history.certificate)
    norms = np.linalg.norm(matrices, 2, axis=(1, 2))
    assert norms.max() <= 1 and norms[-1] > 0.998


def test_slack_does_not_outlive_its_constraint():
    params, longer = {"A": node().matrix}, constraint(0.1, 0.5, -0.2)
    transform = jc.keep_contractive(EULER, **SELECT)
    updates, state = transform.update({"A": jnp.eye(6)}, transform.init(params), params)
    params, still = optax.apply_updates(params, updates), {"A": jnp.zeros((6, 6))}
    assert worst_rate(params["A"], longer) > 0
    for c in (longer, constraint(0.05, 0.1, -0.2)):
        updates, _ = jc.keep_contractive(c, **SELECT).update(still, state, params)
        assert_admissible(optax.apply_updates(params, updates)["A"], c)


def test_an_exact_solver_takes_no_slack():
    optimizer = optax.chain(optax.sgd(1.0), jc.keep_contractive(solver=jc.Splitting()))
    history, _ = run(optimizer, jc.NormCapped(jnp.eye(3, 5) / 2, 1.0), steps=3)
    np.testing.assert_allclose(np.linalg.norm(history.matrix, 2, axis=(1, 2)), 1, atol=1e-4)


def test_a_large_step_takes_the_slow_path():
    history, state = run(optax.chain(optax.sgd(1e4), jc.keep_contractive()), node(), steps=5)
    assert_admissible(history.matrix, EULER)
    assert state[1].slow_steps == 5


@pytest.mark.parametrize("c", [FLOW, constraint(0.0, 0.01, -0.2, leak=30.0)], ids=name)
def test_diagonal_keeps_the_off_diagonal_bit_for_bit(c):
    transform, weight = jc.keep_contractive(perturbation="diagonal"), node(c)
    off = ~np.eye(6, dtype=bool)
    update, start = jax.jit(transform.update), weight
    for size in (1e-4, 1e-2, 0.1):
        weight, state = start, transform.init(start)
        steps = size * np.asarray(pushes(weight, 40).matrix)
        for step in steps:
            updates, state = update(jc.Contractive(step, weight.certificate, c), state, weight)
            assert np.array_equal(np.asarray(updates.matrix)[off], step[off])
            weight = optax.apply_updates(weight, updates)
            assert_admissible(weight.matrix, c)
        assert state.slow_steps <= 2


def test_a_step_out_of_the_diagonals_reach_moves_the_rest_as_little_as_it_can():
    transform, weight = jc.keep_contractive(perturbation="diagonal"), node()
    off = ~np.eye(6, dtype=bool)
    for seed, size in enumerate([2.0, 4.0, 100.0]):
        step = jc.Contractive(size * gaussian(6, 6, seed=seed), weight.certificate, EULER)
        updates, state = transform.update(step, transform.init(weight), weight)
        assert_admissible(optax.apply_updates(weight, updates).matrix, EULER)
        least = least_off_diagonal_move(weight.matrix + step.matrix, EULER)
        assert np.linalg.norm((updates.matrix - step.matrix)[off]) == approx(least, rel=0.01)
        assert state.off_diagonal_steps == 1


def test_diagonal_training_goes_on_past_the_diagonals_reach():
    optimizer = optax.chain(optax.adam(0.1), jc.keep_contractive(perturbation="diagonal"))
    history, state = run(optimizer, node(), steps=150)
    assert_admissible(history.matrix, EULER)
    assert 0 < state[1].off_diagonal_steps < 150


@pytest.mark.parametrize("shape", [(5, 40), (40, 5), (2, 7, 7)])
@pytest.mark.parametrize("orthonormal", [False, True])
def test_norm_caps(shape, orthonormal):
    weight = jc.project_params(
        jc.NormCapped(jnp.asarray(gaussian(*shape)), 1.5, orthonormal, stacked=True)
    )
    train = runner(jc.keep_contractive())
    for rate in RATES:
        history, _ = train(weight, rate)
        values = np.linalg.svd(np.asarray(history.matrix, float), compute_uv=False)
        assert (1.45 if rate <= 1e-3 else 1.42) <= values.max() <= 1.5
        assert not orthonormal or values.min() > (1.49 if rate <= 1e-2 else 1.2)
    assert jc.verify_params(weight)
    assert jc.verify_params(jax.tree.map(lambda w: 1.001 * w, weight)).status == "refuted"


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_tangent_gradients(shape):
    weights = [
        jc.project_params(jc.NormCapped(jnp.asarray(gaussian(*shape)), 2.0, o))
        for o in (True, False)
    ]
    grads = jax.tree.map(lambda g: g[0], pushes(weights, 1))
    (tangent, untouched), _ = jc.tangent_gradients().update(grads, (), weights)
    moved = np.linalg.svd(weights[0].matrix + 1e-3 * tangent.matrix, compute_uv=False)
    np.testing.assert_allclose(moved, 2.0, atol=5e-5)
    assert abs(np.vdot(tangent.matrix, grads[0].matrix - tangent.matrix)) < 1e-3
    assert np.linalg.norm(tangent.matrix) > 1 and np.array_equal(untouched.matrix, grads[1].matrix)


@functools.cache
def mixed():
    transform = jc.keep_contractive()
    params = {"A": node(), "W": jc.NormCapped(jnp.eye(3, 5) / 2, 1.0)}
    return params, transform.init(params), jax.jit(transform.update)


def test_a_step_that_stays_inside_is_untouched():
    params, state, update = mixed()
    centre = -0.55 * jnp.diag(params["A"].certificate)
    inward = jax.tree.map(lambda p: 1e-3 * p, params)
    inward["A"] = jc.Contractive(1e-3 * (centre - params["A"].matrix), jnp.ones(6), EULER)
    updates, state = update(inward, state, params)
    assert all(np.array_equal(updates[key].matrix, inward[key].matrix) for key in params)
    assert not updates["A"].certificate.any() and state.distance == 0


def test_the_sum_that_is_checked_is_the_sum_that_is_stored():
    # A compiler that fused the product into the sum would round once where storage rounds twice.
    weight, grad = gaussian(2, 64, 64)
    checked = jax.jit(lambda w, g: w + as_applied(w, -0.37 * g))(weight, grad)
    assert np.array_equal(checked, weight + np.float32(-0.37) * grad)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nonfinite_update_shows_and_does_not_poison_the_state(bad):
    params, state, update = mixed()
    updates, after = update(jax.tree.map(lambda p: p.at[0].set(bad), params), state, params)
    assert not any(np.isfinite(updates[key].matrix).any() for key in params)
    assert jax.tree.all(jax.tree.map(np.array_equal, after.memories, state.memories))
    assert after.distance == 0
    updates, _ = update(params, after, params)
    assert jc.verify_params(optax.apply_updates(params, updates))


def test_update_leaves_the_state_with_the_same_types():
    params, state, update = mixed()
    assert jax.tree.map(jax.typeof, update(params, state, params)[1]) == jax.tree.map(
        jax.typeof, state
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jc.keep_contractive().init({"A": jnp.eye(2)}), ValueError, "Found no Contractive"),
        (lambda: jc.keep_contractive().update(node(), None), ValueError, "needs params"),
        (lambda: jc.keep_contractive(FLOW), TypeError, "needs where"),
        (lambda: jc.keep_contractive(**SELECT), TypeError, "need a Contraction"),
        (lambda: jc.keep_contractive(FLOW, where=SELECT["where"]), ValueError, "layout must be"),
        (lambda: jc.project_params({"B": jnp.eye(2)}, FLOW, **SELECT), ValueError, "found nothing"),
        (lambda: jc.project_params({"A": None}, FLOW, **SELECT), ValueError, "found nothing"),
        (
            lambda: jc.project_params({"A": jnp.ones((2, 3))}, FLOW, **SELECT),
            ValueError,
            "'A'.*square",
        ),
        (lambda: jc.project_params({"A": node()}, FLOW, **SELECT), ValueError, "of its own"),
        (
            lambda: jc.project_params(jc.NormCapped(np.full((2, 2), np.nan, "f4"), 1.0)),
            ValueError,
            "NaN",
        ),
        (lambda: jc.NormCapped(jnp.eye(2), 0.0), ValueError, "max_norm must be positive"),
        (lambda: jc.keep_contractive(delta=-9.0).init(node()), ValueError, "empty"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_refused(half):
    with pytest.raises(TypeError, match="float32 or float64"):
        jc.keep_contractive().init(jax.tree.map(lambda p: p.astype(half), node()))
    with pytest.raises(TypeError, match="float32 or float64"):
        jc.keep_contractive(FLOW, **SELECT).init({"A": jnp.eye(2, dtype=half)})
