"""`jaxcontract train`."""

import argparse
import dataclasses
from pathlib import Path

from tqdm import tqdm

from .._models.certify import lipschitz_bound
from .._transforms.params import verify_params
from .._verify import outward
from ..experiments import RECIPES, attacked_accuracy, certified_accuracy, fgsm, load_data, train
from ..experiments._classification.evaluation import RADII
from ..experiments._files.models import check_free
from .common import EXIT_STATUS

_ATTACK_SIZE, _RADIUS = 0.06, 1.0


def run(args: argparse.Namespace) -> int:
    changes = {
        name: getattr(args, name) for name in ("delta", "epochs") if getattr(args, name) is not None
    }
    if args.recipe == "image" and changes.pop("delta", 0) != 0:
        raise ValueError(
            "the image recipe's blocks are non-expansive by design, so delta must be 0"
        )
    recipe = dataclasses.replace(RECIPES[args.recipe], **changes)
    if args.out is not None:
        check_free(Path(args.out).expanduser())
    data = load_data(args.data, keep_uint8=True, image_size=args.image_size)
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
    radii = RADII if args.recipe == "image" else [_RADIUS]
    for radius, proved in zip(radii, certified_accuracy(model, data, radii), strict=True):
        print(f"proved accuracy    {proved:.2f} % at L2 radius {round(radius, 3)}")
    print(f"slow path          {100 * slow_fraction:.2f} % of steps")
    verdicts = verify_params(model)
    print(verdicts)
    print(f"Lipschitz bound    {outward(float(lipschitz_bound(model)))} from input to logits")
    if args.out is not None:
        print(f"saved in           {args.out}")
    return EXIT_STATUS[verdicts.status]
