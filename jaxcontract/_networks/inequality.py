"""The matrix that is negative definite when a certificate proves a network. See the manual.

With `r = S·x'`, `v = t·(the units' arguments)` and `z = t·(their values)`, its quadratic form is

    2⟨Sx, r⟩ + h‖r‖² - growth·‖Sx‖² + 2⟨z - mv, v - z⟩ + ‖y‖² - ‖u‖²,

where `h‖r‖²` and `‖y‖²` get rows of their own, so that for `m = 0` it is affine in the weights.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from .._spectral.rounding import rounding
from .constraint import MLPContraction
from .system import System, Weights

_NEARLY_LINEAR = 0.998  # for slopes of exactly 1 the best scales are infinite


class Certificate(eqx.Module):
    """What proves a network: the metric `S`, and a scale `t` for each hidden unit.

    `pace` is a rate, the unit in which the state's rows are measured. Any positive one is valid.
    """

    metric: Any
    scales: Any
    pace: Any

    @classmethod
    def plain(cls, weights: Weights) -> "Certificate":
        """Ones, in the shapes that these weights need."""
        stack, size, dtype = weights.layers[0].shape[:-2], weights.size, weights.dtype
        metric = jnp.broadcast_to(jnp.eye(size, dtype=dtype), (*stack, size, size))
        return cls(metric, jnp.ones((*stack, sum(weights.widths)), dtype), jnp.ones(stack, dtype))


class Frame(NamedTuple):
    """Coordinates in which the inequality is well scaled. `inverse` need not be exact."""

    metric: Any
    inverse: Any
    scales: Any

    @classmethod
    def of(cls, certificate: Certificate, xp: Any) -> "Frame":
        inverse = xp.linalg.inv(certificate.metric) / xp.sqrt(certificate.pace)
        return cls(certificate.metric, inverse, certificate.scales)

    def applied(self, system: System, xp: Any) -> System:
        size, closed = system.size, system.closed_size
        rows = self.metric @ system.rates, self.scales[:, None] * system.arguments, system.outputs
        x, z, u = xp.split(xp.concatenate(rows), [size, closed], axis=1)
        scaled = xp.concatenate([x @ self.inverse, z / self.scales[None], u], axis=1)
        return System(*xp.split(scaled, [size, closed]))


class Inequality(NamedTuple):
    step: float  # 0 for the flow
    min_slope: float
    growth: Any

    @classmethod
    def of(cls, constraint: MLPContraction, growth: Any) -> "Inequality":
        return cls(constraint.euler_step or 0.0, min(constraint.min_slope, _NEARLY_LINEAR), growth)

    def matrix(self, system: System, frame: Frame, xp: Any) -> Any:
        rates, arguments, outputs = frame.applied(system, xp)
        (size, columns), closed, m = rates.shape, system.closed_size, self.min_slope
        state = frame.metric @ frame.inverse
        drift = rates - self.growth / 2 * xp.pad(state, ((0, 0), (0, columns - size)))
        squared = xp.concatenate([self.step**0.5 * rates, outputs]) if self.step else outputs
        unused = xp.zeros((columns - closed, columns), rates.dtype)
        half = xp.concatenate([state.T @ drift, (1 + m) * arguments, unused, squared])
        if m:
            half = half - m * xp.pad(arguments.T @ arguments, ((0, len(squared)), (0, 0)))
        half = xp.pad(half, ((0, 0), (0, len(squared))))
        constant = [0] * size + [2] * len(arguments) + [1] * (len(half) - closed)
        return half + half.T - xp.diag(xp.asarray(constant, half.dtype))

    def margin(self, matrix: Any, system: System, frame: Frame, leak: float, xp: Any) -> Any:
        """Covers the rounding in forming the matrix and in factorising it."""
        # A product errs by the size of its terms, which is far above its own if S is skewed.
        squares = Frame(*(part**2 for part in frame))
        rates, arguments, outputs = map(
            xp.sum, squares.applied(System(*(rows**2 for rows in system)), xp)
        )
        state, true = squares.metric @ squares.inverse, frame.metric @ frame.inverse
        weight = xp.max(true**2)
        rates = rates + (self.growth**2 + leak**2) * xp.sum(state)
        skew = xp.sum(state) / weight / len(state) * xp.sum(matrix[: len(state)] ** 2)
        terms = xp.sqrt((weight + self.step) * rates + 4 * arguments + outputs + skew)
        terms = terms + self.min_slope * arguments
        largest = xp.max(xp.abs(xp.diagonal(matrix)))
        return 2 * rounding(state) * terms + rounding(matrix) * largest


def overshoot_of(metric: Any, xp: Any) -> Any:
    """The condition number, rounded up. It is infinite for NaN, which is kept from LAPACK."""
    is_finite = xp.isfinite(metric)
    values = xp.linalg.svd(xp.where(is_finite, metric, 0), compute_uv=False)
    least = values[-1] - rounding(metric) * values[0]
    bound = xp.where(xp.all(is_finite) & (least > 0), values[0] / least, xp.inf)
    is_scalar = xp.all(metric == metric[0, 0] * xp.eye(len(metric), dtype=metric.dtype))
    return xp.where(is_scalar & (least > 0), 1.0, bound * (1 + rounding(metric)))
