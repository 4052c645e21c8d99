"""Does tracking train as well as an exact projection at every step?

python benchmarks/tracking.py --data MNIST_FOLDER [--epochs N]
"""

import argparse
import time
from dataclasses import replace

from timing import header, row

import jaxcontract as jc
from jaxcontract.experiments import RECIPES, load_data, train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    data = load_data(args.data)
    header("δ", "projection", "final loss on the training set", "over the exact one's", "seconds")
    for delta in (0.0, -0.2):
        losses = []
        for name, solver in [("Splitting at every step", jc.Splitting()), ("tracking", None)]:
            recipe, start = (
                replace(RECIPES["default"], delta=delta, solver=solver, epochs=args.epochs),
                time.perf_counter(),
            )
            model = train(data, recipe).model
            elapsed = time.perf_counter() - start
            assert jc.verify_params(model)
            losses.append(recipe.loss(model, data.train_inputs, data.train_labels))
            row(
                delta,
                name,
                f"{losses[-1]:.4f}",
                f"{losses[-1] / losses[0] - 1:+.1%}",
                f"{elapsed:.0f}",
            )
