"""The projection on the positive semidefinite cone, and its derivative."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from .matrices import compose, eigh, matmul, sym


def project_psd(x: Float[Array, "n n"]) -> Float[Array, "n n"]:
    values, vectors = eigh(x)
    return compose(vectors, jnp.maximum(values, 0))


def linearise_psd(x: Float[Array, "n n"]) -> tuple[Array, Callable[[Array], Array]]:
    """The projection and its derivative at `x`.

    The derivative takes divided differences of the eigenvalues. Differentiating `eigh` instead
    is wrong at repeated eigenvalues, which a projection creates.
    """
    values, vectors = eigh(x)
    positive, size = jnp.maximum(values, 0), jnp.abs(values)
    # (a₊ - b₊) / (a - b) = (a₊ + b₊) / (|a| + |b|), and the second form has no cancellation.
    total = size[:, None] + size[None, :]
    weights = (positive[:, None] + positive[None, :]) / jnp.where(total > 0, total, 1)

    def derivative(tangent: Array) -> Array:
        # With the tangent always on the left, reverse mode needs no doubly transposed product.
        rotated = matmul(matmul(tangent, vectors).T, vectors)
        return matmul(matmul(weights * sym(rotated), vectors.T).T, vectors.T)

    return compose(vectors, positive), derivative
