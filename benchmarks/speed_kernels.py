"""A convolution's training step. Run it through `speed.py`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from speed_mlp import train
from timing import duration, header, interleaved, row, seconds

import jaxcontract as jc
from jaxcontract import experiments

SIDE, BATCH, ROUNDS, STEPS = 16, 128, 9, 5


def set_up(data: experiments.Dataset, channels: int, rate: float, is_proved: bool):
    """A classifier in which only the `ConvODE` may be constrained."""
    keys = jax.random.split(jax.random.key(0))
    block = jc.ConvODE(channels, (SIDE, SIDE), delta=0.0, key=keys[0])
    if not is_proved:
        free = jc.ConvODE(channels, (SIDE, SIDE), delta=None, key=keys[0])
        block = eqx.tree_at(lambda free: free.weight, free, block.kernel)
    params = block, jax.random.normal(keys[1], (channels,)), jnp.zeros((SIDE**2 * channels, 10))
    optimizer = optax.chain(optax.adam(rate), *[jc.keep_contractive()] * is_proved)
    count = min(len(data.train_labels), 8 * BATCH)
    grey = data.train_inputs[:count].reshape(*data.train_inputs[:count].shape[:3], -1).mean(3)
    images = jax.image.resize(grey, (count, SIDE, SIDE), "linear")
    labels = jnp.asarray(data.train_labels[:count] % 10)

    def loss(params, batch):
        block, lift, head = params
        logits = jax.vmap(block)(images[batch][..., None] * lift).reshape(BATCH, -1) @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

    @jax.jit
    def advance(params, state):
        batch = (BATCH * optax.tree.get(state, "count") + jnp.arange(BATCH)) % count
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return advance, [params, optimizer.init(params)]


def kernel_steps(data: str | None) -> None:
    columns = "Adam's rate", "free", "proved", "× free", "clipped", "slow path", "verify"
    header("ConvODE step, channels", *columns)
    dataset = experiments.load_data(data)
    for channels, rate in [(32, 1e-2), (8, 1e-2)]:
        runs = {flag: (*set_up(dataset, channels, rate, flag), []) for flag in (False, True)}
        calls = {flag: functools.partial(train, *runs[flag], STEPS) for flag in runs}
        times = interleaved(calls, ROUNDS)
        _, (params, _), states = runs[True]
        assert jc.verify_params(params)
        each = [duration(np.mean(time) / STEPS) for time in times.values()]
        clipped = np.mean([state.distance > 0 for state in states])
        ratio, slow = times[True].sum() / times[False].sum(), states[-1].slow_steps / len(states)
        verifying = duration(seconds(functools.partial(jc.verify_params, params)))
        row(channels, rate, *each, f"{ratio:.2f}", f"{clipped:.0%}", f"{slow:.0%}", verifying)
