"""The positive part of a symmetric matrix that has few eigenvalues near or above zero."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._batching import without_deadlock
from .._control_flow import bounded_loop, rarely
from .matrices import add_diagonal, compose, eigh, finite_or_zero, matmul, norm, transpose_matmul
from .psd import project_psd

_DEGREE = 10


def few_positive_part(
    q: Float[Array, "n n"], bulk: float, count: int, is_hard: Bool[Array, ""]
) -> Float[Array, "n n"]:
    """About `Q₊`, from `count` directions, when most eigenvalues lie near `bulk`, which is below 0.

    It takes a whole eigendecomposition if `is_hard`, or if those directions show nothing.
    """
    if 2 * count > len(q):
        return project_psd(q)

    # A Chebyshev polynomial that stays within ±1 from the lowest eigenvalue up to half the bulk.
    low, high = bulk - norm(add_diagonal(q, -bulk)), bulk / 2
    mapped = add_diagonal(q, -(low + high) / 2) * (2 / (high - low))
    raised = lambda terms, _: (terms[1], 2 * matmul(mapped, terms[1]) - terms[0])
    probes = jnp.asarray(np.random.default_rng(0).normal(size=(len(q), count)), q.dtype)
    images = finite_or_zero(bounded_loop(raised, (probes, matmul(mapped, probes)), _DEGREE - 1)[1])
    basis = without_deadlock(lambda x: jnp.linalg.qr(x)[0])(images)
    values, vectors = eigh(transpose_matmul(basis, matmul(q, basis)))
    part = compose(matmul(basis, vectors), jnp.maximum(values, 0))
    return rarely(is_hard | ~(values[-1] > 0), lambda _: project_psd(q), part)
