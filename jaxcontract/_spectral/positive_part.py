"""The positive part of a symmetric matrix from matrix products alone.

A step function of `Q` is built by repeated squaring: `x → x²` drives the unwanted end of the
spectrum to 0, and its mirror image drives the wanted end to 1. Each square is first shifted so
that it folds the converged end onto itself, which widens the gap between the ends up to four times
a product. This is second-order spectral projection with scale-and-fold acceleration. It suits a
training step, whose few positive eigenvalues sit at the very edge of the spectrum.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .basics import add_diagonal, matmul

_SQUARINGS = 8
_TOPS = 2.0 ** np.arange(-13, 5)  # one schedule for each bound on λ_max / |λ_min|
_RIPPLE = 2e-4  # how far, relative to that bound, eigenvalues clear of the gap may be moved


@functools.cache
def _schedules() -> np.ndarray:
    """For each of `_TOPS`: the pairs `(a, b)` of `Y ← aY² + b`, and last `(shortfall, 0)`."""
    top = _TOPS[:, None, None]
    gap = np.geomspace(1e-4, 0.9, 48)[None, :, None]  # try each width, keep the best
    grid = np.linspace(0, 1, 160)[None, None, :] ** 3
    q = np.concatenate(np.broadcast_arrays(-grid, top * grid, gap)[:2], axis=-1)

    # The images of Q and of the gap's two ends, and the affine map that is still to be applied.
    x, low, high = ((v + 1) / (1 + top) for v in (q, -gap, np.minimum(gap / 2, top / 2)))
    slope = offset = np.ones_like(low) / (1 + top)
    pairs = []
    for _ in range(_SQUARINGS):
        # The unwanted end must converge further: it multiplies the larger eigenvalues.
        lower = np.sqrt(low) > 1 - high
        pivot = np.where(lower, low / 2, (1 + high) / 2)
        width = np.where(lower, 1 - pivot, pivot)
        pairs.append((slope / width, (offset - pivot) / width))
        slope, offset = np.where(lower, 1.0, -1.0), np.where(lower, 0.0, 1.0)
        x, low, high = (slope * ((v - pivot) / width) ** 2 + offset for v in (x, low, high))
    shortfall = 1.02 * np.max(q * (1 - x), axis=-1, keepdims=True)  # 2 % for the grid's spacing
    pairs += [(slope, offset), (shortfall, np.zeros_like(shortfall))]

    overshoot = np.max(-q * x, axis=-1)
    ripple = np.max(np.where(q < -gap, -q * x, 0), axis=-1)
    error = np.where(ripple < _RIPPLE * top[..., 0], shortfall[..., 0] + overshoot / 3, np.inf)
    table = np.moveaxis(np.array(pairs)[..., 0], (0, 1), (2, 3))
    return table[np.arange(len(_TOPS)), np.argmin(error, axis=1)]


class PositivePart(NamedTuple):
    matrix: Float[Array, "n n"]  # close to Q₊, and ⪰ Q
    witness: Float[Array, ""]  # at most the trace of Q₊, so Q is not ⪯ 0 if this is positive


def positive_part(q: Float[Array, "n n"], top: Array, bottom: Array) -> PositivePart:
    """Approximate `Q₊` for a spectrum within `[-bottom, top]`. Outside that range it diverges."""
    level = jnp.ceil(jnp.log2(top / (bottom * float(_TOPS[0]))))
    level = jnp.clip(jnp.nan_to_num(level), 0, len(_TOPS) - 1).astype(jnp.int32)
    schedule = jnp.asarray(_schedules(), q.dtype)[level]
    # Shifting Q up by the most that x·step(x) falls short of x makes the result an upper bound.
    shifted = add_diagonal(q, schedule[-1, 0] * bottom)
    step = add_diagonal(schedule[0, 0] / bottom * shifted, schedule[0, 1])
    for k in range(1, _SQUARINGS + 1):
        step = add_diagonal(schedule[k, 0] * matmul(step, step), schedule[k, 1])
    return PositivePart(matmul(shifted, step), jnp.sum(q * step))
