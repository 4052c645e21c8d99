"""Whether a symmetric matrix is positive definite, by Cholesky factorisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .matrices import matmul

# Up to jax 0.10, a CPU factorisation larger than this wakes BLAS threads, which then spin and take
# the cores from XLA for the rest of the training step. So middling sizes go in pieces.
_PIVOT, _PANEL = 128, 64
_LARGEST_IN_PIECES = 1024


def _factor(matrix: Array) -> Array:
    # LAPACK reads columns, so the transpose of a symmetric matrix is the one that needs no copy.
    return jax.lax.linalg.cholesky(matrix.mT, symmetrize_input=False)


def _whole(matrix: Array) -> Bool[Array, ""]:
    # A failed factorisation, or a NaN anywhere in the input, reaches the last pivot.
    pivot = _factor(matrix)[-1, -1]
    return jnp.isfinite(pivot) & (pivot > 0)


def _eliminate(matrix: Array) -> Array:
    """The Schur complement of the pivot block."""

    def panel(start: Array) -> Array:
        # Factorising the pivot block with a few more rows gives those rows of the whole factor.
        side = jax.lax.dynamic_slice(matrix, (start, 0 * start), (_PANEL, _PIVOT))
        corner = jax.lax.dynamic_slice(matrix, (start, start), (_PANEL, _PANEL))
        piece = jnp.block([[matrix[:_PIVOT, :_PIVOT], side.T], [side, corner]])
        return _factor(piece)[_PIVOT:, :_PIVOT]

    below = jax.lax.map(panel, jnp.arange(_PIVOT, len(matrix), _PANEL)).reshape(-1, _PIVOT)
    return matrix[_PIVOT:, _PIVOT:] - matmul(below, below.T)


def _in_pieces(matrix: Array) -> Bool[Array, ""]:
    matrix = jax.scipy.linalg.block_diag(matrix, jnp.eye(-len(matrix) % _PANEL, dtype=matrix.dtype))
    while len(matrix) > _PIVOT + _PANEL:
        matrix = _eliminate(matrix)
    return _whole(matrix)


@jax.jit
def is_positive_definite(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    if jax.__version_info__ < (0, 11) and _PIVOT + _PANEL < len(matrix) <= _LARGEST_IN_PIECES:
        return jax.lax.platform_dependent(matrix, cpu=_in_pieces, default=_whole)
    return _whole(matrix)
