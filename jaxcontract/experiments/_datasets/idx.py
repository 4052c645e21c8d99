"""Folders of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from .._files.reading import naming
from .examples import CONVERTERS, Arrays, check_size

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

# The usual name of each file, and its other spellings.
_FILES = {
    "train-images-idx3-ubyte": "train[-_]images",
    "train-labels-idx1-ubyte": "train[-_]labels",
    "t10k-images-idx3-ubyte": "(?:t10k|test)[-_]images",
    "t10k-labels-idx1-ubyte": "(?:t10k|test)[-_]labels",
}


def read_idx_folder(folder: Path) -> Arrays:
    """Read the four files of a data set."""
    paths = [_find(folder, usual, stem) for usual, stem in _FILES.items()]
    arrays = []
    for path, convert in zip(paths, CONVERTERS, strict=True):
        with naming(path), path.open("rb") as stream:
            # Browsers unpack a download and keep its ".gz", so the name does not tell.
            packed = stream.peek(2).startswith(b"\x1f\x8b")
            arrays.append(convert(_read_idx(gzip.GzipFile(fileobj=stream) if packed else stream)))
    return arrays


def _find(folder: Path, usual: str, stem: str) -> Path:
    pattern = re.compile(rf"(?!\.)(.*){stem}(?:[-._]idx\d?(?:[-._]ubyte)?)?(?:\.gz)?", re.I)
    # One file for each prefix: torchvision keeps a packed and an unpacked copy of each.
    found = {
        match[1]: path
        for path in sorted(folder.iterdir(), reverse=True)
        if (match := pattern.fullmatch(path.name)) and path.is_file()
    }
    if not found:
        raise ValueError(f"{folder}: found no IDX file named like {usual} or {usual}.gz")
    if len(found) > 1:
        names = ", ".join(sorted(path.name for path in found.values()))
        raise ValueError(f"{folder}: holds several data sets ({names}); give each its own folder")
    return found.popitem()[1]


def _read_idx(stream: BufferedIOBase) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", _take(stream, 4))
    if zero or code not in _DTYPES:
        raise ValueError("not an IDX file: it does not start with an IDX header")
    shape = struct.unpack(f">{rank}I", _take(stream, 4 * rank))
    check_size(shape)
    dtype = np.dtype(_DTYPES[code])
    data = _take(stream, math.prod(shape) * dtype.itemsize)
    if stream.read(1):  # Reading to the end also makes gzip verify its checksum.
        raise ValueError(f"holds more data than the shape {shape} in its header")
    return np.frombuffer(data, dtype).reshape(shape)


def _take(stream: BufferedIOBase, count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise ValueError(f"truncated: expected {count:,} more bytes and found {len(data):,}")
    return data
