"""The talk's four tables, the controls, and the three recipes.

    python benchmarks/robustness.py --mnist FOLDER --fashion FOLDER [--out DIR] [--quick]

Each finished run is kept under --out, so the script goes on after a stop. It writes tables.md and
tables.png there. A data set can also be an .npz or a tensorflow-datasets name.
"""

import argparse
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from robustness_report import DELTAS, write_report

import jaxcontract as jc
from jaxcontract import experiments

DEFAULT, ADVERSARIAL = experiments.RECIPES["default"], experiments.RECIPES["adversarial"]
FREE = {"delta": None, "max_norm": None}
SHORT_EXAMPLES = 150 * 128  # GradientFlow at every step is affordable for only so long
SHORT = replace(DEFAULT, delta=-0.2, exact_flow=True, epochs=1)

TABLE_ROWS = {
    "reference": replace(DEFAULT, **FREE, margin=None, learning_rate=1e-3),
    **{f"full {delta}": replace(DEFAULT, delta=delta) for delta in DELTAS},
    **{
        f"diagonal {delta}": replace(DEFAULT, delta=delta, perturbation="diagonal", block_decay=8.0)
        for delta in DELTAS
    },
}
OTHER_ROWS = {
    "certified": experiments.RECIPES["certified"],
    "adversarial": ADVERSARIAL,
    "adversarial, no constraint": replace(ADVERSARIAL, **FREE),
    "encoder capped, A free": replace(DEFAULT, delta=None),
    "A constrained, encoder free": replace(DEFAULT, max_norm=None),
    "no ODE block": replace(DEFAULT, num_blocks=0),
    "default with cross-entropy": replace(DEFAULT, margin=None),
    "short, GradientFlow at every step": replace(SHORT, solver=jc.GradientFlow()),
    "short, tracking": SHORT,
}


def flips_inside_radius(model: jc.Classifier, inputs: np.ndarray) -> int:
    def flips(x: jax.Array) -> jax.Array:
        label, radius = jnp.argmax(model(x)), jc.certified_radius(model, x, norm=2)
        attacked = experiments.pgd(model, x, label, radius, norm=2, restarts=1, input_range=None)
        return jnp.argmax(model(attacked)) != label

    return int(jax.lax.map(flips, inputs, batch_size=250).sum())


def measure(name: str, recipe: experiments.Recipe, data: experiments.Dataset, seed: int) -> dict:
    if name.startswith("short"):
        data = data._replace(
            train_inputs=data.train_inputs[:SHORT_EXAMPLES],
            train_labels=data.train_labels[:SHORT_EXAMPLES],
        )
    start = time.perf_counter()
    model, _, slow_fraction = experiments.train(data, recipe, seed=seed)
    result = {"seconds": time.perf_counter() - start, "slow": slow_fraction}
    assert all(jc.verify_params(model).verdicts.values())
    result["fgsm"] = experiments.attacked_accuracy(model, data, experiments.fgsm)
    if name not in TABLE_ROWS or name in ("reference", "full 0.0"):
        [result["pgd"]] = experiments.attacked_accuracy(model, data, experiments.pgd, [0.06])
        result["proved"] = (
            math.nan if recipe.exact_flow else experiments.certified_accuracy(model, data, [1.0])[0]
        )
    if name in ("full 0.0", "certified", "adversarial"):
        result["flips"] = flips_inside_radius(model, data.test_inputs)
    return result


def run(
    name: str, recipe: experiments.Recipe, data: experiments.Dataset, seed: int, path: Path
) -> dict:
    """A run's results, from `path` if it holds those of the same settings."""
    settings = f"{recipe} on {len(data.train_labels)} examples"
    if path.exists() and (kept := json.loads(path.read_text()))["settings"] == settings:
        return kept
    result = measure(name, recipe, data, seed) | {"settings": settings}
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").replace(path)
    print(
        f"{path.stem}: clean {result['fgsm'][0]:.2f}, FGSM {result['fgsm'][-1]:.2f}, "
        f"{result['seconds']:.0f} s",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--mnist")
    parser.add_argument("--fashion")
    parser.add_argument("--out", type=Path, default=Path("runs/robustness"))
    parser.add_argument(
        "--quick", action="store_true", help="one seed, one epoch, a twentieth of the training set"
    )
    parser.add_argument(
        "--validate", action="store_true", help="score on held-out training images, for tuning"
    )
    args = parser.parse_args()
    sources = {name: getattr(args, name) for name in ("mnist", "fashion") if getattr(args, name)}
    if not sources:
        parser.error("give --mnist, --fashion or both")
    folder = args.out / "quick" if args.quick else args.out
    folder = folder / "validation" if args.validate else folder
    folder.mkdir(parents=True, exist_ok=True)

    results = {}
    for data_name, source in sources.items():
        data = experiments.load_data(source)
        count = len(data.train_labels)
        data = data.with_validation(count // 6) if args.validate else data
        if args.quick:
            data = data._replace(
                train_inputs=data.train_inputs[: count // 20],
                train_labels=data.train_labels[: count // 20],
            )
        results[data_name] = {
            name: [
                run(
                    name,
                    replace(recipe, epochs=1) if args.quick else recipe,
                    data,
                    seed,
                    folder / f"{data_name}, {name}, seed {seed}.json",
                )
                for seed in range(1 if args.quick else 3)
            ]
            for name, recipe in (TABLE_ROWS | OTHER_ROWS).items()
        }
    write_report(results, folder)
    print(f"wrote {folder / 'tables.md'} and {folder / 'tables.png'}")


if __name__ == "__main__":
    main()
