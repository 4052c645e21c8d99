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
from matplotlib.figure import Figure

import jaxcontract as jc

# Chosen by four-fold cross-validation on the estimation record alone; --validate repeats it.
WIDTH, LEAK_PER_SAMPLE, STEPS, LEARNING_RATE, WEIGHT_DECAY = 2, 0.15, 4000, 1e-2, 1e-2
INPUT_NOISE = 0.25  # volts, drawn anew at each step, so that one short record is not memorised
SEEDS, FOLDS = 5, 4
WARM_UP = 50


class Variant(NamedTuple):
    delta: str | None = "auto"
    metric: bool = True
    activation: jc.ReLU | jc.Tanh = jc.ReLU()


VARIANTS = {
    "contractive, learnt metric": Variant(),
    "contractive, no metric": Variant(metric=False),
    "contractive, learnt metric, tanh": Variant(activation=jc.Tanh()),
    "unconstrained": Variant(delta=None, metric=False),
}


def read_records(path: str) -> tuple[dict[str, np.ndarray], float]:
    """The four signals as columns, and the sample time."""
    with open(path, encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    try:
        names = ("uEst", "yEst", "uVal", "yVal")
        signals = {
            name: np.asarray_chkfinite([[float(row[name])] for row in rows], np.float32)
            for name in names
        }
        return signals, float(rows[0]["Ts"])
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"{path}: not the published dataBenchmark.csv ({error!r})") from error


def make_models(variant: Variant, u: np.ndarray, y: np.ndarray, sample_time: float, count: int):
    """One model for each seed, stacked."""

    def make(seed: int) -> jc.DrivenODE:
        return jc.DrivenODE(
            1, 1, key=jax.random.key(seed), width=WIDTH, sample_time=sample_time,
            leak=LEAK_PER_SAMPLE / sample_time, **variant._asdict(),
            input_mean=u.mean(), input_scale=u.std(), output_mean=y.mean(), output_scale=y.std(),
        )  # fmt: skip

    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(make, range(count)))


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(0, 0, None, None))
def fit(model: jc.DrivenODE, scored: jax.Array, u: jax.Array, y: jax.Array) -> jc.DrivenODE:
    """Minimise the simulation error on the samples where `scored` is true."""
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.cosine_decay_schedule(LEARNING_RATE, STEPS), weight_decay=WEIGHT_DECAY),
        jc.keep_contractive() if model.field.delta is not None else optax.identity(),
    )

    def step(carry, key):
        model, state = carry
        noisy = u + INPUT_NOISE * jax.random.normal(key, u.shape)
        grads = jax.grad(lambda model: jnp.mean(scored * (model.simulate(noisy) - y)[:, 0] ** 2))(
            model
        )
        updates, state = optimizer.update(grads, state, model)
        return (optax.apply_updates(model, updates), state), None

    keys = jax.random.split(jax.random.key(0), STEPS)
    return jax.lax.scan(step, (model, optimizer.init(model)), keys)[0][0]


def simulate(models: jc.DrivenODE, u: np.ndarray) -> np.ndarray:
    return np.asarray(jax.vmap(lambda model: model.simulate(u)[:, 0])(models))


def rmse(errors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(errors**2, axis=-1))


def validate(u: np.ndarray, y: np.ndarray, sample_time: float) -> None:
    samples = np.arange(len(u))
    # Blocks of 80 samples take turns. The first 64 always train, since they fix the initial state.
    held_out = (samples // 80 % FOLDS == np.arange(FOLDS)[:, None]) & (samples >= 64)
    for name, variant in VARIANTS.items():
        models = fit(make_models(variant, u, y, sample_time, FOLDS), ~held_out, u, y)
        print(f"{name}: {rmse((simulate(models, u) - y[:, 0])[held_out]):.3f} V")


def test(signals: dict[str, np.ndarray], sample_time: float, plot: str) -> None:
    u, y, measured = signals["uEst"], signals["yEst"], signals["yVal"][:, 0]
    time = sample_time * np.arange(len(measured))
    figure = Figure((9, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(time, measured, "k", linewidth=2, label="measured")
    print(
        f"| model | test RMSE (V), median | range | without the first {WARM_UP} samples "
        "| training RMSE | rate (1/s) | overshoot | gain |"
    )
    print("|---" * 8 + "|")
    for name, variant in VARIANTS.items():
        models = fit(
            make_models(variant, u, y, sample_time, SEEDS), np.ones((SEEDS, len(u)), bool), u, y
        )
        assert variant.delta is None or jc.verify_params(models)
        predicted = simulate(models, signals["uVal"])
        errors = rmse(predicted - measured)
        middle = np.argsort(errors)[SEEDS // 2]
        report = jax.tree.map(lambda leaf, i=middle: leaf[i], models).report()
        print(
            f"| {name} | {errors[middle]:.3f} | {errors.min():.3f} to {errors.max():.3f} "
            f"| {np.median(rmse((predicted - measured)[:, WARM_UP:])):.3f} "
            f"| {np.median(rmse(simulate(models, u) - y[:, 0])):.3f} "
            f"| {report.rate:.2g} | {report.overshoot:.3g} | {report.gain:.3g} |"
        )
        if name in ("contractive, learnt metric", "unconstrained"):
            axes.plot(time, predicted[middle], linewidth=1, label=f"{name}: {errors[middle]:.2f} V")
    axes.set(
        xlabel="time (s)", ylabel="level (V)", title="Test record, the median seed of each model"
    )
    axes.legend()
    figure.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("csv")
    parser.add_argument("--plot", default="cascaded_tanks.png")
    parser.add_argument(
        "--validate", action="store_true", help="cross-validate; leave the test record alone"
    )
    args = parser.parse_args()
    signals, sample_time = read_records(args.csv)
    if args.validate:
        validate(signals["uEst"], signals["yEst"], sample_time)
    else:
        test(signals, sample_time, args.plot)


if __name__ == "__main__":
    main()
