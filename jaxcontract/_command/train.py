"""`jaxcontract train`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._models.certify import lipschitz_bound
from .._models.classifier import Classifier
from .._models.potential_ode import PotentialODE
from .._transforms.params import verify_params
from .._verify import outward
from ..experiments import RECIPES, Dataset, attacked_accuracy, certified_accuracy, fgsm, load, train
from ..experiments._classification.evaluation import RADII
from ..experiments._classification.units import unit_name
from ..experiments._files.models import check_free
from .common import EXIT_STATUS
from .data import data_from

_ATTACK_SIZE, _RADIUS = 0.06, 1.0
_NETWORK = ("delta", "width", "num_blocks")
_SETTINGS = (*_NETWORK, "margin", "learning_rate", "batch_size", "epochs")


def _usual_recipe(data: Dataset, start: Classifier | None) -> str:
    is_table = data.is_raw and data.train_inputs.ndim == 2
    if start is None:
        is_from_files = data.class_names and data.train_inputs.ndim == 4
        return "table" if is_table else "image" if is_from_files else "default"
    if start.stem:
        return "image"
    if getattr(start.encoder, "max_norm", None) == RECIPES["adversarial"].max_norm:
        return "adversarial"
    if any(isinstance(block, PotentialODE) for block in start.blocks):
        return "table" if is_table else "certified"
    return "default"


def _recipe(name: str, args: argparse.Namespace) -> Any:
    changes = {key: getattr(args, key) for key in _SETTINGS if getattr(args, key) is not None}
    if args.start is not None and changes.keys() & _NETWORK:
        raise ValueError("--start keeps that model's network: drop --width, --blocks and --delta")
    if name == "image" and changes.pop("delta", 0) != 0:
        raise ValueError("the image recipe's blocks are non-expansive, so delta must be 0")
    return dataclasses.replace(RECIPES[name], **changes)


def run(args: argparse.Namespace) -> int:
    _recipe(args.recipe or "default", args)  # to refuse a bad setting before a long read
    if args.out is not None:
        check_free(Path(args.out).expanduser())
    start = None if args.start is None else load(args.start)
    if start is not None and not isinstance(start, Classifier):
        raise ValueError(f"{args.start} holds a {type(start).__name__}, and not a Classifier")
    data = data_from(args)
    recipe = _recipe(name := args.recipe or _usual_recipe(data, start), args)
    if args.epochs is None:
        recipe = recipe.sized_for(data)

    # The delay keeps an empty bar from standing above an error in the arguments.
    with tqdm(total=recipe.epochs, unit="epoch", desc=data.name, delay=1e-3) as bar:

        def show(finished: int, loss: float) -> None:
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update(finished - bar.n)

        model, _, slow_fraction = train(
            data, recipe, seed=args.seed, start=start, out=args.out, on_epoch=show
        )

    clean, attacked = attacked_accuracy(model, data, fgsm, [0.0, _ATTACK_SIZE])
    print(f"recipe             {name}; sizes and radii are in {unit_name(model)}")
    print(f"clean accuracy     {clean:.2f} % of {len(data.test_labels)} test examples")
    print(f"FGSM accuracy      {attacked:.2f} % at size {_ATTACK_SIZE}")
    radii = RADII if name in ("image", "table") else [_RADIUS]
    for radius, proved in zip(radii, certified_accuracy(model, data, radii), strict=True):
        print(f"proved accuracy    {proved:.2f} % at L2 radius {round(radius, 3)}")
    print(f"slow path          {100 * slow_fraction:.2f} % of steps")
    verdicts = verify_params(model)
    print(verdicts)
    print(f"Lipschitz bound    {outward(float(lipschitz_bound(model)))} from input to logits")
    if args.out is not None:
        print(f"saved in           {args.out}")
    return EXIT_STATUS[verdicts.status]
