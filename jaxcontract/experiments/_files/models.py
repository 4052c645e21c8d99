"""Saved models: one `.npz` with the arrays and a JSON description. Nothing in it is executed."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._checks import check_finite, recheck
from ..._constraint import Contraction
from ..._kernels.convolution import Convolution
from ..._models.activations import (
    ELU,
    Activation,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SmoothLeakyReLU,
    Softplus,
    Tanh,
)
from ..._models.classifier import Classifier
from ..._models.conv_ode import ConvODE
from ..._models.couplings import Couplings
from ..._models.driven_ode import DrivenODE
from ..._models.fixed_layers import Centre, Flatten
from ..._models.fixed_steps import RK4
from ..._models.mlp_block import MLPBlock
from ..._models.mlp_field import MLPField
from ..._models.neural_ode import NeuralODE
from ..._models.patches import Downsample, PatchODE
from ..._models.potential_ode import PotentialODE
from ..._models.survey import check_nodes_fit, check_parts
from ..._networks.constraint import MLPContraction
from ..._networks.inequality import Certificate
from ..._networks.system import Units, Weights
from ..._nodes.capped_kernel import CappedKernel
from ..._nodes.contractive import Contractive
from ..._nodes.contractive_kernel import ContractiveKernel
from ..._nodes.network import ContractiveNetwork
from ..._nodes.norm_capped import NormCapped
from .atomic import atomic_write
from .migrations import MIGRATIONS
from .reading import naming, npz_array, npz_headers

FORMAT_VERSION = 2
MODEL_FILE = "model.npz"
_DESCRIPTION = "jaxcontract"
_MAX_BYTES = 2**33
_MAX_COMPRESSION = 100  # trained weights hardly compress at all

# These tags and their fields' names are the format. A field that a file lacks has its default.
_CLASSES: dict[str, Any] = {
    "CappedKernel": CappedKernel,
    "Centre": Centre,
    "Certificate": Certificate,
    "Classifier": Classifier,
    "Contraction": Contraction,
    "Contractive": Contractive,
    "ContractiveKernel": ContractiveKernel,
    "ContractiveNetwork": ContractiveNetwork,
    "ConvODE": ConvODE,
    "Convolution": Convolution,
    "Couplings": Couplings,
    "Downsample": Downsample,
    "DrivenODE": DrivenODE,
    "Dropout": eqx.nn.Dropout,
    "ELU": ELU,
    "Flatten": Flatten,
    "Identity": eqx.nn.Identity,
    "LeakyReLU": LeakyReLU,
    "Linear": eqx.nn.Linear,
    "MLPBlock": MLPBlock,
    "MLPContraction": MLPContraction,
    "MLPField": MLPField,
    "NeuralODE": NeuralODE,
    "NormCapped": NormCapped,
    "PatchODE": PatchODE,
    "PotentialODE": PotentialODE,
    "RK4": RK4,
    "ReLU": ReLU,
    "Sequential": eqx.nn.Sequential,
    "Sigmoid": Sigmoid,
    "SmoothLeakyReLU": SmoothLeakyReLU,
    "Softplus": Softplus,
    "Tanh": Tanh,
    "Units": Units,
    "Weights": Weights,
}
_TAGS = {cls: tag for tag, cls in _CLASSES.items()}
_FROM_DIFFRAX = (diffrax.AbstractSolver, diffrax.AbstractAdjoint)


def _describe(value: Any, arrays: dict[str, Any]) -> Any:
    name = type(value).__name__
    if eqx.is_array(value):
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
    if type(value) in _TAGS:
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: _describe(getattr(value, name), arrays) for name in names}
        return {"class": _TAGS[type(value)], "fields": fields}
    if isinstance(value, _FROM_DIFFRAX) and _is_stock(value):
        return {"solver": name}
    hint = "its function is code" if isinstance(value, Activation) else "it is not of this library"
    raise TypeError(f"Cannot save a {name}: {hint}. Use Orbax or Equinox to save its arrays.")


def _is_stock(value: Any) -> bool:
    try:
        return bool(eqx.tree_equal(value, getattr(diffrax, type(value).__name__)()))
    except (AttributeError, TypeError):
        return False


def _read_array(source: Path, key: str) -> jax.Array:
    array = npz_array(source, key)
    if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype) and array.dtype.kind == "f":
        raise ValueError(
            "holds float64 weights, and rounding them could void the proof; set JAX_ENABLE_X64=1"
        )
    return jnp.asarray(array)


def _build(description: Any, read: Callable[[str], jax.Array], version: int) -> Any:
    build = functools.partial(_build, read=read, version=version)
    match description:
        case {"array": key}:
            return read(key)
        case {"tuple": items}:
            return tuple(map(build, items))
        case {"list": items}:
            return list(map(build, items))
        case {"dict": items}:
            return {key: build(item) for key, item in items.items()}
        case {"solver": name} if issubclass(getattr(diffrax, name), _FROM_DIFFRAX):
            return getattr(diffrax, name)()
        case {"class": tag, "fields": described}:
            fields = build({"dict": described})
            for old in range(version, FORMAT_VERSION):
                fields = MIGRATIONS[old].get(tag, dict)(fields)
            return _instance(_CLASSES[tag], fields)
        case None | bool() | int() | float() | str():
            return description
    raise TypeError(f"unknown entry {description!r}")


def _instance(cls: Any, fields: dict[str, Any]) -> Any:
    """A model's constructor draws new weights, so set the fields and run its checks instead."""
    if not issubclass(cls, eqx.Module):
        return cls(**fields)
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = fields.pop(field.name) if field.name in fields else getattr(cls, field.name)
        object.__setattr__(
            instance, field.name, field.metadata.get("converter", lambda x: x)(value)
        )
    if fields:
        raise TypeError(f"{cls.__name__} has no field {', '.join(fields)}")
    recheck(instance)
    return instance


