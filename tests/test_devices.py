"""Sharding on simulated devices, and lowering for accelerators."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, gaussian, node, pushes, scan
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from oracles import assert_admissible

import jaxcontract as jc


@pytest.mark.parametrize(
    ("batch", "spec"),
    [((), PartitionSpec()), ((), PartitionSpec("devices")), ((4,), PartitionSpec("devices"))],
    ids=["replicated", "by row", "by layer"],
)
def test_sharded_parameters(batch, spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), ("devices",)), spec)
    params = (
        node(batch=batch),
        jc.NormCapped(jnp.broadcast_to(jnp.eye(4, 6) / 2, (*batch, 4, 6)), 1.0, stacked=True),
    )
    optimizer, grads = optax.chain(optax.adam(0.05), jc.keep_contractive()), pushes(params, 30)
    params = jax.device_put(params, sharding)

    def train(params):
        (last, _), history = scan(optimizer, params, optimizer.init(params), grads)
        return jax.lax.with_sharding_constraint(last, sharding), history

    last, history = jax.jit(train)(params)
    assert_admissible(history[0].matrix, EULER)
    assert 0.95 < np.linalg.norm(np.asarray(history[1].matrix, float), 2, axis=(-2, -1)).max() <= 1
    first, second = (np.asarray(shard.data) for shard in last[0].matrix.addressable_shards)
    assert np.array_equal(first, second) == (spec == PartitionSpec())


def test_explicitly_sharded_data_with_replicated_parameters():
    mesh = jax.make_mesh(
        (2,), ("batch",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    optimizer = optax.chain(optax.adam(0.3), jc.keep_contractive())
    block = jc.NeuralODE(6, delta=-0.2, key=jax.random.key(0))

    @jax.jit
    def step(block, state, xs):
        grads = jax.grad(lambda block: -jnp.mean(jax.vmap(block)(xs) ** 2))(block)
        updates, state = optimizer.update(grads, state, block)
        return optax.apply_updates(block, updates), state

    with jax.set_mesh(mesh):
        carry = jax.device_put((block, optimizer.init(block)), PartitionSpec())
        xs = jax.device_put(np.arange(48, dtype=np.float32).reshape(8, 6), PartitionSpec("batch"))
        for _ in range(5):
            carry = step(*carry, xs)
        assert jc.verify_params(carry[0])
    assert_admissible(carry[0].weight.matrix, EULER)


def one_step(matrix):
    weight, transform = node(), jc.keep_contractive()
    update = jc.Contractive(matrix, weight.certificate, EULER)
    return transform.update(update, transform.init(weight), weight)[0].matrix


def one_mlp_step(matrix):
    field = jc.MLPField(6, width=6, depth=1, euler_step=0.1, key=jax.random.key(0))
    transform, update = jc.keep_contractive(), optax.tree.zeros_like(field)
    update = eqx.tree_at(lambda field: field.weights.linear, update, 0.2 * matrix)
    field = optax.apply_updates(field, transform.update(update, transform.init(field), field)[0])
    return field.weights.linear + field.report().rate + jc.MLPBlock(field, 0.2)(matrix[0])[None]


BLOCK = lambda **options: jc.NeuralODE(6, key=jax.random.key(0), **options)
ON_EACH_DEVICE = {
    "gradient of project": jax.grad(lambda a: jnp.sum(jc.project(a, EULER).matrix ** 2)),
    "log_norm_bounds": lambda a: jc.log_norm_bounds(a, min_slope=0.1).upper[None],
    "keep_contractive": one_step,
    "mlp": one_mlp_step,
    "block": lambda a: BLOCK(solver=jc.RK4(), num_steps=2)(a[0]),
    "pgd": lambda a: jc.experiments.pgd(lambda x: a @ x, a[0], 0, 0.1, input_range=None),
    "simulate": lambda a: jc.DrivenODE(6, 1, width=6, key=jax.random.key(0)).simulate(a),
}


@pytest.mark.parametrize("kind", ON_EACH_DEVICE)
def test_inside_shard_map(kind):
    mesh, spec = Mesh(np.array(jax.devices("cpu")[:2]), ("devices",)), PartitionSpec("devices")
    function, matrices = ON_EACH_DEVICE[kind], gaussian(2, 6, 6)
    sharded = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))
    expected = np.concatenate([function(matrix) for matrix in matrices])
    np.testing.assert_allclose(sharded(matrices.reshape(12, 6)), expected, atol=1e-2)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_exports_for_accelerators(platform):
    key = jax.random.key(0)
    blocks = jc.NeuralODE(8, key=key), jc.MLPBlock(jc.MLPField(8, euler_step=0.5, key=key))
    model = jc.Classifier(20, 3, width=8, blocks=blocks, key=key)
    optimizer = optax.chain(optax.adam(1e-3), jc.keep_contractive(throw=False))
    leaves, structure = jax.tree.flatten((model, optimizer.init(model)))

    def step(*leaves):
        model, state = jax.tree.unflatten(structure, leaves)
        grads = jax.grad(jc.margin_loss)(model, jnp.ones(20), 1)
        return jax.tree.leaves(optimizer.update(grads, state, model))

    # JAX's own eigh for TPUs does not pass the suite's strict promotion rules.
    with jax.numpy_rank_promotion("allow"):
        exported = jax.export.export(jax.jit(step), platforms=[platform])(*leaves)
    assert exported.platforms == (platform,)
    assert "lapack" not in exported.mlir_module() and "callback" not in exported.mlir_module()


ON_TWO_CORES = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.environ["JAX_PLATFORMS"] = "cpu"
import jax, jax.numpy as jnp, optax, jaxcontract as jc
"""


def test_several_stacks_do_not_deadlock_a_small_cpu(python):
    program = """
stacks = [jc.NormCapped(jnp.tile(0.99 * jnp.eye(n), (16, 1, 1)), 1.0, stacked=True)
          for n in (96, 96, 96, 100)]
transform = jc.keep_contractive()
def step(_, carry):
    updates, state = transform.update(jax.tree.map(lambda w: w / 5, carry[0]), carry[1], carry[0])
    return optax.apply_updates(carry[0], updates), state
print(jax.lax.fori_loop(0, 40, step, (stacks, transform.init(stacks)))[1].distance > 0)
"""
    result = python(ON_TWO_CORES + program)
    assert result.stdout.strip() == "True", result.stderr


def test_several_batched_bounds_do_not_deadlock_a_small_cpu(python):
    program = """
stacks = list(jax.random.normal(jax.random.key(0), (12, 16, 64, 64)))
penalty = lambda stacks: sum(jc.log_norm(stack).sum() for stack in stacks)
step = lambda _, stacks: jax.tree.map(jnp.subtract, stacks, jax.grad(penalty)(stacks))
print(penalty(jax.lax.fori_loop(0, 10, step, stacks)) < penalty(stacks))
"""
    result = python(ON_TWO_CORES + program)
    assert result.stdout.strip() == "True", result.stderr
