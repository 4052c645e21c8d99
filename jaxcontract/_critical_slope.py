"""The smallest slope of σ for which a given matrix is admissible."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ._balls import CertifiedBalls
from ._batching import over_leading_axes
from ._checks import as_number
from ._control_flow import bounded_loop, least_proved
from ._log_norm import finite_matrices
from ._solvers import corners
from ._solvers.best_certificate import search
from ._spectral.matrices import matmul
from ._spectral.rounding import epsilon, tiny, unit_of

_NEWTON_STEPS = 30
_BISECTIONS = 10


class SlopeBracket(eqx.Module):
    """`lower ≤ m⋆ ≤ upper`. An end is infinite if not even `m = 1` can be shown to work.

    Attributes:
        lower: Every smaller `min_slope` has a witness against it.
        upper: The matrix is proved admissible for this `min_slope` and all larger ones.
    """

    lower: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]


class _Lower(NamedTuple):
    m: Float[Array, ""]
    is_settled: Bool[Array, ""]


class _Upper(NamedTuple):
    m: Float[Array, ""]
    proved: Bool[Array, ""]


def _flushed(x: Array, unit: Array) -> Array:
    """A bound on what `x / unit` loses, since XLA reads and writes denormal numbers as zero."""
    is_nonzero = x.view(f"int{8 * x.dtype.itemsize}") << 1 != 0
    return jnp.sum(is_nonzero & (x / unit == 0)).astype(x.dtype) * tiny(x) / jnp.minimum(unit, 1)


@jax.jit
def _critical_slope(matrix: Array, delta: Array) -> SlopeBracket:
    unit, eps = jnp.maximum(unit_of(matrix), tiny(matrix)), epsilon(matrix)
    lost = 2 * (_flushed(matrix, unit) + _flushed(delta, unit))
    matrix, max_growth = matrix / unit, 2 * delta / unit
    balls_at = lambda m: CertifiedBalls.make(m, 0.0, 0.0, max_growth, matrix.dtype)
    is_small = len(matrix) <= corners.ENUMERATION_LIMIT

    def raise_lower(old: _Lower, _: Array) -> _Lower:
        # Along the worst direction the growth is linear in m: no smaller m than its root works.
        balls = balls_at(old.m)
        dual = None if is_small else search(matrix, balls, sharpness=1e-3).dual
        _, corner = corners.worst_corner(matrix, balls, dual)
        value, direction = corners.top_pair(matrix, balls, corner)
        violation = value - corners.value_error(matrix, balls) - lost - max_growth
        fall = -2 * jnp.sum(jnp.where(corner, 0, direction * matmul(matrix, direction)))
        step = jnp.maximum(violation, 0) / (jnp.maximum(fall, 0) * (1 + 1e-3) + tiny(matrix))
        return _Lower(old.m + step, ~((step > eps) & (old.m + step <= 1)))

    start = _Lower(jnp.zeros_like(max_growth), jnp.bool_(False))
    lower = bounded_loop(raise_lower, start, _NEWTON_STEPS, until=lambda new: new.is_settled).m

    def attempt(width: Array) -> _Upper:
        balls = balls_at(jnp.minimum(lower + width, 1))
        if is_small:
            growth = corners.worst_corner(matrix, balls)[0] + corners.value_error(matrix, balls)
        else:
            t = search(matrix, balls, stop_when_clear=True).certificate
            growth = balls.proved_growth(matrix, t)
        return _Upper(balls.m, growth + lost <= max_growth)

    unproved = _Upper(jnp.full_like(lower, jnp.inf), jnp.bool_(False))
    upper = least_proved(attempt, unproved, jnp.full_like(lower, eps), _BISECTIONS).m
    return SlopeBracket(jnp.where(lower > 1, jnp.inf, lower), upper)


def critical_slope(matrix: ArrayLike, delta: float | Array = 0.0) -> SlopeBracket:
    """Bracket the smallest `m` for which `μ₂(DA) ≤ delta` for all `D` in `[m, 1]`.

    This is the question of Guglielmi, De Marinis, Savostianov and Tudisco, arXiv:2402.13092. Up to
    n = 14 the bracket closes to rounding. With a leak, pass `delta + leak`.

    Example:
        >>> bracket = jc.critical_slope(jnp.array([[-1.0, 2.0], [-2.0, -1.0]]), 0.0)
        >>> print(f"{bracket.lower:.4f} {bracket.upper:.4f}")  # (3 - √5) / 2
        0.3820 0.3820
    """
    matrix = finite_matrices(matrix)
    if not isinstance(delta, jax.core.Tracer):
        delta = as_number(delta, "delta")
    matrix, delta = jax.lax.stop_gradient((matrix, jnp.asarray(delta, matrix.dtype)))
    bracket = functools.partial(_critical_slope, delta=delta)
    return over_leading_axes(bracket, matrix.ndim - 2)(matrix)
