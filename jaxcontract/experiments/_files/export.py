"""A driven model as plain matrices, for tools that do not run JAX."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from ..._models.driven_ode import DrivenODE
from ..._networks.bounds import own_rate
from ..._nodes.network import parts_of
from .atomic import atomic_write


def export_matrices(path: str | os.PathLike[str], model: DrivenODE) -> None:
    """Write a `DrivenODE` to `.npz` or `.mat` in the caller's units; the manual has the names."""
    if not isinstance(model, DrivenODE):
        raise TypeError(f"export_matrices takes a DrivenODE, got {type(model).__name__}.")
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".mat"):
        raise ValueError(f"{path}: the name must end in .npz or .mat")
    field, leak = model.field, model.leak
    numbers = {
        **model.matrices()._asdict(),
        **model.report()._asdict(),
        "x0": model.initial_state,
        "sample_time": model.sample_time,
        "substeps": model.substeps,
        "min_slope": field.activation.min_slope,
    }
    weights, own = parts_of(field.network)
    if own is not None:
        # What the certificate proves, which is not the declared δ if a schedule ended looser.
        delta = own_rate(weights, own, field.constraint, may_search=False)[0] * leak
        numbers |= {"metric": own.metric, "scales": own.scales / leak**0.5, "delta": delta}
    contents: dict[str, Any] = {
        name: np.asarray(value, np.float64) for name, value in numbers.items()
    }
    contents["activation"] = type(field.activation).__name__
    with atomic_write(path) as stream:
        if suffix == ".npz":
            np.savez(stream, **contents)
        else:
            scipy.io.savemat(stream, contents, oned_as="column")
