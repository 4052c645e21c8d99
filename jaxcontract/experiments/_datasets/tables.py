"""Data sets as delimited text, with a column of labels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._files.columns import read_examples
from .._files.reading import naming
from .classes import held_out, in_order, numbered
from .dataset import Dataset, split

_FEW = 10  # up to so many rows may count up, or each have their own class, by chance


def read_table(
    path: Path, label: str, ignore: Sequence[str], test: str | os.PathLike[str] | None, seed: int
) -> Dataset:
    features, inputs, texts = read_examples(path, label=label, ignore=ignore)
    with naming(path):
        _check_columns(features, inputs, label, texts)
        labels = numbered(texts, classes := in_order(texts))
        if test is None:
            arrays = split(inputs, labels, held_out(labels, seed))
            return Dataset._make([path.stem, *arrays, classes, features])
    _, tested, texts = read_examples(Path(test).expanduser(), features, label=label)
    with naming(test):
        return Dataset(
            path.stem, inputs, labels, tested, numbered(texts, classes), classes, features
        )


def _check_columns(features: Sequence[str], inputs: np.ndarray, label: str, texts: list) -> None:
    if len(texts) <= _FEW:
        return
    if len(set(texts)) > len(texts) / 2:
        raise ValueError(
            f"column {label!r} has {len(set(texts)):,} different values in {len(texts):,} rows, so "
            "it holds no classes"
        )
    # In a table that is sorted by class, this column would give the answer away.
    for name, column in zip(features, inputs.T, strict=True):
        if column[0] in (0, 1) and np.all(np.diff(column) == 1):
            raise ValueError(f"column {name!r} only counts the rows; leave it out with --ignore")
