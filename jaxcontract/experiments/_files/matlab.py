"""The variables of a MAT-file."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import scipy.io
from scipy.io.matlab import MatReadError, matfile_version, varmats_from_mat, whosmat


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (MatReadError, LookupError, TypeError, UnboundLocalError, ZeroDivisionError) as error:
        raise ValueError(f"truncated, damaged or not a MAT-file ({error})") from error


def _listed(stream: BinaryIO) -> list[tuple]:
    try:
        return whosmat(stream)
    except TypeError:  # A class object has no shape.
        return [("<class object>", (), "object")]


class MatFile:
    """`shapes` is known before any variable is read."""

    def __init__(self, stream: BinaryIO):
        with _reporting_damage():
            # Version 4 has no class objects, and the data of one has no name.
            parts = varmats_from_mat(stream) if matfile_version(stream)[0] else [("all", stream)]
            listed = [row for key, part in parts if key for row in _listed(part)]
        self.shapes = {name: shape for name, shape, _ in listed}
        self._stream, self._kinds = stream, {name: kind for name, _, kind in listed}

    def read(self, name: str) -> Any:
        if (kind := self._kinds[name]) in (
            "cell",
            "char",
            "function",
            "object",
            "opaque",
            "struct",
        ):
            raise ValueError(f"{name} is a MATLAB {kind}; save the matrix as its own variable")
        with _reporting_damage():
            array = scipy.io.loadmat(self._stream, variable_names=[name], spmatrix=False)[name]
        # MATLAB stores whole numbers in the smallest integer type, whatever their class.
        return array.astype(np.float32) if kind == "single" and np.isrealobj(array) else array
