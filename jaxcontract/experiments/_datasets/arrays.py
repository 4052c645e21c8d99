"""The four arrays of a data set: their checks, and the `.npz` and IDX files that hold them."""

import math
import os
import re
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._files.reading import (
    Header,
    check_real,
    naming,
    npy_header,
    npz_array,
    npz_headers,
    open_unpacked,
)

MAX_VALUES = 2**30  # In one array: 4 GiB as float32, and 7 times CIFAR-10's training images.
MAX_CLASSES = 10_000  # The largest label sizes the output layer.

# Training inputs, training labels, test inputs, test labels.
Arrays = list[np.ndarray]
KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
_IDX_NAMES = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def check_size(shape: tuple[int, ...]) -> None:
    """Refuse an array that is empty or too large to hold, from its shape alone."""
    if not shape or min(shape) <= 0:
        raise ValueError(f"holds no examples (its shape is {shape})")
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"its shape {shape} is past the limit of {MAX_VALUES:,} values")


def as_unit(inputs: Any) -> Any:
    """Pixels as float32 in [0, 1]. Floats are there already."""
    return inputs.astype(np.float32) / np.float32(255) if inputs.dtype == np.uint8 else inputs


def is_in_unit_range(inputs: np.ndarray, slack: float = 0.0) -> bool:
    return inputs.dtype == np.uint8 or bool(inputs.min() >= -slack and inputs.max() <= 1 + slack)


def as_inputs(array: np.ndarray) -> np.ndarray:
    """Pixels as uint8 or as float32 in [0, 1], and raw features as floats with all their digits."""
    check_real(array.dtype)
    if array.ndim < 2:
        raise ValueError(f"inputs need a shape (count, ...) of two axes or more, not {array.shape}")
    if array.dtype == np.uint8:
        return array
    if not np.isfinite([array.min(), array.max()]).all():
        raise ValueError("the inputs contain NaN or Inf")
    # Min-max scalers overshoot 1 by a rounding error.
    if is_in_unit_range(array, slack=1e-6):
        return array.astype(np.float32).clip(0, 1)
    return array.astype(np.result_type(array, np.float32).type, copy=False)


def as_labels(array: np.ndarray) -> np.ndarray:
    """Convert to a vector of int32 class numbers, or of names."""
    if array.dtype.kind != "U":
        check_real(array.dtype)
    if array.shape[1:] not in ((), (1,)):  # Keras stores CIFAR's labels as a column.
        raise ValueError(
            f"labels need the shape (count,), not {array.shape}; for one-hot labels, take argmax"
        )
    if array.dtype.kind == "U":
        return array.ravel()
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


def _read_named(path: Path, headers: dict[str, Header], usual: str, convert: Any = None) -> Any:
    role, _, split = usual.partition("_")
    words = "x|images|inputs|data|features" if role == "x" else "y|labels?|targets?"
    pattern = f"(({words})_?{split}|{split}_?({words}))"
    name = _find(path, headers, pattern, f"array named like {usual}")
    with naming(f"{path}, array {name}"):
        if role == "x" or headers[name].dtype.kind != "U":
            check_real(headers[name].dtype)
        check_size(headers[name].shape)
        array = npz_array(path, name)
        return convert(array) if convert else array


def _has(split: str, headers: dict[str, Header]) -> bool:
    return any(split in name.lower() for name in headers)


def read_npz_data(path: Path) -> Arrays:
    """Read the arrays of a data set, and no others: four, or two if it has no test set."""
    with naming(path):
        headers = npz_headers(path)
    names: tuple[str, ...] = KERAS_NAMES[:2] if _has("train", headers) else ("x", "y")
    names = KERAS_NAMES if _has("test", headers) else names
    return [_read_named(path, headers, *pair) for pair in zip(names, CONVERTERS, strict=False)]


def read_inputs(path: Path) -> np.ndarray:
    """An `.npy` file, the only array of an `.npz` file, or its `x_test` or `x`."""
    with naming(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as stream:
                _check_inputs(npy_header(stream, path.stat().st_size))
                return np.lib.format.read_array(stream)
        if len(headers := npz_headers(path)) == 1:
            _check_inputs(*headers.values())
            return npz_array(path, *headers)
    return _read_named(path, headers, "x_test" if _has("test", headers) else "x")


def _check_inputs(header: Header) -> None:
    check_real(header.dtype)
    check_size(header.shape)


def read_idx_folder(folder: Path) -> Arrays:
    """Read the four IDX files of a data set such as MNIST."""
    names = [path.name for path in folder.glob("[!.]*") if path.is_file()]
    arrays = []
    for usual, convert in zip(_IDX_NAMES, CONVERTERS, strict=True):
        stem = usual.replace("-", "[-_]").replace("t10k", "(t10k|test)")
        # One file for each prefix: torchvision keeps a packed and an unpacked copy of each.
        pattern = rf"(.*){stem}([-._]idx\d?([-._]ubyte)?)?(\.gz)?"
        path = folder / _find(folder, names, pattern, f"IDX file named like {usual}-idx*-ubyte")
        with naming(path), open_unpacked(path) as stream:
            arrays.append(convert(_read_idx(stream)))
    return arrays


def _find(source: Path, names: Collection[str], pattern: str, wanted: str) -> str:
    """Find the one name that matches. Names that agree in the pattern's first group are copies."""
    matches = (re.fullmatch(pattern, name, re.I) for name in sorted(names, reverse=True))
    found = {match[1]: match[0] for match in matches if match}
    if not found:
        raise ValueError(f"{source}: found no {wanted} among {sorted(names)[:20]}")
    if len(found) > 1:
        listing = ", ".join(sorted(found.values()))
        raise ValueError(f"{source}: holds several data sets ({listing}); keep one {wanted}")
    return found.popitem()[1]


def _read_idx(stream: BinaryIO) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", stream.read(4))
    if zero or code not in _IDX_DTYPES:
        raise ValueError("not an IDX file: it does not start with an IDX header")
    header = Header(struct.unpack(f">{rank}I", stream.read(4 * rank)), np.dtype(_IDX_DTYPES[code]))
    check_size(header.shape)
    start = stream.tell()
    header.check_length(stream.seek(0, os.SEEK_END) - start)  # At the end, gzip tests its checksum.
    stream.seek(start)
    return np.frombuffer(stream.read(), header.dtype).reshape(header.shape)
