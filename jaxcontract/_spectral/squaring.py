"""Polynomials of a symmetric matrix by repeated squaring, with the device's fastest products."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset
from jaxtyping import Array, Bool, Float

from . import gpu
from .basics import add_diagonal, matmul, norm, rounding

ROUGH = DotAlgorithmPreset.BF16_BF16_F32_X3  # 16 bits: enough to aim a clip, but never for a proof
FINE = DotAlgorithmPreset.TF32_TF32_F32_X3  # 21 bits
_DOUBLINGS = 8


def product(a: Array, b: Array, algorithm: DotAlgorithmPreset = ROUGH) -> Array:
    """`a @ b`, at least as accurate as `algorithm`."""
    if a.dtype == jnp.float32 and gpu.has_tensor_cores():
        return gpu.on_cuda(functools.partial(jnp.matmul, precision=algorithm), matmul, a, b)
    return matmul(a, b)


def squarings(
    y: Float[Array, "n n"], pairs: Float[Array, "steps 2"], algorithm: DotAlgorithmPreset = ROUGH
) -> Float[Array, "n n"]:
    """Apply `Y ← aY² + bI` for each pair `(a, b)`."""

    def by_products(y: Array, pairs: Array) -> Array:
        square = lambda y, pair: (add_diagonal(pair[0] * product(y, y, algorithm), pair[1]), None)
        # A loop compiles faster, but on a GPU it returns to the host at every turn.
        return jax.lax.scan(square, y, pairs, unroll=gpu.is_present())[0]

    if y.dtype == jnp.float32 and len(y) <= gpu.KERNEL_SIZE and gpu.runs_kernel():
        from . import squaring_kernel  # importing Pallas takes a while

        return gpu.on_cuda(squaring_kernel.squarings, by_products, y, pairs)
    return by_products(y, pairs)


class Side(NamedTuple):
    """What is certain about `Q ≺ 0`. Within about `2e-4` of the boundary, neither may be."""

    holds: Bool[Array, ""]
    fails: Bool[Array, ""]


def side_of(q: Float[Array, "n n"]) -> Side:
    """Test `Q ≺ 0`, for `Q ⪰ -I`, in a few parallel steps, where Cholesky's method takes n.

    It maps 0 a little past 1, and squares its way to a Chebyshev polynomial, which keeps `[-1, 1]`
    in place and explodes outside.
    """
    n, degree = len(q), 2**_DOUBLINGS
    # An error made in the k-th squaring counts 4⁻ᵏ, so all together count less than one rounding.
    allowance = 4 * rounding(q)
    gap = math.cosh(math.acosh((n + 1) ** 0.5) / degree) - 1 + allowance
    bottom = jnp.minimum(norm(q), 1) * (1 + gap)
    doublings = jnp.asarray([[2, -1]] * _DOUBLINGS, q.dtype)
    y = squarings(add_diagonal((2 + gap) / bottom * q, 1 + gap), doublings, FINE)
    size, largest_if_negative = jnp.sum(y * y), math.cosh(degree * math.acosh(1 + gap + allowance))
    return Side(size < n + 1, ~(size < n * largest_if_negative**2))
