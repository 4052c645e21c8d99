"""Real Flax models and Orbax checkpoints."""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, SELECT, gaussian, node, pushes, scan

import jaxcontract as jc

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WIDTH, STEPS = 6, 10


@pytest.fixture(autouse=True)
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def third_party(name):
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except (AttributeError, ImportError, TypeError) as error:
        if jax.__version_info__ < (0, 11):  # where all of them are known to work
            raise
        pytest.skip(f"{name} does not import on this JAX: {error}")


def integrate(dense, x):
    for _ in range(STEPS):
        x = x + EULER.euler_step * jax.nn.leaky_relu(dense(x), EULER.min_slope)
    return x


POINTS = gaussian(256, WIDTH)
OTHERS = POINTS + 0.1 * gaussian(256, WIDTH, seed=1)


def separation(flow):
    """What training tries to raise, and the constraint forbids."""
    return jnp.linalg.norm(flow(POINTS) - flow(OTHERS), axis=1) / np.linalg.norm(
        POINTS - OTHERS, axis=1
    )


def assert_contracts_only_just(flow):
    jacobians = np.asarray(jax.vmap(jax.jacobian(flow))(POINTS), float)
    limit = np.exp(EULER.delta)
    assert 0.9 * limit < np.linalg.norm(jacobians, 2, axis=(1, 2)).max() <= limit + 1e-6
    assert separation(flow).max() <= limit + 1e-4


def test_linen():
    linen = third_party("flax.linen")

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return integrate(linen.Dense(WIDTH, name="field"), x)

    select = {"where": lambda p: p["params"]["field"]["kernel"], "layout": "x@A"}
    params = jc.project_params(Block().init(jax.random.key(0), POINTS), EULER, **select)
    optimizer = optax.chain(optax.adam(0.05), jc.keep_contractive(EULER, **select))

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: -separation(lambda x: Block().apply(p, x)).mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(100):
        params, state = step(params, state)
    assert_contracts_only_just(lambda x: Block().apply(params, x))


def test_nnx():
    nnx = third_party("flax.nnx")

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.field = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

        def __call__(self, x):
            return integrate(self.field, x)

    model, select = Block(nnx.Rngs(0)), {"where": lambda p: p["field"]["kernel"], "layout": "x@A"}
    nnx.update(model, jc.project_params(nnx.state(model, nnx.Param), EULER, **select))
    transform = optax.chain(optax.adam(0.05), jc.keep_contractive(EULER, **select))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: -separation(model).mean())(model))

    for _ in range(100):
        step(model, optimizer)
    assert_contracts_only_just(model)
    assert jc.verify_params(nnx.state(model, nnx.Param), EULER, **select)


def test_an_nnx_mlp():
    nnx = third_party("flax.nnx")

    class Field(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(3, 7, rngs=rngs), nnx.Linear(7, 3, rngs=rngs)

        def __call__(self, x):
            return x + 0.1 * (self.last(nnx.relu(self.first(x))) - x)

    model, c = Field(nnx.Rngs(0)), jc.MLPContraction(euler_step=0.1, leak=1.0, max_overshoot=1)
    where = lambda p: jc.Layers([p["first"]["kernel"], p["last"]["kernel"]])
    nnx.update(model, jc.project_params(nnx.state(model, nnx.Param), c, where=where, layout="x@A"))
    transform = optax.chain(optax.adam(0.02), jc.keep_contractive(c, where=where, layout="x@A"))
    optimizer, x = nnx.Optimizer(model, transform, wrt=nnx.Param), gaussian(200, 3)
    stretch = lambda model: jnp.linalg.norm(model(x) - model(x + 0.1), axis=1) / 0.03**0.5
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: -stretch(m).mean())(m)))
    for _ in range(100):
        step(model, optimizer)
    assert 0.98 < stretch(model).max() <= 1


def test_orbax_restore_continues_bit_for_bit(tmp_path):
    orbax = third_party("orbax.checkpoint")
    params = {"A": node().matrix, "node": node(seed=1), "W": jc.NormCapped(jnp.eye(3, 5) / 2, 1.0)}
    optimizer = optax.chain(optax.adam(0.1), jc.keep_contractive(EULER, **SELECT))
    advance = jax.jit(lambda carry: scan(optimizer, *carry, pushes(params, 20))[0])
    start = params, optimizer.init(params)
    middle = advance(start)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", middle)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", start)
    assert jax.tree.all(jax.tree.map(np.array_equal, advance(restored), advance(middle)))
