"""A lightly damped circuit: the default `DrivenODE` beside a linear model, both trained by Adam.

    python benchmarks/silverbox.py SNLS80mV.csv

The data are by Wigren and Schoukens, ECC 2013. The test is the multisine after 50 samples.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import header, row

import jaxcontract as jc

FIT, TEST, WARM_UP = slice(40650, 105712), slice(105712, 127400), 50
STEPS, BATCH, WINDOW, WASHOUT, SEEDS = 3000, 16, 300, 150, 3


@jax.jit
def fit(model: jc.DrivenODE, u: jax.Array, y: jax.Array) -> jc.DrivenODE:
    schedule = optax.cosine_decay_schedule(1e-2, STEPS)
    optimizer = optax.chain(optax.adam(schedule), jc.keep_contractive())

    def step(carry, key):
        rows = jax.random.randint(key, (BATCH, 1), 0, len(u) - WINDOW) + jnp.arange(WINDOW)[None]
        loss = lambda model: jnp.sqrt(
            jnp.mean((model.simulate(u[rows]) - y[rows])[:, WASHOUT:] ** 2)
        )
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    keys = jax.random.split(jax.random.key(0), STEPS)
    return jax.lax.scan(step, (model, optimizer.init(model)), keys)[0][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("csv")
    table = np.loadtxt(
        parser.parse_args().csv, np.float32, delimiter=",", skiprows=1, usecols=(0, 1)
    )
    u, y = table[:, :1], table[:, 1:]
    scaling = {"input_mean": u[FIT].mean(), "input_scale": u[FIT].std()}
    scaling |= {"output_mean": y[FIT].mean(), "output_scale": y[FIT].std()}
    header("model", "test RMSE (mV), median", "range", "gain of the median")
    for name, activation in [("default", jc.Tanh()), ("linear", jc.LeakyReLU(1.0))]:
        make = lambda seed, f=activation: jc.DrivenODE(
            1, 1, activation=f, key=jax.random.key(seed), **scaling
        )
        models = [fit(make(seed), u[FIT], y[FIT]) for seed in range(SEEDS)]
        assert jc.verify_params(models)
        errors = [
            1e3 * np.sqrt(np.mean((m.simulate(u[TEST]) - y[TEST])[WARM_UP:] ** 2)) for m in models
        ]
        gain = models[np.argsort(errors)[SEEDS // 2]].report().gain
        row(
            name,
            f"{np.median(errors):.2f}",
            f"{min(errors):.2f} to {max(errors):.2f}",
            f"{gain:.3g}",
        )
