"""A figure that is saved whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._extras import require
from .._files.atomic import atomic_write


@contextlib.contextmanager
def drawing(path: str | os.PathLike[str], inches: tuple[float, float]) -> Iterator[Any]:
    """The name's suffix gives the format."""
    figure = require("matplotlib.figure", "experiments").Figure(inches, layout="constrained")
    yield figure
    with atomic_write(path) as stream:
        figure.savefig(stream, format=Path(path).suffix[1:] or "png", dpi=120)
