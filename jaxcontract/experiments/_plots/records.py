"""A model's simulation beside the measured outputs."""

import os
from collections.abc import Sequence

import numpy as np

from .figure import drawing

_MOST_POINTS = 20_000


def plot_fit(
    measured: np.ndarray,
    simulated: np.ndarray,
    sample_time: float,
    names: Sequence[str],
    path: str | os.PathLike[str],
) -> None:
    """For each output, the two signals and their difference."""
    rows = np.arange(0, len(measured), -(-len(measured) // _MOST_POINTS))
    with drawing(path, (12, 2.8 * len(names))) as figure:
        panels = figure.subplots(len(names), 2, sharex=True, squeeze=False)
        for (left, right), name, y, model in zip(
            panels, names, measured.T, simulated.T, strict=True
        ):
            known = rows[~np.isnan(y[rows])]
            left.plot(sample_time * known, y[known], "k", linewidth=1.2, label="measured")
            left.plot(sample_time * rows, model[rows], "C1", linewidth=0.7, label="simulated")
            right.plot(sample_time * known, (y - model)[known], linewidth=0.7)
            left.set_ylabel(name, parse_math=False)
            right.set_ylabel("measured - simulated")
        panels[0, 0].legend(loc="upper right")
        figure.supxlabel("time")
