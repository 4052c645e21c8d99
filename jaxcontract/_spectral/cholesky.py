"""Whether a symmetric matrix is positive definite, by Cholesky factorisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .matrices import matmul

# Up to jax 0.10, a CPU factorisation larger than this wakes BLAS threads, which then spin and take
# the cores from XLA for the rest of the training step. So middling sizes go in pieces.
_PIVOT, _PANEL = 128, 64
_LARGEST_IN_PIECES = 512


def _factor(matrix: Array) -> Array:
    # LAPACK reads columns, so the transpose of a symmetric matrix is the one that needs no copy.
    return jax.lax.linalg.cholesky(matrix.mT, symmetrize_input=False)


def _whole(matrix: Array) -> Bool[Array, ""]:
    # A failed factorisation, or a NaN anywhere in the input, reaches the last pivot.
    pivot = _factor(matrix)[-1, -1]
    return jnp.isfinite(pivot) & (pivot > 0)


def _in_pieces(matrix: Array) -> Bool[Array, ""]:
    while len(matrix) > _PIVOT + _PANEL:
        # Factorising the pivot block with a few more rows gives those rows of the whole factor.
        pivot, panels = slice(_PIVOT), []
        for start in range(_PIVOT, len(matrix), _PANEL):
            rows = slice(start, start + _PANEL)
            piece = jnp.block([[matrix[i, j] for j in (pivot, rows)] for i in (pivot, rows)])
            panels.append(_factor(piece)[_PIVOT:, pivot])
        below = jnp.concatenate(panels)
        matrix = matrix[_PIVOT:, _PIVOT:] - matmul(below, below.T)
    return _whole(matrix)


@jax.jit
def is_positive_definite(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    if jax.__version_info__ < (0, 11) and _PIVOT + _PANEL < len(matrix) <= _LARGEST_IN_PIECES:
        return jax.lax.platform_dependent(matrix, cpu=_in_pieces, default=_whole)
    return _whole(matrix)
