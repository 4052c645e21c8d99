"""Checks of arguments, shared by the entry points."""

import inspect
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

MAX_SIZE = 8192  # a solver holds about 100 matrices of this size: 27 GB in float32


class FinalIfConcrete(eqx.Module):
    """Only abstract classes can be subclassed: an override would inherit another model's proof."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__bases__:
            is_abstract = inspect.isabstract(base) or getattr(base, "__abstractvars__", None)
            if FinalIfConcrete in base.__mro__[1:] and not is_abstract:
                raise TypeError(
                    f"{base.__name__} is final, since its proof would not hold for a subclass. "
                    "Subclass jaxcontract.AbstractBlock or AbstractNode, and hold it as a field."
                )


def recheck(module: eqx.Module) -> None:
    """Run the checks that Equinox runs after `__init__`, which editing and loading bypass."""
    for cls in type(module).__mro__:
        if "__check_init__" in vars(cls):
            vars(cls)["__check_init__"](module)


def as_number(value: Any, name: str) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python number, not a traced value.")
    if isinstance(value, str | bool) or not hasattr(value, "__float__") or np.ndim(value) != 0:
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def as_positive(value: Any, name: str) -> float:
    if (number := as_number(value, name)) <= 0:
        raise ValueError(f"{name} must be positive, got {value}.")
    return number


def as_count(value: Any, name: str, limit: float = math.inf) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    if value > limit:
        raise ValueError(f"{name} is {value:,}, and the limit is {limit:,}.")
    return operator.index(value)


def check_finite(tree: Any) -> None:
    """On the host, for every array of a model."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                "This runs on the host, so it cannot be called under jit, vmap or grad."
            )
        if eqx.is_inexact_array(leaf) and not np.all(np.isfinite(leaf)):
            raise ValueError(f"params{jax.tree_util.keystr(path)} contains NaN or Inf.")


def check_precision(array: Any, name: str) -> None:
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{name} has dtype {array.dtype}, but a proof needs real float32 or float64. Keep this "
            "weight in float32, and cast a copy if the forward pass runs in half precision."
        )


def check_matrix(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"{name} is empty or not a matrix: it has shape {shape}.")
    if min(shape[-2:]) > MAX_SIZE:
        raise ValueError(f"{name} has {shape[-2]} rows, and the limit is {MAX_SIZE}.")


def check_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{name} must be square in its last two axes, got shape {shape}.")
    check_matrix(shape, name)


def check_stack(shape: tuple[int, ...], name: str, stacked: bool) -> None:
    if len(shape) > 2 and not stacked:
        raise ValueError(
            f"{name} has shape {shape}, not that of one matrix. If its leading axes are separate "
            "layers, pass stacked=True. A convolution's kernel is no such stack: see Kernel."
        )


def check_layout(layout: Any) -> None:
    if layout not in ("A@x", "x@A"):
        raise ValueError(
            f"layout must be 'A@x' (Equinox) or 'x@A' (Flax), got {layout!r}. It has no default, "
            "because the condition changes when the weight is transposed."
        )


def as_matrices(value: ArrayLike, name: str = "matrix") -> Array:
    """Square matrices of float32 or float64, with any leading axes. Integers are converted."""
    check_square(np.shape(value), name)
    matrix = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if not jnp.issubdtype(matrix.dtype, jnp.inexact):
        matrix = matrix.astype(float)
    check_precision(matrix, name)
    return matrix


def check_certificate(shape: tuple[int, ...], matrix_shape: tuple[int, ...]) -> None:
    if shape != matrix_shape[:-1]:
        raise ValueError(
            f"A matrix of shape {matrix_shape} needs a certificate of shape {matrix_shape[:-1]}, "
            f"got {shape}."
        )
