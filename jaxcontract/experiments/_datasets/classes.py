"""Classes by name, and a test set that has its share of each."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from .arrays import MAX_CLASSES

_HELD_OUT = 5  # one in so many of each class


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """The different ones, by their values if all are numbers."""
    ordered = sorted(map(str, set(names)))
    if len(ordered) > MAX_CLASSES:
        raise ValueError(f"has {len(ordered):,} classes, past the limit of {MAX_CLASSES:,}")
    with contextlib.suppress(ValueError):
        ordered = sorted(ordered, key=float)
    return tuple(ordered)


def numbered(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := set(labels) - numbers.keys():
        raise ValueError(
            f"the class {str(min(unknown))!r} is none of those in training: {list(classes[:20])}"
        )
    return np.array([numbers[label] for label in labels], np.int32)


def held_out(labels: np.ndarray, seed: int) -> np.ndarray:
    """Which examples are for testing. A class of one stays in training."""
    # Unlike `default_rng`, `RandomState` gives the same stream in every NumPy version.
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    is_held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        is_held[members[: max(round(len(members) / _HELD_OUT), len(members) > 1)]] = True
    if not is_held.any():
        raise ValueError("no class has a second example to test on")
    return is_held
