"""Centring and scaling in the caller's units, by constants that no optimiser sees."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array


def per_channel(values: Any, size: int, name: str, positive: bool) -> tuple[float, ...]:
    array = np.asarray(values, np.float64)
    if array.shape not in ((), (1,), (size,)):
        raise ValueError(f"{name} must be a number or have shape ({size},), got {array.shape}.")
    if not np.all(np.isfinite(array)) or (positive and np.any(array <= 0)):
        raise ValueError(f"{name} must be finite{' and positive' * positive}, got {array}.")
    return tuple(np.broadcast_to(array, size).tolist())


def as_array(x: Any) -> Any:
    """Leaves the caller's float64 on the host, where it keeps its digits."""
    try:
        return x if eqx.is_array(x) else np.asarray(x)
    except TypeError:  # a list of traced values
        return jnp.asarray(x)


def standardised(x: Any, mean: Any, scale: Any, dtype: DTypeLike) -> Array:
    """`(x - mean) / scale` along the last axis, rounded to `dtype` only afterwards."""
    wide = np.float64 if isinstance(x, np.ndarray) else jnp.result_type(x, dtype, jnp.float32)
    mean, scale = (np.array(values, wide, ndmin=x.ndim) for values in (mean, scale))
    return jnp.asarray((x.astype(wide) - mean) / scale, dtype)
