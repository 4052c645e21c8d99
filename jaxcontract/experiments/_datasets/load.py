"""Classification data sets, from any source, in one checked form."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._extras import require
from .._files.reading import TEXT_DELIMITERS, naming
from .arrays import (
    Arrays,
    as_inputs,
    as_labels,
    as_unit,
    is_in_unit_range,
    read_idx_folder,
    read_npz_data,
)
from .classes import held_out, in_order, numbered
from .dataset import Dataset, hold_out, split
from .images import holds_images, read_image_folders
from .tables import read_table
from .tfds import read_tfds


def load_data(
    source: str | os.PathLike[str] | None = None,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    test: str | os.PathLike[str] | None = None,
    split_seed: int = 0,
    keep_uint8: bool = False,
    image_size: tuple[int, int] | None = None,
) -> Dataset:
    """Load a classification data set.

    Args:
        source: `None` or `"digits"` for scikit-learn's bundled 8 × 8 digits, a folder of IDX
            files or of class folders of images, a table, an `.npz` file, or a tensorflow-datasets
            name. A path that exists wins over a tensorflow-datasets name.
        label: A table's column of classes.
        ignore: Its columns that are no features.
        test: A second table, to test on.
        split_seed: Where there is no test set, it picks the fifth of each class that is held out.
        keep_uint8: Whether pixels stay `uint8`, in a quarter of the memory. `train` and the
            evaluations convert them a batch at a time.
        image_size: The height and width to which image files are scaled and cropped.

    Raises:
        FileNotFoundError: `source` is neither a path that exists nor a known name.
        ModuleNotFoundError: an optional package is missing.
        ValueError: the data is damaged, inconsistent or too large.
    """
    if source == "":  # `Path` would take it for the current folder.
        raise ValueError("the name of the data set is empty")
    source = "digits" if source is None else source
    path, ignore = Path(source).expanduser(), [ignore] if isinstance(ignore, str) else ignore
    has_images = source != "digits" and path.is_dir() and holds_images(path)
    if image_size is not None and not has_images:
        raise ValueError(f"{source}: an image size is only for a folder of class folders of images")
    is_table = not path.is_dir() and path.suffix.lower() != ".npz" and source != "digits"
    if is_table and label is not None:
        data = read_table(path, label, ignore, test, split_seed)
    elif label is not None or ignore or test is not None:
        raise ValueError(f"{source}: --ignore and --test are for a table, and so is --label")
    elif has_images:
        data = read_image_folders(path, image_size, split_seed)
    else:
        data = _from_arrays(source, *_read(source, path), split_seed)
    with naming(source):
        _check_consistent(data)
    if keep_uint8:
        return data
    train_inputs, test_inputs = map(as_unit, (data.train_inputs, data.test_inputs))
    return data._replace(train_inputs=train_inputs, test_inputs=test_inputs)


def _read(source: str | os.PathLike[str], path: Path) -> tuple[str, Arrays]:
    if source == "digits":
        return "digits", _digits()
    if path.is_dir():
        return path.resolve().name, read_idx_folder(path)
    if path.suffix.lower() == ".npz" and path.exists():
        return path.stem, read_npz_data(path)
    if path.exists() and set(map(str.lower, path.suffixes)) & TEXT_DELIMITERS.keys():
        raise ValueError(f"{path}: name this table's column of classes with --label")
    if path.exists():
        raise ValueError(
            f"{path}: not an .npz file; for IDX files or images, give their folder, and for a "
            "table, its --label"
        )
    if isinstance(source, str):
        return source, read_tfds(source)
    raise FileNotFoundError(f"{path}: no such file or folder")


def _from_arrays(source: str | os.PathLike[str], name: str, arrays: Arrays, seed: int) -> Dataset:
    with naming(source):
        for part, inputs, labels in zip(
            ("training", "test"), arrays[::2], arrays[1::2], strict=False
        ):
            if len(inputs) != len(labels):
                raise ValueError(
                    f"the {part} set has {len(inputs)} inputs but {len(labels)} labels"
                )
        classes: tuple[str, ...] = ()
        if any(labels.dtype.kind == "U" for labels in arrays[1::2]):
            texts = [labels.astype(str).tolist() for labels in arrays[1::2]]
            classes = in_order(texts[0])
            arrays[1::2] = (numbered(labels, classes) for labels in texts)
        if len(arrays) == 2:
            arrays = split(arrays[0], arrays[1], held_out(arrays[1], seed))
    return Dataset._make([name, *arrays, classes, ()])


def _digits() -> Arrays:
    digits = require("sklearn.datasets", "experiments").load_digits()
    # Pixels count the ink in 4 × 4 blocks. A fifth of the 1,797 images is the test set.
    return hold_out(as_inputs(digits.images / 16), as_labels(digits.target), 360)


def _check_consistent(data: Dataset) -> None:
    classes, counts = np.unique(np.append(data.train_labels, data.test_labels), return_counts=True)
    for part, labels in (("training", data.train_labels), ("test", data.test_labels)):
        # A stray label is a rare one far above the rest. Common ones may be classes picked from a
        # larger data set, and are refused only where the output layer would slow training down.
        room = len(classes) + (10 if 10 * counts[-1] < counts.max() else 1000)
        if labels.max() - len(classes) > room:
            raise ValueError(
                f"the {part} label at index {labels.argmax()} is {labels.max()}, but only "
                f"{len(classes)} classes occur; correct it, or number the classes from 0"
            )
    train_shape, test_shape = data.train_inputs.shape[1:], data.test_inputs.shape[1:]
    if train_shape != test_shape:
        raise ValueError(f"training inputs have shape {train_shape} but test inputs {test_shape}")
    both = data.train_inputs, data.test_inputs
    if any(inputs.dtype == np.uint8 for inputs in both) and not all(map(is_in_unit_range, both)):
        raise ValueError(
            "one set of inputs is uint8 pixels, and the other is not; store both as uint8, or "
            "scale them to [0, 1]"
        )
    if np.ptp(data.train_labels) == 0:
        only = (data.class_names or range(data.num_classes))[data.train_labels[0]]
        raise ValueError(f"every training label is {only!r}; two classes are needed")
