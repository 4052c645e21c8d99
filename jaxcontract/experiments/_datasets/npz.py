"""Data sets stored as four arrays of an `.npz` file."""

import re
from collections.abc import Iterable
from pathlib import Path

from .._files.reading import check_real, naming, npz_array, npz_headers
from .examples import CONVERTERS, Arrays, check_size

KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
_SPELLINGS = {"x": "x|images|inputs|data|features", "y": "y|labels|targets"}


def read_npz_data(path: Path) -> Arrays:
    """Read the four arrays of a data set, and no others."""
    with naming(path):
        headers = npz_headers(path)
        names = [_find(headers, usual) for usual in KERAS_NAMES]
    arrays = []
    for name, convert in zip(names, CONVERTERS, strict=True):
        with naming(f"{path}, array {name}"):
            check_real(headers[name].dtype)
            check_size(headers[name].shape)
            arrays.append(convert(npz_array(path, name)))
    return arrays


def _find(names: Iterable[str], usual: str) -> str:
    role, split = usual.split("_")
    words = _SPELLINGS[role]
    pattern = re.compile(f"({words})_?{split}|{split}_?({words})", re.I)
    found = [name for name in names if pattern.fullmatch(name)]
    if len(found) != 1:
        raise ValueError(
            f"needs one array named like {usual} and has {len(found)}; its arrays are "
            f"{list(names)}. Save them as {', '.join(KERAS_NAMES)}"
        )
    return found[0]