def _check(model: Any) -> None:
    """`save` and `load` refuse the same models, so whatever is saved opens."""
    check_finite(model)
    check_parts(model)
    check_nodes_fit(model)


def model_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path if path.suffix == ".npz" and not path.is_dir() else path / MODEL_FILE


def check_free(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite a model, or could not write."""
    if (folder / MODEL_FILE).exists():
        raise FileExistsError(f"{folder} holds a model already, and training would overwrite it.")
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise NotADirectoryError(f"{folder} cannot be a folder: a file is in its way.")


def is_model_file(path: Path) -> bool:
    with naming(path):
        return path.suffix == ".npz" and _DESCRIPTION in npz_headers(path)


def save(path: str | os.PathLike[str], model: Any, *, overwrite: bool = False) -> Path:
    """Save a model with its constraints, atomically, and return the file's path.

    Args:
        path: A folder, in which `model.npz` is written, or an `.npz` file.
        model: One of the library's models or nodes, an `eqx.nn.Sequential` of blocks and linear
            layers, or a dict, list or tuple of them and of arrays.
        overwrite: Whether to replace a file that exists.
    """
    _check(model)
    arrays: dict[str, Any] = {}
    text = json.dumps({"format": FORMAT_VERSION, "model": _describe(model, arrays)})
    target, arrays[_DESCRIPTION] = model_path(path), np.frombuffer(text.encode(), np.uint8)
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists already. Pass overwrite=True to replace it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as stream:
        np.savez(stream, **arrays)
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
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values())
        if size > (limit := min(_MAX_BYTES, 2**26 + _MAX_COMPRESSION * source.stat().st_size)):
            raise ValueError(f"claims {size:,} bytes, past the limit of {limit:,} for this file")
        try:
            content = json.loads(npz_array(source, _DESCRIPTION).tobytes())
            if (version := content["format"]) > FORMAT_VERSION:
                raise ValueError(
                    f"has format {version}, and this version reads up to {FORMAT_VERSION}; "
                    "upgrade jaxcontract"
                )
            read = functools.cache(functools.partial(_read_array, source))
            _check(model := _build(content["model"], read, version))
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"its description is damaged ({error!r})") from error
        return model
