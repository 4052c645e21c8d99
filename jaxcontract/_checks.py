"""Checks of arguments, shared by the entry points."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

MAX_SIZE = 8192  # a solver holds about 100 matrices of this size: 27 GB in float32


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


def as_count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return operator.index(value)


def is_diagonal(perturbation: str) -> bool:
    if perturbation not in ("full", "diagonal"):
        raise ValueError(f"perturbation must be 'full' or 'diagonal', got {perturbation!r}.")
    return perturbation == "diagonal"


def check_precision(array: Any, name: str) -> None:
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{name} has dtype {array.dtype}, but a proof needs real float32 or float64. Keep this "
            "weight in float32, and cast a copy if the forward pass runs in half precision."
        )


def check_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{name} must be square in its last two axes, got shape {shape}.")
    if 0 in shape:
        raise ValueError(f"{name} is empty: it has shape {shape}.")
    if shape[-1] > MAX_SIZE:
        raise ValueError(f"{name} has {shape[-1]} rows, and the limit is {MAX_SIZE}.")


def check_stack(shape: tuple[int, ...], name: str, stacked: bool) -> None:
    if len(shape) > 2 and not stacked:
        raise ValueError(
            f"{name} has shape {shape}, not that of one matrix. If its leading axes are separate "
            "layers, pass stacked=True. A convolution's kernel is no such stack: it is not covered."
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
