"""The balls of admissible matrices, one for each certificate `t`. The formulas are in the manual.

With `c = (1+m)/2`, `r = (1-m)/2` and `T = diag(t)`, the ball of `t` is
`‖L^{-1/2} (B + cαT) R^{-1/2}‖₂ ≤ 1`. The exact flow is the case `h = 0`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from ._spectral.ball import Excess, ScaledBall, contains
from ._spectral.matrices import largest_eigenvalue, norm
from ._spectral.rounding import epsilon, rounding

_Scalar = Float[Array, ""]
_Vector = Float[Array, " n"]

_SMALLEST_CERTIFICATE = 1e-20  # t^{-3/2}, which its gradient needs, still fits in float32


class CertifiedBalls(NamedTuple):
    """A constraint as arrays, so that one compiled solver serves every constraint."""

    m: _Scalar
    r: _Scalar  # kept apart from m: 1 - m would lose digits in float32
    gap_slope: _Scalar  # c - √m, likewise
    h: _Scalar
    alpha: _Scalar
    leak: _Scalar
    max_growth: _Scalar  # R₀ = (ρ² - α²)/h, the only place where δ enters

    @classmethod
    def make(
        cls,
        m: float | Array,
        h: float,
        leak: float,
        max_growth: ArrayLike,
        dtype: DTypeLike,
        xp: Any = jnp,
    ) -> "CertifiedBalls":
        """With `xp=numpy` it costs no dispatch, but is fit only as an argument of `jit`."""
        gap_slope = (1 - m**0.5) ** 2 / 2
        return cls(
            *xp.asarray((m, (1 - m) / 2, gap_slope, h, 1 - h * leak, leak, max_growth), dtype)
        )

    @property
    def c(self) -> _Scalar:
        return self.m + self.r

    @property
    def centre_slope(self) -> _Scalar:
        """The ball of `t` is centred on `-centre_slope · diag(t)`."""
        return self.c * self.alpha

    def rescaled(self, unit: ArrayLike) -> "CertifiedBalls":
        """The same constraint, for matrices and certificates measured in `unit`."""
        return self._replace(
            h=self.h * unit, leak=self.leak / unit, max_growth=self.max_growth / unit
        )

    def _pole_distance(self, t: Array) -> Array:
        return 1 - self.c**2 * self.h * t

    def narrowing(self, t: Array) -> Array:
        """`t / L(t) - 1`: zero for the flow, and unbounded at the end of the range of `t`."""
        return self.r**2 * self.h * t / self._pole_distance(t)

    def left(self, t: Array) -> Array:
        """`L(t)`."""
        return t / (1 + self.narrowing(t))

    def right(self, t: Array) -> Array:
        """`R(t)`."""
        return self.max_growth + self.alpha**2 * self.m * t

    def radius(self, t: Array) -> Array:
        return jnp.sqrt(self.left(t)) * jnp.sqrt(self.right(t))

    def _ball(
        self, t: _Vector, max_growth: _Scalar, right: _Vector, reach: ArrayLike
    ) -> ScaledBall:
        """`reach` bounds the length of the rows of `X`."""
        # Past its pole L is positive again and the ball would be wrong; NaN fails every check.
        t = jnp.where((t > 0) & (self._pole_distance(t) > 0), t, jnp.nan)
        narrowing = self.narrowing(t)
        left = jnp.sqrt((1 + narrowing) / t)
        shift, curvature = self.alpha * self.gap_slope * t, self.alpha**2 * self.m * t * narrowing
        # An error in one row's shift or L reaches every column that the row touches.
        left_error = narrowing / (1 + narrowing) / self._pole_distance(t)
        row_error = reach * jnp.max(jnp.abs(shift) * left * right + reach * left_error)
        return ScaledBall(
            left=left,
            right=right,
            shift=shift,
            edge=self.alpha * jnp.sqrt(self.m) * (t * left) * right,
            constant=(curvature - max_growth) * right * right,
            floor=rounding(t) * (curvature + jnp.abs(max_growth)) * right * right
            + 4 * epsilon(t) * row_error,
        )

    @jax.jit
    def at(self, t: _Vector) -> ScaledBall:
        return self._ball(t, self.max_growth, 1 / jnp.sqrt(self.right(t)), 1.0)

    def log_slopes(self, t: _Vector) -> tuple[_Vector, _Vector]:
        """The derivatives of `log L^{-1/2}` and `log R^{-1/2}`."""
        narrowing = self.narrowing(t)
        left = (narrowing / self._pole_distance(t) / (1 + narrowing) - 1) / t
        return left / 2, -(self.alpha**2) * self.m / self.right(t) / 2

    def proves(self, matrix: Array, t: _Vector, margins: float = 1.0) -> Bool[Array, ""]:
        return contains(self.at(t), matrix, margins)

    def growth(self, matrix: Float[Array, "n n"], t: _Vector) -> Excess:
        """The matrix that is `⪯ R₀` when `t` proves the matrix. It does not depend on δ."""
        unscaled = functools.partial(
            self._ball, t, jnp.zeros_like(self.max_growth), jnp.ones_like(t)
        )
        reach = jnp.sqrt(jnp.max(jnp.sum(unscaled(0.0).normalise(matrix) ** 2, axis=1)))
        return unscaled(reach).excess(matrix)

    def proved_growth(self, matrix: Float[Array, "n n"], t: _Vector) -> _Scalar:
        """The smallest `R₀` whose ball holds the matrix, rounded up; infinite for a bad `t`."""
        excess = self.growth(matrix, t)
        value = largest_eigenvalue(excess.padded(1.0))
        # An eigenvalue's error is relative to the whole matrix, not to its own row.
        return jnp.where(jnp.isnan(value), jnp.inf, value + jnp.max(excess.margin))

    def rate(self, max_growth: _Scalar, towards: int = 1) -> _Scalar:
        """The δ that belongs to `R₀`, rounded up, or down if `towards` is -1."""
        nudge = 4 * epsilon(max_growth) * towards
        terms = jnp.where(
            self.leak > 0, jnp.abs(max_growth) + self.leak * (1 + jnp.abs(self.alpha)), 0
        )
        growth = max_growth - self.leak * (1 + self.alpha) + nudge * terms
        step = self.h * growth
        euler = jnp.log1p(jnp.maximum(step + nudge * jnp.abs(step), -1))
        euler = euler * (1 + nudge * jnp.sign(euler)) / jnp.where(self.h > 0, 2 * self.h, 1)
        return jnp.where(self.h > 0, euler, growth / 2)

    @jax.jit
    def certificate_range(self, matrix: Float[Array, "n n"]) -> tuple[_Scalar, _Scalar]:
        """The `t` whose balls keep clear of both ends of the range, where they have no volume."""
        eps, size = epsilon(matrix), norm(matrix)
        pole = 1 / (self.c**2 * self.h)
        high = pole * (1 - jnp.maximum(1e-3 * self.r**2, 8 * eps))
        # This far out, the flow's ball for m = 1 is a half-space to working precision.
        reach = (size + jnp.abs(self.max_growth) + _SMALLEST_CERTIFICATE) / eps
        high = jnp.where(self.h > 0, high, reach)
        deficit = -self.max_growth * (1 + 32 * rounding(matrix)) / (self.alpha**2 * self.m)
        floor = 0.1 * eps * jnp.minimum(size, pole) + _SMALLEST_CERTIFICATE
        low = jnp.where(self.max_growth < 0, deficit, 0) + floor
        # At m = 1 the balls are nested, and the last holds them all.
        return jnp.where(self.r == 0, high, jnp.minimum(low, high)), high

    def certificate_for_radius(self, radius: _Scalar) -> _Scalar:
        """About the `t` at which the flow's radius, `√(t (R₀ + mt))`, reaches `radius`."""
        by_slope, by_leak = radius / jnp.sqrt(self.m), radius**2 / jnp.maximum(self.max_growth, 0)
        return jnp.nan_to_num(jnp.fmin(by_slope, by_leak))

    def widest_certificate(self, matrix: Float[Array, "n n"]) -> _Scalar:
        """The scalar `t` whose ball has about the largest radius."""
        low, high = self.certificate_range(matrix)
        # L peaks at 1/(ch) and R grows, so the peak of their product lies beyond.
        grid = jnp.linspace(jnp.clip(1 / (self.c * self.h), low, high), high, 129, dtype=low.dtype)
        return grid[jnp.argmax(jnp.nan_to_num(self.radius(grid)))]

    def is_empty(self) -> Bool[Array, ""]:
        """Whether the set has no interior: `R(t) ≤ 0` all the way to the end of the range."""
        euler = self.max_growth * self.c**2 * self.h + self.alpha**2 * self.m
        return ~(jnp.where(self.h > 0, euler > 0, (self.m > 0) | (self.max_growth > 0)))
