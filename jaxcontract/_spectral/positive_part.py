"""The positive part of a symmetric matrix from matrix products alone.

A step function of `Q` is built by repeated squaring: `x → x²` drives the unwanted end of the
spectrum to 0, and its mirror image drives the wanted end to 1. Each square is first shifted so
that it folds the converged end onto itself, which widens the gap between the ends up to four times
a product. This is second-order spectral projection with scale-and-fold acceleration. It suits a
training step, whose few positive eigenvalues sit at the very edge of the spectrum.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .matrices import add_diagonal, matmul

_SQUARINGS = 8
_TOPS = 2.0 ** np.arange(-12, 3)  # one schedule for each bound on λ_max / |λ_min|
_RIPPLE = 2e-4  # how far, relative to that bound, eigenvalues clear of the gap may be moved


@functools.cache
def _schedules() -> np.ndarray:
    """For each of `_TOPS`: the pairs `(a, b)` of `Y ← aY² + b`, and last `(shortfall, dip)`."""
    # Try many gaps, and ways to share the squarings between the two ends; keep the best of each.
    tries = np.meshgrid(np.geomspace(2e-4, 0.5, 28), [0.3, 0.6, 1.0], [0.35, 0.5, 0.7, 1.0])
    below, skew, urgency = (values.reshape(1, -1, 1) for values in tries)
    top = 1.25 * _TOPS[:, None, None]  # with room for the shift by the shortfall
    above = np.minimum(below * skew, top / 2)
    grid = np.linspace(0, 1, 12)
    q = np.concatenate(np.broadcast_arrays(-below * grid, above * grid), axis=-1)

    # The images of the gap and of its two ends, and the affine map that is still to be applied.
    x, low, high = ((v + 1) / (1 + top) for v in (q, -below, above))
    slope = offset = np.ones_like(low) / (1 + top)
    pairs = []
    for _ in range(_SQUARINGS):
        lower = low**urgency > 1 - high
        pivot = np.where(lower, low / 2, (1 + high) / 2)
        width = np.where(lower, 1 - pivot, pivot)
        pairs.append((slope / width, (offset - pivot) / width))
        slope, offset = np.where(lower, 1.0, -1.0), np.where(lower, 0.0, 1.0)
        x, low, high = (slope * ((v - pivot) / width) ** 2 + offset for v in (x, low, high))

    # The most by which x·step(x) falls below x - x²/2, and below 0. The 5 % is for the grid.
    past_gap = np.minimum(top * (1 - high), (1 - high) ** 2 / 2)
    shortfall = 1.05 * np.maximum(np.max(q * (1 - x), axis=-1, keepdims=True), past_gap)
    dip = np.max(-q * x, axis=-1, keepdims=True)
    pairs += [(slope, offset), (shortfall, dip)]

    is_usable = (low < _RIPPLE * np.minimum(top, 1)) & (shortfall < top / 5) & (high > 0.9)
    best = np.argmin(np.where(is_usable, shortfall + dip, np.inf)[..., 0], axis=1)
    return np.moveaxis(np.array(pairs)[..., 0], (0, 1), (2, 3))[np.arange(len(_TOPS)), best]


def positive_part(q: Float[Array, "n n"], top: Array, bottom: Array) -> Float[Array, "n n"]:
    """A `P` close to `Q₊` with `P + P²/2 ⪰ Q`, if the spectrum is in `[-bottom, top]`."""
    level = jnp.ceil(jnp.log2(top / (bottom * float(_TOPS[0]))))
    level = jnp.clip(jnp.nan_to_num(level), 0, len(_TOPS) - 1).astype(jnp.int32)
    schedule = jnp.asarray(_schedules(), q.dtype)[level]
    # Shifting Q up by the shortfall turns the approximation into a bound.
    shifted = add_diagonal(q, schedule[-1, 0] * bottom)
    step = add_diagonal(schedule[0, 0] / bottom * shifted, schedule[0, 1])
    square = lambda y, pair: (add_diagonal(pair[0] * matmul(y, y), pair[1]), None)
    step, _ = jax.lax.scan(square, step, schedule[1:-1])
    # Adding the dip too balances the outward push on directions that are just inside.
    return matmul(add_diagonal(shifted, schedule[-1, 1] * bottom), step)
