"""A driven model as plain matrices, for tools that do not run JAX."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from ..._models.driven_ode import DrivenODE
from ..._nodes.contractive import Contractive
from ..._transforms.params import verify_params
from .atomic import atomic_write


def export_matrices(path: str | os.PathLike[str], model: DrivenODE) -> None:
    """Write a `DrivenODE` to `.npz` or `.mat` in the caller's units; the manual has the names."""
    if not isinstance(model, DrivenODE):
        raise TypeError(f"export_matrices takes a DrivenODE, got {type(model).__name__}.")
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".mat"):
        raise ValueError(f"{path}: the name must end in .npz or .mat")
    block, leak = model.block, model.leak
    numbers = {
        **model.matrices()._asdict(),
        **model.report()._asdict(),
        "x0": model.initial_state,
        "metric": model.metric,
        "leak": leak,
        "sample_time": model.sample_time,
        "substeps": block.num_steps,
        "min_slope": block.activation.min_slope,
    }
    if isinstance(block.weight, Contractive):
        # The declared δ is written only if the weights have it: a schedule may have ended looser.
        delta = (
            block.weight.constraint.delta * leak if verify_params(model) else model.report().rate
        )
        numbers |= {"certificate": block.weight.certificate * leak, "delta": delta}
    contents: dict[str, Any] = {
        name: np.asarray(value, np.float64) for name, value in numbers.items()
    }
    contents["activation"] = type(block.activation).__name__
    with atomic_write(path) as stream:
        if suffix == ".npz":
            np.savez(stream, **contents)
        else:
            scipy.io.savemat(stream, contents, oned_as="column")
