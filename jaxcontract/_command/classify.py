"""`jaxcontract predict` for a classifier."""

import argparse
import decimal
from pathlib import Path

import numpy as np

from .._models.classifier import Classifier
from ..experiments import predict
from ..experiments._datasets.arrays import read_inputs
from ..experiments._datasets.images import is_image, read_images
from ..experiments._files.columns import read_examples, write_columns
from ..experiments._files.reading import naming
from .arguments import WARM_UP

_ROUNDED_DOWN = decimal.Context(4, decimal.ROUND_DOWN)


def _read(path: Path, model: Classifier) -> tuple[np.ndarray, dict[str, list]]:
    """The inputs, and any columns that tell them apart."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if path.is_dir() or is_image(path):
        files, images = read_images(path, model.image_shape)
        folder = path if path.is_dir() else path.parent
        return images, {"file": [file.relative_to(folder).as_posix() for file in files]}
    if path.suffix.lower() in (".npy", ".npz"):
        inputs = read_inputs(path)
        return inputs[None] if inputs.shape in (
            model.image_shape,
            (len(model.centre),),
        ) else inputs, {}
    return read_examples(path, model.feature_names or None)[1], {}


def classify(model: Classifier, args: argparse.Namespace) -> int:
    if args.inputs or args.outputs or args.rows != slice(None) or args.warm_up != WARM_UP:
        raise ValueError("--inputs, --outputs, --rows and --warm-up are not for a classifier")
    inputs, columns = _read(Path(args.file).expanduser(), model)
    with naming(args.file):
        _, classes, radii, unit = predict(model, inputs)
    radii_down = [float(_ROUNDED_DOWN.create_decimal(radius)) for radius in radii.tolist()]
    columns |= {"class": classes, f"certified L2 radius in {unit}": radii_down}
    write_columns(args.out, list(columns), list(zip(*columns.values(), strict=True)))
    print(f"wrote {len(classes):,} predictions to {args.out}")
    print(f"median certified L2 radius {np.median(radii):.3g}, in {unit}")
    return 0
