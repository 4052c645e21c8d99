"""Training steps against the plain one. Run it through `speed.py`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import duration, header, in_fresh_process, interleaved, row, seconds

import jaxcontract as jc

BATCH, STEPS = 128, 100
ON_CPU = jax.default_backend() == "cpu"
ACTIVATION = jc.SmoothLeakyReLU(0.1)
EULER = jc.Contraction(min_slope=0.1, euler_step=0.1)
FLOW = jc.Contraction(min_slope=0.1, euler_step=None)
SELECT = {"where": lambda p: p["A"], "layout": "A@x"}
VARIANTS = ("plain", "A as a node", "A by where", "A diagonal, flow", "Classifier, encoder capped")


def batches(data: str | None) -> tuple[jax.Array, jax.Array]:
    """Centred 28 × 28 images: those of `data`, or the bundled digits enlarged."""
    dataset = jc.experiments.load_data(data)
    picked = np.random.default_rng(0).integers(len(dataset.train_labels), size=STEPS * BATCH)
    images = jax.image.resize(
        dataset.train_inputs[picked].squeeze(), (len(picked), 28, 28), "linear"
    )
    images = (images - images.mean(axis=0)).reshape(STEPS, BATCH, 784)
    return images, jnp.asarray(dataset.train_labels[picked]).reshape(STEPS, BATCH)


def bare_network(params: dict, x: jax.Array) -> jax.Array:
    """Bare JAX, with the library's activation, which is faster than one left to autodiff."""
    state, matrix = params["W"] @ x + params["c"], getattr(params["A"], "matrix", params["A"])
    for _ in range(10):
        state = state + 0.1 * ACTIVATION(matrix @ state + params["b"])
    return params["H"] @ state + params["d"]


def set_up(variant: str, width: int):
    """A training step, its start, and a check of its weights."""
    model = jc.Classifier(784, 10, width=width, key=jax.random.key(0))
    node, bias = model.blocks[0].weight, model.encoder_bias
    params = {
        "W": model.encoder.matrix,
        "c": bias,
        "A": node.matrix,
        "b": bias,
        "H": model.head,
        "d": model.head_bias,
    }
    network, optimizer, selection, options = bare_network, optax.adam(1e-3), {}, {}
    if variant == "A as a node":
        params["A"] = node
    elif variant == "A by where":
        selection = {"constraint": EULER, **SELECT}
    elif variant == "A diagonal, flow":
        selection, options = {"constraint": FLOW, **SELECT}, {"perturbation": "diagonal"}
        params["A"] = jc.project(
            jax.random.normal(jax.random.key(1), (width, width)) / width, FLOW
        ).matrix
    elif variant != "plain":
        params, network = model, lambda model, x: model(x)
    if variant != "plain":
        optimizer = optax.chain(optimizer, jc.keep_contractive(**selection, **options))

    def loss(params, x, y):
        logits = jax.vmap(network, (None, 0))(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(carry, batch):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], *batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), optax.tree.get(
            state, "distance", 0.0
        )

    return step, (params, optimizer.init(params)), functools.partial(jc.verify_params, **selection)


class Run:
    """One variant that keeps training, a stretch at each call."""

    def __init__(self, variant: str, width: int, data, scanned: bool):
        step, self.carry, self.verify = set_up(variant, width)
        self.scanned, self.distances = scanned, []
        self.advance = jax.jit(functools.partial(jax.lax.scan, step) if scanned else step)
        self.data = [data] if scanned else list(zip(*data, strict=True))

    def __call__(self):
        for batch in self.data:
            self.carry, distance = self.advance(self.carry, batch)
            self.distances.append(distance)
        return self.carry


def step_rows(stretch, variants: tuple[str, ...], width: int, scanned: bool) -> None:
    rounds = 4 if width > 256 and ON_CPU else 15
    runs = {variant: Run(variant, width, stretch, scanned) for variant in variants}
    times = interleaved(runs, rounds)
    for variant, run in runs.items():
        assert variant == "plain" or run.verify(run.carry[0])
        active = np.mean(np.asarray(run.distances) > 0)
        slow = optax.tree.get(run.carry[1], "slow_steps", 0) / (STEPS * (rounds + 1))
        ratios = [f"{np.median((times[variant] / times['plain'])[:end]):.2f}" for end in (None, 4)]
        time = duration(np.median(times[variant]) / STEPS)
        loop = "scan" if scanned else "Python"
        row(variant, width, loop, time, *ratios, f"{active:.0%}", f"{slow:.1%}")


def steps(data: str | None) -> None:
    header("step", "n", "loop", "time", "× plain", "up to step 500", "clipped", "slow path")
    stretch = batches(data)
    for width, scanned in [(64, True), (64, False), (256, True)]:
        step_rows(stretch, VARIANTS, width, scanned)
    step_rows(stretch, VARIANTS[:2], 1024, True)


def first_calls(data: str | None) -> None:
    header("first call, n = 64", "time", "× plain")
    times = {
        variant: min(float(in_fresh_process(__file__, variant)) for _ in range(2))
        for variant in (*VARIANTS, "project")
    }
    for variant, time in times.items():
        row(variant, duration(time), f"{time / times['plain']:.1f}")


def first_call(variant: str) -> float:
    if variant == "project":
        matrix, project = jax.random.normal(jax.random.key(0), (64, 64)) / 8, jc.project
        return seconds(lambda: project(matrix, FLOW))
    step, carry, _ = set_up(variant, 64)
    batch = jnp.ones((BATCH, 784)), jnp.zeros(BATCH, jnp.int32)
    return seconds(lambda: jax.jit(step)(carry, batch))


if __name__ == "__main__":
    print(first_call(sys.argv[1]))
