"""The sizes of rounding errors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def epsilon(x: Array | np.ndarray) -> float:
    return float(jnp.finfo(x.dtype).eps)


def tiny(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)


def rounding(x: Array | np.ndarray) -> float:
    """The relative error allowed for forming and factorising a Gram matrix of `x`.

    Independent errors grow as √n. The linear term covers sums of equal terms, whose errors align.
    """
    size = max(x.shape[-2:])
    return epsilon(x) * (8 + 2 * math.sqrt(size) + size / 4)


def unit_of(matrix: Array) -> Array:
    """A power of two near the largest entry. Dividing by it is exact and prevents overflow."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix)))
    # Keep only the exponent's bits. In jax 0.12, `frexp` loses its mesh axes inside `shard_map`.
    bits, fraction = largest.view(f"int{8 * largest.dtype.itemsize}"), jnp.finfo(matrix.dtype).nmant
    power = (bits >> fraction << fraction).view(largest.dtype)
    return jnp.where((power > 0) & jnp.isfinite(power), power, 0.5)
