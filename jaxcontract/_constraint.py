"""`Contraction`: what it means for a matrix to be admissible."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ._balls import CertifiedBalls
from ._checks import as_number
from ._runge_kutta import LEAST_AMPLIFICATION, STAGES, euler_growth, method_rate

_LARGEST_GROWTH = 40.0  # δ·h; beyond it e^{2δh} overflows float32


class NoInteriorError(ValueError):
    """`fact` names no argument but `delta`, so that a model can add a remedy in its own terms."""

    def __init__(self, fact: str, remedy: str = ""):
        super().__init__(f"{fact} {remedy}")
        self.fact = fact


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction:
    r"""The matrices `A` for which trajectories of `x' = -leak·x + σ(Ax + b)` obey
    `‖Δx(t)‖ ≤ exp(δt) ‖Δx(0)‖`.

    With `D` any diagonal matrix with entries in `[m, 1]`, the condition is `μ₂(DA) - leak ≤ δ` for
    the exact flow, and `‖(1 - h·leak) I + hDA‖₂ ≤ exp(δh)` for Euler steps of size `h`. The first
    does not imply the second, so neither `min_slope` nor `euler_step` has a default.

    Attributes:
        min_slope: `m`, the smallest slope of σ. Its largest must be at most 1.
        euler_step: `h` if fixed steps integrate the ODE, `None` for the exact flow.
        delta: The rate δ: negative contracts, positive bounds the growth. It may be a tracer.
        leak: The linear decay, which lets tanh and ReLU (`m = 0`) contract.
        method: `"euler"`, `"heun"` or `"rk4"`: the steps of size `h` that run. The last two are
            held to Euler's condition, at the rate that makes their own δ.

    Raises:
        ValueError: If no matrix, or only a set without interior, meets the condition.

    Example:
        >>> jc.Contraction(min_slope=0.1, euler_step=None, delta=-0.2)
        Contraction(min_slope=0.1, euler_step=None, delta=-0.2, leak=0.0, method='euler')
    """

    min_slope: float
    euler_step: float | None
    delta: Any = 0.0
    leak: float = 0.0
    method: str = "euler"

    def __post_init__(self) -> None:
        traced = isinstance(self.delta, jax.core.Tracer)
        for name in ("min_slope", "euler_step", "delta", "leak"):
            value = getattr(self, name)
            if not (name == "euler_step" and value is None) and not (name == "delta" and traced):
                object.__setattr__(self, name, as_number(value, name))
        if not 0 <= self.min_slope <= 1:
            raise ValueError(f"min_slope must lie in [0, 1], got {self.min_slope}.")
        if self.euler_step is not None and self.euler_step <= 0:
            raise ValueError(
                f"euler_step must be positive, or None for the exact flow, got {self.euler_step}."
            )
        if self.leak < 0:
            raise ValueError(f"leak must not be negative, got {self.leak}.")
        if self.method not in (STAGES if self.euler_step else ["euler"]):
            raise ValueError(
                f"method must be 'euler', or with a step 'heun' or 'rk4', got {self.method!r}."
            )
        if not traced:
            self._check_interior()
        elif self.delta.shape != ():
            raise ValueError(f"delta must be a scalar, got shape {self.delta.shape}.")

    def _check_interior(self) -> None:
        m, h = self.min_slope, self.euler_step
        if h is None:
            slowest = -self.leak if m == 0 else -math.inf
            remedy = "Raise leak or delta, or use an activation with min_slope > 0."
        else:
            floor = abs(1 - h * self.leak) * (1 - m) / (1 + m)
            floor = max(floor, 0 if self.method == "euler" else LEAST_AMPLIFICATION)
            rate = np.log(floor) / h if floor > 0 else -math.inf
            slowest = float(method_rate(self.method, rate, h, np))
            remedy = "Raise delta or min_slope, or bring euler_step·leak closer to 1."
            if abs(self.delta) * h > _LARGEST_GROWTH:
                raise ValueError(f"|delta| must be at most {_LARGEST_GROWTH / h:g} for this step.")
        if self.delta <= slowest:
            kind = "empty" if self.delta < slowest else "degenerate (it has no interior)"
            fact = f"The set of weights is {kind}: delta must exceed {slowest + 0.0:.6g}."
            raise NoInteriorError(fact, remedy)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        # A number stays static, so that float32 never rounds it; only a tracer is a leaf.
        traced = not isinstance(self.delta, float)
        static = (self.min_slope, self.euler_step, self.leak, self.method)
        return ((self.delta,), static) if traced else ((), (*static, self.delta))

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: tuple) -> "Contraction":
        self = object.__new__(cls)  # JAX unflattens with placeholders, which must not be checked
        names = "min_slope", "euler_step", "leak", "method", "delta"
        self.__dict__.update(zip(names, (*static, *leaves), strict=True))
        return self


def balls_of(constraint: Contraction, dtype: DTypeLike) -> CertifiedBalls:
    """The constraint as arrays of `dtype`, to pass to a jitted function."""
    if not isinstance(constraint, Contraction):
        raise TypeError(f"constraint must be a jaxcontract.Contraction, got {constraint!r}.")
    rate: Any = constraint.delta
    h, leak = constraint.euler_step or 0.0, constraint.leak
    xp: Any = np if isinstance(rate, float) else jnp
    rate = np.float64(rate) if xp is np else jnp.asarray(rate).astype(dtype)
    growth = euler_growth(constraint.method, xp.expm1(rate * h), xp) / h if h else rate
    max_growth = (growth + leak) * (2 + h * (growth - leak))
    if leak and (h or xp is jnp):
        # Either factor can cancel, so round down by the size of their terms.
        terms = xp.abs(growth) + leak
        error = 2 * float(jnp.finfo(rate.dtype).eps) * terms * (2 + h * terms)
        max_growth = max_growth - (error if xp is np else jax.lax.stop_gradient(error))
    return CertifiedBalls.make(constraint.min_slope, h, leak, max_growth, dtype, xp)
