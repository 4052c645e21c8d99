"""Products, diagonals and eigenvalues of one matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._batching import without_deadlock

# The helpers that are called most are jitted only so that each is traced and lowered once.


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: by default a GPU rounds float32 products to TF32."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def transpose_matmul(a: Array, b: Array) -> Array:
    """`aᵀ @ b` at full precision."""
    return jnp.einsum("ki,kj->ij", a, b, precision=jax.lax.Precision.HIGHEST)


def is_wide(x: Array) -> bool:
    return x.shape[0] < x.shape[1]


def gram(x: Float[Array, "rows cols"]) -> Float[Array, "k k"]:
    """The smaller of `XᵀX` and `XXᵀ`."""
    if is_wide(x):
        return jnp.einsum("ik,jk->ij", x, x, precision=jax.lax.Precision.HIGHEST)
    return transpose_matmul(x, x)


def times(x: Float[Array, "rows cols"], factor: Float[Array, "k k"]) -> Float[Array, "rows cols"]:
    """Multiply `x` by a function of `gram(x)`, on the side where it fits."""
    return matmul(factor, x) if is_wide(x) else matmul(x, factor)


def sym(x: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return 0.5 * (x + x.T)


@jax.jit
def on_diagonal(x: Float[Array, "n n"]) -> Bool[Array, "n n"]:
    # As a constant, a small mask saves the kernels that would make it before each loop.
    return jnp.asarray((np if len(x) <= 128 else jnp).eye(len(x), dtype=bool))


@jax.jit
def diagonal(x: Float[Array, "n n"]) -> Float[Array, " n"]:
    # A masked sum fuses with its neighbours; jnp.diagonal lowers to a gather.
    return jnp.sum(jnp.where(on_diagonal(x), x, 0), axis=0)


@jax.jit
def set_diagonal(x: Float[Array, "n n"], values: ArrayLike) -> Float[Array, "n n"]:
    return jnp.where(on_diagonal(x), jnp.reshape(values, (1, -1)), x)


@jax.jit
def add_diagonal(x: Float[Array, "n n"], values: ArrayLike) -> Float[Array, "n n"]:
    return jnp.where(on_diagonal(x), x + jnp.reshape(values, (1, -1)), x)


@jax.jit
def scale(x: Float[Array, "n k"], rows: Float[Array, " n"], cols: Float[Array, " k"]) -> Array:
    """`diag(rows) @ x @ diag(cols)`."""
    return rows[:, None] * x * cols[None, :]


@jax.jit
def compose(vectors: Float[Array, "n n"], values: Float[Array, " n"]) -> Float[Array, "n n"]:
    """The symmetric matrix with these eigenvectors and eigenvalues."""
    return matmul(vectors * values[None, :], vectors.T)


def finite_or_zero(x: Array) -> Array:
    """Keeps NaN and Inf away from LAPACK, which can hang on them."""
    return jnp.where(jnp.isfinite(x), x, 0)


@jax.custom_jvp
def _eigh(x: Array) -> tuple[Array, Array]:
    values, vectors = without_deadlock(lambda x: jnp.linalg.eigh(x))(x)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    values, vectors = _eigh(*primals)
    rotated = transpose_matmul(vectors, matmul(sym(tangents[0]), vectors))
    couplings = set_diagonal(1 / set_diagonal(values[None, :] - values[:, None], 1.0), 0.0)
    return (values, vectors), (diagonal(rotated), matmul(vectors, couplings * rotated))


@jax.jit
def eigh(x: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    return _eigh(finite_or_zero(x))


def largest_eigenvalue(x: Float[Array, "n n"]) -> Float[Array, ""]:
    """λ_max of the symmetric part; NaN for non-finite input."""
    return jnp.where(jnp.all(jnp.isfinite(x)), eigh(x)[0][-1], jnp.nan)


@jax.jit
def norm(x: Array) -> Float[Array, ""]:
    """The Frobenius norm."""
    return jnp.sqrt(jnp.sum(x * x))
