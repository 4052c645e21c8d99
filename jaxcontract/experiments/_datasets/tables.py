"""Data sets as delimited text, with a column of labels."""

import os
import unicodedata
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
        _check_spellings(label, classes := in_order(texts))
        labels = numbered(texts, classes)
        if test is None:
            arrays = split(inputs, labels, held_out(labels, seed))
            return Dataset._make([path.stem, *arrays, classes, features])
    _, tested, texts = read_examples(Path(test).expanduser(), features, label=label)
    with naming(test):
        return Dataset(
            path.stem, inputs, labels, tested, numbered(texts, classes), classes, features
        )


def _check_spellings(label: str, classes: Sequence[str]) -> None:
    """A slip of the hand would make a class of its own. Single letters may well differ in case."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
        if (other := seen.setdefault(plain if name[1:] or name.isdigit() else name, name)) != name:
            raise ValueError(
                f"column {label!r} has the classes {other!r} and {name!r}; spell them alike if "
                "they are one, or further apart if they are two"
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
