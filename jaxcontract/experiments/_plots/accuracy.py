"""Accuracy against attack size."""

import os

from .figure import drawing

NORM_NAMES = {"linf": "ℓ∞", "l2": "ℓ₂"}
METHOD_NAMES = {"fgsm": "FGSM", "pgd": "PGD", "certified": "proved"}


def plot_accuracy(tables: dict[str, dict[str, list[float]]], path: str | os.PathLike[str]) -> None:
    """Draw the result of `evaluate`, in the format that the name's suffix gives."""
    with drawing(path, (9, 3.6)) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (norm, table) in zip(panels, tables.items(), strict=True):
            for color, (method, name) in enumerate(METHOD_NAMES.items()):
                if method in table:
                    axes.plot(table["size"], table[method], "o-", color=f"C{color}", label=name)
            axes.set(xlabel=f"attack size in {NORM_NAMES[norm]}", ylabel="accuracy (%)")
            axes.set_ylim(-2, 102)
            axes.grid(alpha=0.3)
            axes.legend()
