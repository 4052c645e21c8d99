"""The image recipe at its defaults, beside orthogonium, and the talk's comparison for a kernel.

    python benchmarks/images.py recipe DATA [--seeds 0 1 2] [--validate]
    python benchmarks/images.py peer CIFAR10 --python PEER_PYTHON [--seconds 600]
    python benchmarks/images.py fgsm FASHION_MNIST

PEER_PYTHON has the packages that peer_orthogonium.py names.
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from robustness import flips_inside_radius
from timing import describe_machine, header, row

import jaxcontract as jc
from jaxcontract import experiments
from jaxcontract.experiments._classification.evaluation import RADII, SIZES

IMAGE = experiments.RECIPES["image"]


def timed(data: experiments.Dataset, recipe, seed: int = 0) -> tuple[jc.Classifier, float]:
    """Choosing the settings and compiling count too."""
    start = time.perf_counter()
    model = experiments.train(data, recipe, seed=seed).model
    return model, time.perf_counter() - start


def percentages(values) -> list[str]:
    return [f"{value:.2f}" for value in values]


def recipe(data: experiments.Dataset, args: argparse.Namespace) -> None:
    print(IMAGE.sized_for(data))
    header("seed", "seconds", "clean", *(f"proved at {r:.3g}" for r in RADII), "flips")
    for seed in args.seeds:
        model, seconds = timed(data, IMAGE, seed)
        assert jc.verify_params(model)
        if args.out:
            experiments.save(args.out / f"{data.name}-{seed}", model)
        clean = experiments.attacked_accuracy(model, data, experiments.fgsm, [0])
        proved = experiments.certified_accuracy(model, data)
        flips = flips_inside_radius(model, np.float32(data.test_inputs) / 255)
        row(seed, f"{seconds:.0f}", *percentages(clean + proved), flips)


def peer(data: experiments.Dataset, args: argparse.Namespace) -> None:
    header("library", "steps", "seconds", "clean", "proved at 36/255")
    with tempfile.TemporaryDirectory() as folder:
        arrays = dict(zip(("x_train", "y_train", "x_test", "y_test"), data[1:5], strict=True))
        np.savez(path := Path(folder, "images.npz"), **arrays)
        script = Path(__file__).with_name("peer_orthogonium.py")
        command = [args.python, script, path, *map(str, (args.seconds, *args.size))]
        theirs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    scores = percentages([theirs["clean"], theirs["proved"]])
    row("orthogonium", theirs["steps"], f"{theirs['seconds']:.0f}", *scores)
    for epochs in (1, 2, 4, 8, 16, 32):
        jax.clear_caches()
        model, seconds = timed(data, dataclasses.replace(IMAGE, epochs=epochs))
        assert jc.verify_params(model)
        scores = experiments.certified_accuracy(model, data, [0, RADII[0]])
        steps = epochs * (len(data.train_labels) // IMAGE.batch_size)
        row("jaxcontract", steps, f"{seconds:.0f}", *percentages(scores))
        if scores[1] >= theirs["proved"]:
            break


def with_one_kernel(data: experiments.Dataset, delta: float | None) -> jc.Classifier:
    """The `default` recipe for 2 epochs, with a `ConvODE` on 4 × 4 patches as its only block."""
    keys, (height, width) = jax.random.split(jax.random.key(0), 3), data.train_inputs.shape[1:]
    field = jc.ConvODE(16, (-(-height // 4), -(-width // 4)), delta=delta, key=keys[0])
    model = jc.Classifier(
        (height, width, 1), data.num_classes, key=keys[1], blocks=[], orthonormal=True,
        stem=[jc.Downsample(1, 16, patch=4, key=keys[2]), field], **data.settings(),
    )  # fmt: skip
    default, count = experiments.RECIPES["default"], len(data.train_labels)
    order = np.random.default_rng(0).permutation(2 * count) % count
    batches = order[len(order) % default.batch_size :].reshape(-1, default.batch_size)
    optimizer = default.optimizer(len(batches))

    @jax.jit
    def step(model, state, inputs, labels):
        updates, state = optimizer.update(
            jax.grad(default.loss)(model, inputs, labels), state, model
        )
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for batch in batches:  # not `train`, whose scan would slow a CPU's convolutions down
        model, state = step(model, state, data.train_inputs[batch], data.train_labels[batch])
    return model


def fgsm(data: experiments.Dataset, args: argparse.Namespace) -> None:
    header("FGSM size", *SIZES, "proved at 36/255")
    for delta in (None, 0.0, -0.2):
        model = with_one_kernel(data, delta)
        assert all(jc.verify_params(model).verdicts.values())
        scores = experiments.attacked_accuracy(model, data, experiments.fgsm)
        scores += experiments.certified_accuracy(model, data, RADII[:1])
        row("K free" if delta is None else f"δ = {delta:g}", *percentages(scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["recipe", "peer", "fgsm"])
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="score on 5,000 training images")
    parser.add_argument("--out", type=Path, help="where to keep the recipe's models")
    parser.add_argument("--python", help="the peer's interpreter")
    parser.add_argument("--seconds", type=float, default=600, help="how long the peer trains")
    parser.add_argument(
        "--size", type=int, nargs=3, default=[64, 4, 4], help="its width, depth, patch"
    )
    args = parser.parse_args()
    data = experiments.load_data(args.data, keep_uint8=True)
    parts = {"recipe": recipe, "peer": peer, "fgsm": fgsm}
    parts[args.part](data.with_validation(5000) if args.validate else data, args)
    print()
    describe_machine()
