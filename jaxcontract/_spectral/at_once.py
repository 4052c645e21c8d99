"""A training step's clips without a branch, for a GPU. They may fail where `clip`'s would not."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .ball import Ball, Excess, NormBall
from .basics import matmul, norm
from .clip import Clipped, Store, excess_part, is_small, newton_schulz, shrink
from .squaring import product, side_of

_LARGEST_BY_SQUARING = 256  # the squarings' cost grows faster with n than Cholesky's
_POWER_STEPS = 6


def _checked(ball: Ball, matrix: Array) -> Clipped:
    # Otherwise the compiler may compute the matrix twice, and round the checked copy differently.
    matrix = jax.lax.optimization_barrier(matrix)
    excess = ball.excess(matrix)
    by_squaring = len(excess.margin) <= _LARGEST_BY_SQUARING
    proved = side_of(excess.padded(1.0)).holds if by_squaring else excess.is_negative()
    return Clipped(matrix, proved, jnp.bool_(False))


def _has_witness(excess: Excess, part: Float[Array, "k k"]) -> Bool[Array, ""]:
    """Whether power iteration finds a direction that sticks out. It is far cheaper than a check."""
    direction = jnp.asarray(np.random.default_rng(0).normal(size=len(part)), part.dtype)
    size = norm(part)
    for _ in range(_POWER_STEPS):
        direction = matmul(part, direction) / size
    return jnp.sum(direction * matmul(excess.matrix, direction)) > 0


def clip_at_once(ball: Ball, matrix: Array, moved: Float[Array, ""], store: Store) -> Clipped:
    """Like `clip_by_products`, it moves only a matrix that is known to fail the check."""
    excess = ball.excess(matrix)
    part = excess_part(excess, moved)
    clipped = store(shrink(ball, matrix, part / 2, product))
    if len(part) > _LARGEST_BY_SQUARING:
        result = _checked(ball, jnp.where(_has_witness(excess, part), clipped, matrix))
        return result._replace(proved=result.proved & is_small(part))
    # The GPU has room to check both matrices side by side.
    clipped = jax.lax.optimization_barrier(clipped)
    both = jnp.stack([excess.padded(1.0), ball.excess(clipped).padded(1.0)])
    holds, fails = jax.vmap(side_of)(both)
    proved = holds[0] | (fails[0] & holds[1] & is_small(part))
    return Clipped(jnp.where(holds[0], matrix, clipped), proved, jnp.bool_(False))


def orthonormalise_at_once(ball: NormBall, matrix: Array, is_still: Array, store: Store) -> Clipped:
    return _checked(ball, newton_schulz(ball, matrix, is_still, store))
