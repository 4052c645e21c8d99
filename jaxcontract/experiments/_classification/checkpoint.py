"""The state of an unfinished run, from which it continues to the same result."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from ..._transforms.keep_contractive import KeepContractiveState
from .._datasets.arrays import as_unit
from .._datasets.dataset import Dataset
from .._files.models import load, save

CHECKPOINT_FILE = "checkpoint.npz"


def describe_run(recipe: Any, data: Dataset, seed: int, start: Any = None) -> dict[str, Any]:
    """All that decides a run's result."""
    checksum = 0
    for part in np.array_split(data.train_inputs, 1 + data.train_inputs.size // 2**22):
        checksum = zlib.crc32(np.ascontiguousarray(as_unit(part)).ravel().data, checksum)
    checksum = zlib.crc32(np.ascontiguousarray(data.train_labels).data, checksum)
    for weight in jax.tree.leaves(start):
        checksum = zlib.crc32(np.asarray(weight).tobytes(), checksum)
    settings = {
        field.name: repr(getattr(recipe, field.name)) for field in dataclasses.fields(recipe)
    }
    return settings | {"seed": seed, "data checksum": checksum}


def write_checkpoint(folder: Path, run: dict[str, Any], losses: list[float], state: Any) -> None:
    content = {"run": run, "losses": losses, "state": jax.tree.leaves(state)}
    save(folder / CHECKPOINT_FILE, content, overwrite=True)


def _from_format_1(old: list, fresh: tuple, optimizer: optax.GradientTransformation) -> tuple:
    """Then the model and Adam's two moments each began with `input_mean`, as a parameter."""
    size = len(jax.tree.leaves(fresh[0]))
    kept = [leaf for i, leaf in enumerate(old) if i not in (0, size + 2, 2 * size + 3)]
    model = jax.tree.unflatten(jax.tree.structure(fresh[0]), kept[:size])
    # The counts of steps carry over. The constraint's memories start again from these weights.
    leaves, structure = jax.tree.flatten((model, optimizer.init(model)))
    count = 3 * size + 2 + 2 * isinstance(fresh[1][-1], KeepContractiveState)
    return jax.tree.unflatten(structure, kept[:count] + leaves[count:])


def read_checkpoint(
    folder: Path, run: dict[str, Any], state: Any, optimizer: optax.GradientTransformation
) -> tuple[list[float], Any]:
    """The losses of the finished epochs and the state after them, or `[]` and `state`."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return [], state
    content = load(path)
    changed = [
        f"{name} {old}, now {run.get(name)}"
        for name, old in content["run"].items()
        if old != run.get(name)
    ]
    if changed:
        raise ValueError(
            f"{path} is from a run with other settings ({'; '.join(changed)}). Repeat its settings "
            "to continue it, or choose another folder."
        )
    if "leaves" in content:
        return content["losses"], _from_format_1(content["leaves"], state, optimizer)
    return content["losses"], jax.tree.unflatten(jax.tree.structure(state), content["state"])
