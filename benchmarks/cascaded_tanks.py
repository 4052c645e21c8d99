"""Identify the Cascaded Tanks rig with a `DrivenODE`, with and without the constraint.

    python benchmarks/cascaded_tanks.py dataBenchmark.csv [--plot FILE] [--validate]

The data are by Schoukens, Mattsson, Wigren and Noël, doi:10.4121/12960104.
"""

import argparse
import csv
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from matplotlib.figure import Figure

import jaxcontract as jc

WARM_UP = 50  # samples that fix a record's initial state; they are not scored
HELD_OUT = 324  # the end of the estimation record, for --validate


class Settings(NamedTuple):
    delta: str | None = "auto"
    metric: bool = True
    width: int = 8
    leak: float | None = None
    learning_rate: float = 1e-2
    weight_decay: float = 0.0
    steps: int = 4000


MODELS = {
    "contractive, learnt metric": Settings(),
    "contractive": Settings(metric=False),
    "unconstrained": Settings(delta=None, metric=False),
}


def read_records(path: str) -> tuple[dict[str, np.ndarray], float]:
    """The four signals as columns, and the sample time."""
    with open(path, encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    try:
        names = ("uEst", "yEst", "uVal", "yVal")
        signals = {name: np.array([[float(row[name])] for row in rows], np.float32) for name in names}
        return signals, float(rows[0]["Ts"])
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"{path}: not the published dataBenchmark.csv ({error!r})") from error


def make_model(settings: Settings, u: np.ndarray, y: np.ndarray, sample_time: float, seed: int):
    return jc.DrivenODE(
        1, 1, key=jax.random.key(seed), width=settings.width, sample_time=sample_time,
        leak=settings.leak, delta=settings.delta, metric=settings.metric,
        input_mean=u.mean(), input_scale=u.std(), output_mean=y.mean(), output_scale=y.std(),
    )  # fmt: skip


@eqx.filter_jit
def fit(model: jc.DrivenODE, settings: Settings, u: jax.Array, y: jax.Array) -> jc.DrivenODE:
    schedule = optax.cosine_decay_schedule(settings.learning_rate, settings.steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
        optax.identity() if settings.delta is None else jc.keep_contractive(),
    )

    def step(carry, _):
        model, state = carry
        grads = jax.grad(lambda model: jnp.mean((model.simulate(u) - y) ** 2))(model)
        updates, state = optimizer.update(grads, state, model)
        return (optax.apply_updates(model, updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), length=settings.steps)[0][0]


@eqx.filter_jit
def predict(model: jc.DrivenODE, u: jax.Array) -> jax.Array:
    return model.simulate(u)


def rmse(predicted, measured) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - measured) ** 2)))
