"""Checks and conversions that inputs and labels go through, whatever their format."""

import math

import numpy as np

from .._files.reading import check_real

MAX_VALUES = 2**30  # In one array: 4 GiB as float32, and 7 times CIFAR-10's training images.
MAX_CLASSES = 10_000  # The largest label sizes the output layer, so a stray one must not pass.

# Training inputs, training labels, test inputs, test labels.
Arrays = list[np.ndarray]


def check_size(shape: tuple[int, ...]) -> None:
    """Refuse an array that is empty or too large to hold, from its shape alone."""
    if not shape or min(shape) <= 0:
        raise ValueError(f"holds no examples (its shape is {shape})")
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"its shape {shape} is past the limit of {MAX_VALUES:,} values")


def as_inputs(array: np.ndarray) -> np.ndarray:
    """Convert to float32 in [0, 1]. Only uint8 has a known scale."""
    check_real(array.dtype)
    if array.ndim < 2:
        raise ValueError(f"inputs need a shape (count, ...) of two axes or more, not {array.shape}")
    if array.dtype == np.uint8:
        return np.divide(array, 255, dtype=np.float32)
    low, high = array.min(), array.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("the inputs contain NaN or Inf")
    # Min-max scalers overshoot 1 by a rounding error.
    slack = 1e-6
    if low < -slack or high > 1 + slack:
        raise ValueError(
            f"the {array.dtype.name} inputs run from {low:g} to {high:g}; "
            "scale them to [0, 1], or store pixels from 0 to 255 as uint8"
        )
    return array.astype(np.float32).clip(0, 1)


def as_labels(array: np.ndarray) -> np.ndarray:
    """Convert to a vector of int32 class numbers."""
    check_real(array.dtype)
    if array.shape[1:] not in ((), (1,)):  # Keras stores CIFAR's labels as a column.
        raise ValueError(
            f"labels need the shape (count,), not {array.shape}; for one-hot labels, take argmax"
        )
    labels = array.ravel().astype(np.float64)
    valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == np.floor(labels))
    if not valid.all():
        index = valid.argmin()
        raise ValueError(
            f"the label at index {index} is {labels[index]:g}; "
            f"labels must be whole numbers from 0 to {MAX_CLASSES - 1}"
        )
    return labels.astype(np.int32)


CONVERTERS = (as_inputs, as_labels, as_inputs, as_labels)  # In the order of `Arrays`.
