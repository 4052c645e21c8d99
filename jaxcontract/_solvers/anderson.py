"""Safeguarded Anderson acceleration of a fixed-point iteration.

optimistix has no Anderson solver, and this one must restart whenever its caller rescales.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._spectral.matrices import matmul, norm
from .._spectral.rounding import epsilon, tiny

_MEMORY = 8
_RIDGE = 1e-5
_SETBACK = 2.0  # the growth of the residual at which an extrapolation is dropped


class Anderson(NamedTuple):
    """The last image `T(x)` and residual `T(x) - x`, and a ring of their recent changes."""

    image: Float[Array, " size"]
    residual: Float[Array, " size"]
    image_changes: Float[Array, "memory size"]
    residual_changes: Float[Array, "memory size"]
    gram: Float[Array, "memory memory"]
    length: Int[Array, ""]

    @classmethod
    def start(cls, point: Array) -> "Anderson":
        last = jnp.zeros(point.size, point.dtype)
        ring = jnp.zeros((_MEMORY, point.size), point.dtype)
        return cls(last, last, ring, ring, jnp.zeros((_MEMORY, _MEMORY), point.dtype), jnp.int32(0))

    def step(self, point: Array, residual: Array) -> tuple[Array, "Anderson"]:
        """The next point: the affine mean of past images whose residuals cancel best."""
        image, residual = (point + residual).ravel(), residual.ravel()
        slots, slot = jnp.arange(_MEMORY, dtype=jnp.int32), (self.length - 1) % _MEMORY
        change = residual - self.residual
        images = self.image_changes.at[slot].set(image - self.image)
        residuals = self.residual_changes.at[slot].set(change)
        row, pull = matmul(residuals, change), matmul(residuals, residual)
        is_new, used = slots == slot, slots < self.length
        gram = jnp.where(is_new[:, None], row[None], self.gram)
        gram = jnp.where(is_new[None], row[:, None], gram)

        size = norm(residual)
        ridge = _RIDGE * (jnp.diag(gram) + size**2) + (epsilon(row) * norm(image)) ** 2 + tiny(row)
        system = jnp.where(used[:, None] & used[None], gram, 0) + jnp.diag(ridge)
        weights = jax.scipy.linalg.solve(system, jnp.where(used, pull, 0), assume_a="pos")
        extrapolated = image - matmul(jnp.nan_to_num(weights, posinf=0, neginf=0), images)

        # An extrapolation that made things worse is dropped for the plain step before it.
        failed = (self.length > 1) & (size > _SETBACK * norm(self.residual))
        history = Anderson(
            image, residual, images, residuals, gram, jnp.where(failed, 0, self.length + 1)
        )
        return jnp.where(failed, self.image, extrapolated).reshape(point.shape), history
