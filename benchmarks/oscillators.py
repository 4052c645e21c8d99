"""Learn four oscillators with an `MLPField`, beside a free MLP, and run both far from their data.

python benchmarks/oscillators.py [--validate] [--fit] [NUMBER ...]
"""

import argparse
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.integrate import solve_ivp
from timing import header, row

import jaxcontract as jc

SYSTEMS = {
    "x'' + 0.2x' + 4x": lambda x, v: 0.2 * v + 4 * x,
    "x'' + 0.3x' + tanh 3x' + 2x + 0.3 tanh 2x": lambda x, v: (
        0.3 * v + np.tanh(3 * v) + 2 * x + 0.3 * np.tanh(2 * x)
    ),
    "x'' + 0.4x' + x + 0.5x³": lambda x, v: 0.4 * v + x + 0.5 * x**3,
    "x'' + 0.3x' + sin x": lambda x, v: 0.3 * v + np.sin(x),
}
SPACING, SAMPLES, REACH, RUNS, SEEDS = 0.2, 50, 1.4, 128, 3
TIMES = SPACING * np.arange(SAMPLES)
# One setting for all, chosen on the starts of --validate.
STEPS, LEARNING_RATE, BATCH, WINDOW, COUPLINGS = 6000, 2e-2, 64, 6, 16


class FreeField(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, t, x):
        return self.mlp(x)


def make(name: str, seed: int):
    key = jax.random.key(seed)
    if name == "free MLP":
        return FreeField(eqx.nn.MLP(2, 2, 32, 2, jnp.tanh, key=key))
    return jc.MLPField(2, euler_step=None, couplings=COUPLINGS * (name != "proved"), key=key)


def records(force, seed: int) -> jax.Array:
    starts = np.random.default_rng(seed).uniform(-REACH, REACH, 2 * RUNS)
    rate = lambda t, y: np.concatenate([y[RUNS:], -force(y[:RUNS], y[RUNS:])])
    states = solve_ivp(rate, (0, TIMES[-1]), starts, t_eval=TIMES, rtol=1e-9, atol=1e-9).y
    return jnp.asarray(states.reshape(2, RUNS, SAMPLES).transpose(1, 2, 0), jnp.float32)


def simulate(field, x: jax.Array, samples: int) -> jax.Array:
    """An `MLPField` has its own solve. The free one takes RK4 steps a quarter of a sample long."""
    if isinstance(field, jc.MLPField):
        return field.trajectory(x, SPACING * np.arange(samples))

    def step(x, _):
        h, first = SPACING / 4, field(0, x)
        second = field(0, x + h / 2 * first)
        third = field(0, x + h / 2 * second)
        return x + h / 6 * (first + 2 * second + 2 * third + field(0, x + h * third)), x

    return jax.lax.scan(step, x, length=4 * samples)[1][::4]


@eqx.filter_jit
def fit(field, xs: jax.Array):
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, 100, STEPS, 1e-5)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adam(schedule, b2=0.99),
        jc.keep_contractive() if isinstance(field, jc.MLPField) else optax.identity(),
    )
    params, static = eqx.partition(field, eqx.is_array)

    def loss(params, windows):
        predict = lambda x: simulate(eqx.combine(params, static), x, WINDOW)
        return jnp.sqrt(jnp.mean((jax.vmap(predict)(windows[:, 0]) - windows) ** 2))

    def step(carry, key):
        # Early windows are drawn more often, since the runs soon die down.
        which, when = jax.random.uniform(key, (2, BATCH, 1))
        first = (when**2 * (SAMPLES - WINDOW + 1)).astype(int)
        windows = xs[(which * RUNS).astype(int), first + jnp.arange(WINDOW)[None]]
        updates, state = optimizer.update(jax.grad(loss)(carry[0], windows), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    keys = jax.random.split(jax.random.key(1), STEPS)
    return eqx.combine(jax.lax.scan(step, (params, optimizer.init(params)), keys)[0][0], static)


@eqx.filter_jit
def scores(field, xs: jax.Array) -> jax.Array:
    """The error over the data's spread; and how far apart runs end, from starts 10 times as far."""
    error = jax.vmap(lambda x: simulate(field, x, SAMPLES))(xs[:, 0]) - xs
    ends = jax.vmap(lambda x: simulate(field, x, 100 * SAMPLES)[-1])(10 * xs[:, 0])
    return jnp.array([jnp.sqrt(jnp.mean(error**2)) / xs.std(), jnp.ptp(ends, axis=0).max()])


def in_one_call(numbers: list[int], seed: int) -> None:
    header("system", "error", "held out: proved; free; linear", "binds", "overshoot", "seconds")
    for number in numbers:
        (system, force), start = list(SYSTEMS.items())[number], time.perf_counter()
        fit = jc.fit_trajectories(TIMES, records(force, 1), progress=False)
        seconds, error = time.perf_counter() - start, scores(fit.model, records(force, seed))[0]
        held = (np.mean(x / fit.spread) for x in (fit.error, fit.free_error, fit.linear_error))
        row(
            system, f"{error:.3%}", "; ".join(f"{x:.3%}" for x in held),
            "yes" if fit.binds else "no", f"{fit.model.report().overshoot:.2g}", f"{seconds:.0f}",
        )  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--validate", action="store_true", help="score other starts than the test's"
    )
    parser.add_argument("--fit", action="store_true", help="run fit_trajectories instead")
    parser.add_argument("numbers", nargs="*", type=int, help="the systems to run, from 0")
    args = parser.parse_args()
    seed = 2 if args.validate else 3
    numbers = args.numbers or range(len(SYSTEMS))
    if args.fit:
        raise SystemExit(in_one_call(numbers, seed))
    header("system", "model", "error", "worst seed", "ends apart, each seed", "rate", "overshoot")
    for number in numbers:
        system, force = list(SYSTEMS.items())[number]
        for name in ("free MLP", "proved", f"proved, {COUPLINGS} couplings"):
            fields = [fit(make(name, seed), records(force, 1)) for seed in range(SEEDS)]
            errors, gaps = np.array([scores(field, records(force, seed)) for field in fields]).T
            proof = "", ""
            if name != "free MLP":
                assert jc.verify_params(fields)
                proof = [f"{x:.2g}" for x in fields[np.argsort(errors)[SEEDS // 2]].report()[:2]]
            apart = ", ".join(f"{gap:.0e}" for gap in gaps)
            row(system, name, f"{np.median(errors):.3%}", f"{errors.max():.3%}", apart, *proof)
