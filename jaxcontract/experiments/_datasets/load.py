"""Classification data sets, from any source, in one checked form."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._extras import require
from .._files.reading import naming
from .arrays import Arrays, as_inputs, as_labels, as_unit, read_idx_folder, read_npz_data
from .images import holds_images, read_image_folders
from .tfds import read_tfds


class Dataset(NamedTuple):
    """Inputs of shape `(count, ...)`, as float32 in [0, 1] or uint8, and int32 labels from 0."""

    name: str
    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray
    test_labels: np.ndarray

    @property
    def num_classes(self) -> int:
        """One more than the largest label."""
        return int(max(self.train_labels.max(), self.test_labels.max())) + 1

    def mean_input(self) -> np.ndarray:
        """The mean of the training inputs, with pixels in [0, 1]."""
        mean = self.train_inputs.mean(axis=0, dtype=np.float64)
        return np.float32(mean / 255 if self.train_inputs.dtype == np.uint8 else mean)

    def is_in_unit_range(self) -> bool:
        return self.train_inputs.dtype == np.uint8 or bool(self.train_inputs.max() <= 1)

    def with_validation(self, size: int) -> "Dataset":
        """Hold out `size` training examples, the same each time, in place of the test set."""
        count = len(self.train_labels)
        if not 0 < size < count:
            raise ValueError(f"the validation size must be from 1 to {count - 1}, not {size}")
        return Dataset(self.name, *_hold_out(self.train_inputs, self.train_labels, size))


def load_data(
    source: str | os.PathLike[str] | None = None,
    *,
    keep_uint8: bool = False,
    image_size: tuple[int, int] | None = None,
) -> Dataset:
    """Load a classification data set.

    Args:
        source: `None` or `"digits"` for scikit-learn's bundled 8 × 8 digits, a folder of IDX
            files or of class folders of images, an `.npz` file, or a tensorflow-datasets name.
            A path that exists wins over a tensorflow-datasets name.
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
    data = _read("digits" if source is None else source, image_size)
    with naming(source or "digits"):
        _check_consistent(data)
    if keep_uint8:
        return data
    train_inputs, test_inputs = map(as_unit, (data.train_inputs, data.test_inputs))
    return data._replace(train_inputs=train_inputs, test_inputs=test_inputs)


def _read(source: str | os.PathLike[str], image_size: tuple[int, int] | None) -> Dataset:
    path = Path(source).expanduser()
    if source != "digits" and path.is_dir() and holds_images(path):
        return Dataset(path.resolve().name, *read_image_folders(path, image_size))
    if image_size is not None:
        raise ValueError(f"{source}: an image size is only for a folder of class folders of images")
    if source == "digits":
        return Dataset("digits", *_digits())
    if path.is_dir():
        return Dataset(path.resolve().name, *read_idx_folder(path))
    if path.suffix.lower() == ".npz" and path.exists():
        return Dataset(path.stem, *read_npz_data(path))
    if path.exists():
        raise ValueError(f"{path}: not an .npz file; for IDX files or images, give their folder")
    if isinstance(source, str):
        return Dataset(source, *read_tfds(source))
    raise FileNotFoundError(f"{path}: no such file or folder")


def _digits() -> Arrays:
    digits = require("sklearn.datasets", "experiments").load_digits()
    # Pixels count the ink in 4 × 4 blocks. A fifth of the 1,797 images is the test set.
    return _hold_out(as_inputs(digits.images / 16), as_labels(digits.target), 360)


def _hold_out(inputs: np.ndarray, labels: np.ndarray, size: int) -> Arrays:
    # Unlike `default_rng`, `RandomState` gives the same stream in every NumPy version.
    held = np.random.RandomState(0).permutation(len(labels)) < size
    return [inputs[~held], labels[~held], inputs[held], labels[held]]


def _check_consistent(data: Dataset) -> None:
    classes, counts = np.unique(np.append(data.train_labels, data.test_labels), return_counts=True)
    for split, inputs, labels in (
        ("training", data.train_inputs, data.train_labels),
        ("test", data.test_inputs, data.test_labels),
    ):
        if len(inputs) != len(labels):
            raise ValueError(f"the {split} set has {len(inputs)} inputs but {len(labels)} labels")
        # A stray label is a rare one far above the rest. Common ones may be classes picked from a
        # larger data set, and are refused only where the output layer would slow training down.
        room = len(classes) + (10 if 10 * counts[-1] < counts.max() else 1000)
        if labels.max() - len(classes) > room:
            raise ValueError(
                f"the {split} label at index {labels.argmax()} is {labels.max()}, but only "
                f"{len(classes)} classes occur; correct it, or number the classes from 0"
            )
    train_shape, test_shape = data.train_inputs.shape[1:], data.test_inputs.shape[1:]
    if train_shape != test_shape:
        raise ValueError(f"training inputs have shape {train_shape} but test inputs {test_shape}")
    if np.ptp(data.train_labels) == 0:
        raise ValueError(f"every training label is {data.train_labels[0]}; two classes are needed")
