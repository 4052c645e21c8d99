"""Saved models: one `.npz` with the arrays and a JSON description. Nothing in it is executed."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._constraint import Contraction
from ..._models.activations import Activation, LeakyReLU, ReLU, SmoothLeakyReLU, Tanh
from ..._models.classifier import Classifier
from ..._models.driven_ode import DrivenODE
from ..._models.neural_ode import NeuralODE
from ..._models.potential_ode import PotentialODE
from ..._nodes import Contractive, NormCapped
from .atomic import atomic_write
from .reading import naming, npz_headers

FORMAT_VERSION = 1
MODEL_FILE = "model.npz"
_DESCRIPTION = "jaxcontract"
_MAX_BYTES = 2**33

# These names and those of their fields are part of the format.
_CHECKED = {
    cls.__name__: cls
    for cls in (Contraction, Contractive, NormCapped, LeakyReLU, ReLU, SmoothLeakyReLU, Tanh)
}
_MODELS = {cls.__name__: cls for cls in (Classifier, DrivenODE, NeuralODE, PotentialODE)}


def _describe(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    name = type(value).__name__
    if eqx.is_array(value):
        if not np.all(np.isfinite(value)):
            raise ValueError("The model contains NaN or Inf, so it was not saved.")
        if value.dtype.kind not in "biuf":
            raise TypeError(f"An array of dtype {value.dtype} cannot be saved.")
        arrays[key := f"array_{len(arrays)}"] = np.asarray(value)
        return {"array": key}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        return {name: [_describe(item, arrays) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item, arrays) for key, item in value.items()}}
    if (_CHECKED | _MODELS).get(name) is type(value):
        fields = {
            f.name: _describe(getattr(value, f.name), arrays) for f in dataclasses.fields(value)
        }
        return {"class": name, "fields": fields}
    if isinstance(value, diffrax.AbstractSolver) and _is_stock_solver(value):
        return {"solver": name}
    hint = "its function is code" if isinstance(value, Activation) else "it is not of this library"
    raise TypeError(f"Cannot save a {name}: {hint}. Use Orbax or Equinox to save its arrays.")


def _is_stock_solver(solver: diffrax.AbstractSolver) -> bool:
    try:
        return bool(eqx.tree_equal(solver, getattr(diffrax, type(solver).__name__)()))
    except (AttributeError, TypeError):
        return False


def _build(description: Any, arrays: Any) -> Any:
    match description:
        case {"array": key}:
            array = arrays[key]
            if (
                array.dtype != jax.dtypes.canonicalize_dtype(array.dtype)
                and array.dtype.kind == "f"
            ):
                raise ValueError(
                    "holds float64 weights, and rounding them could void the proof; "
                    "set JAX_ENABLE_X64=1"
                )
            return jnp.asarray(array)
        case {"tuple": items}:
            return tuple(_build(item, arrays) for item in items)
        case {"list": items}:
            return [_build(item, arrays) for item in items]
        case {"dict": items}:
            return {key: _build(item, arrays) for key, item in items.items()}
        case {"solver": name} if issubclass(getattr(diffrax, name), diffrax.AbstractSolver):
            return getattr(diffrax, name)()
        case {"class": name, "fields": fields} if name in _CHECKED:
            return _CHECKED[name](**_build({"dict": fields}, arrays))
        case {"class": name, "fields": fields}:
            return _build_model(_MODELS[name], _build({"dict": fields}, arrays))
        case None | bool() | int() | float() | str():
            return description
    raise TypeError(f"unknown entry {description!r}")


def _build_model(cls: Any, fields: dict[str, Any]) -> Any:
    """A model's constructor draws new weights, so set the fields and run its checks instead."""
    model = object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(model, field.name, fields[field.name])
    if hasattr(cls, "__check_init__"):
        cls.__check_init__(model)
    return model


def model_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path if path.suffix == ".npz" and not path.is_dir() else path / MODEL_FILE


def is_model_file(path: Path) -> bool:
    with naming(path):
        return path.suffix == ".npz" and _DESCRIPTION in npz_headers(path)


def save(path: str | os.PathLike[str], model: Any, *, overwrite: bool = False) -> Path:
    """Save a model with its constraints, atomically, and return the file's path.

    Args:
        path: A folder, in which `model.npz` is written, or an `.npz` file.
        model: One of the library's models or nodes, or a dict, list or tuple of them and of arrays.
        overwrite: Whether to replace a file that exists.
    """
    target, arrays = model_path(path), {}  # type: ignore[var-annotated]
    text = json.dumps({"format": FORMAT_VERSION, "model": _describe(model, arrays)})
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists already. Pass overwrite=True to replace it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as stream:
        np.savez(
            stream,
            allow_pickle=False,
            **arrays,
            **{_DESCRIPTION: np.frombuffer(text.encode(), np.uint8)},
        )
    return target


def load(path: str | os.PathLike[str]) -> Any:
    """Load what `save` or `jaxcontract train` wrote. No template is needed.

    Raises:
        ValueError: If the file is damaged, is not a model, or is from a newer version.
    """
    source = model_path(path)
    if not source.is_file():
        raise FileNotFoundError(f"{source}: no such model file")
    with naming(source):
        headers = npz_headers(source)
        if _DESCRIPTION not in headers:
            raise ValueError("not a jaxcontract model")
        if (
            sum(np.prod(shape, dtype=float) * dtype.itemsize for shape, dtype in headers.values())
            > _MAX_BYTES
        ):
            raise ValueError(f"holds more than the limit of {_MAX_BYTES // 2**30} GiB")
        with np.load(source, allow_pickle=False) as arrays:
            try:
                content = json.loads(arrays[_DESCRIPTION].tobytes())
                if content["format"] > FORMAT_VERSION:
                    raise ValueError(
                        f"has format {content['format']}, and this version reads up to "
                        f"{FORMAT_VERSION}; upgrade jaxcontract"
                    )
                return _build(content["model"], arrays)
            except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
                raise ValueError(f"its description is damaged ({error!r})") from error
