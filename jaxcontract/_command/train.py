"""`jaxcontract train`."""

import argparse
import dataclasses
from pathlib import Path

from tqdm import tqdm

from .._models.certify import lipschitz_bound
from .._transforms.params import verify_params
from .._verify import outward
from ..experiments import RECIPES, attacked_accuracy, certified_accuracy, fgsm, load_data, train
from ..experiments._files.models import check_free
from .common import EXIT_STATUS

_ATTACK_SIZE, _RADIUS = 0.06, 1.0


def run(args: argparse.Namespace) -> int:
    changes = {
        name: getattr(args, name) for name in ("delta", "epochs") if getattr(args, name) is not None
    }
    recipe = dataclasses.replace(RECIPES[args.recipe], **changes)
    if args.out is not None:
        check_free(Path(args.out).expanduser())
    data = load_data(args.data)
    if args.epochs is None:
        recipe = recipe.sized_for(data)

    # The delay keeps an empty bar from standing above an error in the arguments.
    with tqdm(total=recipe.epochs, unit="epoch", desc=data.name, delay=1e-3) as bar:

        def show(finished: int, loss: float) -> None:
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update(finished - bar.n)

        model, _, slow_fraction = train(data, recipe, seed=args.seed, out=args.out, on_epoch=show)

    clean, attacked = attacked_accuracy(model, data, fgsm, [0.0, _ATTACK_SIZE])
    print(f"clean accuracy     {clean:.2f} % of {len(data.test_labels)} test examples")
    print(f"FGSM accuracy      {attacked:.2f} % at size {_ATTACK_SIZE}")
    [proved] = certified_accuracy(model, data, [_RADIUS])
    print(f"proved accuracy    {proved:.2f} % at L2 radius {_RADIUS}")
    print(f"slow path          {100 * slow_fraction:.2f} % of steps")
    verdicts = verify_params(model)
    print(verdicts)
    print(f"Lipschitz bound    {outward(float(lipschitz_bound(model)))} from input to logits")
    if args.out is not None:
        print(f"saved in           {args.out}")
    return EXIT_STATUS[verdicts.status]
