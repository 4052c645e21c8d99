"""The transform among optax's wrappers, used well and used wrongly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, FLOW, RUNTIME_ERRORS, SELECT, constraint, gaussian, node, pushes, run, scan
from oracles import assert_admissible, in_its_ball, worst_rate

import jaxcontract as jc

ADAM = optax.adam(0.1)


def chained(*before, **options):
    return optax.chain(ADAM, *before, jc.keep_contractive(**options))


WRAPPED = {
    "MultiSteps": lambda: optax.MultiSteps(chained(), 3),
    "apply_if_finite": lambda: optax.apply_if_finite(chained(), 3),
    "ema before": lambda: chained(optax.ema(0.9)),
    "weight decay before": lambda: chained(optax.add_decayed_weights(-0.1)),
    "masked": lambda: optax.chain(
        ADAM, optax.masked(jc.keep_contractive(), {"A": True, "b": False})
    ),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrappers(kind):
    history, _ = run(WRAPPED[kind](), {"A": node(), "b": jnp.zeros(6)})
    assert_admissible(history["A"].matrix, EULER)
    assert np.linalg.norm(history["A"].matrix[-1] - node().matrix) > 0.5
    assert jc.verify_params(jax.tree.map(lambda h: h[-1], history))


def test_nans_are_skipped_under_apply_if_finite():
    optimizer, weight = WRAPPED["apply_if_finite"](), node()
    grads = jax.tree.map(lambda g: g.at[5::7].set(jnp.nan), pushes(weight, 40))
    (_, state), history = scan(optimizer, weight, optimizer.init(weight), grads)
    assert_admissible(history.matrix, EULER)
    assert state.total_notfinite == 5


def test_inject_hyperparams_with_a_traced_delta():
    inject = optax.inject_hyperparams(jc.keep_contractive, static_args=("where",))
    optimizer = optax.chain(
        ADAM, inject(EULER, delta=optax.linear_schedule(-0.2, -1.0, 20), **SELECT)
    )
    history, _ = run(optimizer, {"A": node().matrix})
    assert_admissible(history["A"][20:], EULER, -1.0)
    assert worst_rate(history["A"][0], EULER) > -0.3


def test_a_schedule_for_delta():
    schedule = optax.linear_schedule(1.0, -1.5, 10, transition_begin=25)
    history, _ = run(chained(delta=schedule), node())
    rates = worst_rate(history.matrix, EULER)
    assert (
        np.all(rates <= np.asarray(jax.vmap(schedule)(jnp.arange(40))) + 1e-7) and rates.max() > 0
    )
    with pytest.raises(RUNTIME_ERRORS, match="empty"):
        jax.block_until_ready(run(chained(delta=lambda step: -1.5 * step.astype(float)), node()))


def test_a_sudden_fall_of_delta_leaves_a_matrix_that_is_not_flat():
    history, _ = run(chained(delta=-1.5), node(), steps=1)
    assert_admissible(history.matrix, EULER, -1.5)
    assert np.abs(np.triu(history.matrix[0], 1)).max() > 0.05


@pytest.mark.parametrize("plain", [False, True], ids=["node", "where"])
def test_lookahead_is_no_misuse(plain):
    inner = chained(constraint=EULER, **SELECT) if plain else chained()
    params = optax.LookaheadParams.init_synced({"A": node().matrix if plain else node()})
    optimizer = optax.lookahead(inner, sync_period=5, slow_step_size=0.5)
    _, history = scan(optimizer, params, optimizer.init(params), pushes(params.fast, 100))
    for weights in history:
        assert_admissible(weights["A"] if plain else weights["A"].matrix, EULER)


def test_averaged_and_restored_weights_keep_their_proof():
    optimizer = chained()
    history, state = run(optimizer, node(n=16))
    update = jax.jit(optimizer.update)
    for pick in (lambda h: h.mean(axis=0), lambda h: h[3]):
        weight = jax.tree.map(pick, history)
        assert np.linalg.norm(in_its_ball(weight.matrix, weight.certificate), 2) <= 1
        assert jc.verify_params(optax.apply_updates(weight, update(weight, state, weight)[0]))


MISUSED = {
    "before adam": lambda keep: optax.chain(keep, ADAM),
    "weight decay after": lambda keep: optax.chain(ADAM, keep, optax.add_decayed_weights(-0.05)),
    "ema after": lambda keep: optax.chain(optax.adam(1.0), keep, optax.ema(0.9)),
}


@pytest.mark.parametrize("kind", MISUSED)
def test_misuse_is_named(kind):
    with pytest.raises(RUNTIME_ERRORS, match="must be last"):
        jax.block_until_ready(run(MISUSED[kind](jc.keep_contractive()), node()))


def test_misuse_is_named_for_plain_and_capped_weights():
    plain = jc.keep_contractive(EULER, **SELECT), {"A": node().matrix}
    capped = jc.keep_contractive(), jc.NormCapped(jnp.eye(70, 200) / 2, 1.0)
    for transform, params in (plain, capped):
        with pytest.raises(RUNTIME_ERRORS, match="must be last"):
            jax.block_until_ready(run(optax.chain(transform, ADAM), params))


def test_without_throw_a_failure_is_nan():
    history, _ = run(optax.chain(ADAM, jc.keep_contractive(throw=False), optax.scale(30.0)), node())
    assert np.isnan(history.matrix[-1]).all()


def test_frozen_layers_stay_bit_for_bit():
    params = {"live": node(), "frozen": node(seed=1)}
    labels = {"live": "live", "frozen": "frozen"}
    frozen_outside = optax.partition({"live": chained(), "frozen": optax.set_to_zero()}, labels)
    zeroed_first = optax.chain(
        optax.partition({"live": ADAM, "frozen": optax.set_to_zero()}, labels),
        jc.keep_contractive(),
    )
    for optimizer in (frozen_outside, zeroed_first):
        history, _ = run(optimizer, params)
        assert_admissible(history["live"].matrix, EULER)
        assert eqx.tree_equal(jax.tree.map(lambda h: h[-1], history["frozen"]), params["frozen"])

    trainable, _ = eqx.partition(params, {"live": True, "frozen": False})
    history, _ = run(chained(), trainable)
    assert_admissible(history["live"].matrix, EULER)
    with pytest.raises(ValueError, match="frozen or masked"):
        chained().init({**trainable, "live": jnp.ones(2)})
    with pytest.raises(ValueError, match=r"certificate is frozen"):
        chained().init(eqx.filter(params, lambda leaf: leaf.ndim == 2))


def test_tree_map_params_and_extra_arguments():
    optimizer, weight = chained(), node()
    state = optimizer.init(weight)
    mapped = optax.tree_map_params(optimizer, lambda moment: moment + 1, state)
    assert np.all(mapped[0][0].mu.matrix == 1) and eqx.tree_equal(mapped[1], state[1])
    updates, _ = optimizer.update(weight, state, weight, value=1.0)
    assert_admissible(optax.apply_updates(weight, updates).matrix, EULER)


def test_a_line_search_is_refused_with_a_way_that_works():
    block, x = jc.NeuralODE(3, delta=-0.2, key=jax.random.key(0)), gaussian(3)
    loss = lambda block: jnp.sum((block(x) - 2 * x) ** 2) + jnp.sum(block.bias**2)

    def train(optimizer, loss):
        def step(carry, _):
            params, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
            extra = {"value": value, "grad": grad, "value_fn": loss}
            updates, state = optimizer.update(grad, state, params, **extra)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (block, optimizer.init(block)), length=25)[0][0]

    with pytest.raises(ValueError, match=r"line search.*loss\(jaxcontract.project_params"):
        train(optax.chain(optax.lbfgs(), jc.keep_contractive()), loss)
    trained = jc.project_params(train(optax.lbfgs(), lambda raw: loss(jc.project_params(raw))))
    assert jc.verify_params(trained) and loss(trained) < 1.35  # where 2,000 steps of Adam end


def test_parameters_and_state_can_be_donated():
    optimizer, weight = chained(), jax.tree.map(jnp.array, node())
    advance = lambda weight, state: scan(optimizer, weight, state, pushes(node(), 40))[0][0]
    assert jc.verify_params(jax.jit(advance, donate_argnums=0)(weight, optimizer.init(weight)))


def test_stacked_and_time_dependent_blocks():
    history, _ = run(chained(), node(batch=(2, 3)))
    assert history.matrix.shape == (40, 2, 3, 6, 6)
    assert_admissible(history.matrix, EULER)
    # A(t) that interpolates between admissible knots is admissible, as the set is convex.
    knots = np.asarray(history.matrix[-1, 0], float)
    assert_admissible(
        np.stack([s * knots[0] + (1 - s) * knots[1] for s in np.linspace(0, 1, 9)]), EULER
    )


def test_several_picked_weights_and_an_inadmissible_start():
    params = {"layers": [jnp.asarray(gaussian(6, 6, seed=seed)) for seed in range(2)]}
    history, _ = run(chained(constraint=FLOW, where=lambda p: p["layers"], layout="A@x"), params)
    assert_admissible(np.stack(history["layers"]), FLOW)


def test_every_product_asks_for_full_precision():
    transform = jc.keep_contractive(throw=False)
    params = [
        node(),
        jc.NormCapped(jnp.eye(3, 5) / 2, 1.0),
        jc.NormCapped(jnp.eye(5, 3) / 2, 1.0, True),
    ]
    with jax.default_matmul_precision("bfloat16"):
        programs = [
            jax.jit(transform.update).lower(params, transform.init(params), params),
            jax.jit(lambda a: jc.project(a, constraint(0.1, 0.1), throw=False)).lower(jnp.eye(4)),
            jax.jit(jc.lipschitz_bound).lower(jc.Classifier(5, 2, width=4, key=jax.random.key(0))),
        ]
    for program in programs:
        products = [
            line for line in program.as_text().splitlines() if "stablehlo.dot_general" in line
        ]
        assert products and all("HIGHEST" in line for line in products)


def test_no_retrace_between_steps():
    optimizer, traces = chained(), []
    model = jc.Classifier(5, 2, width=4, key=jax.random.key(0))

    @jax.jit
    def step(model, state):
        traces.append(None)
        updates, state = optimizer.update(model, state, model)
        return optax.apply_updates(model, updates), state

    carry = model, optimizer.init(model)
    for _ in range(3):
        carry = step(*carry)
    assert len(traces) == 1
