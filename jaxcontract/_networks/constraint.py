"""`MLPContraction`: what it means for an MLP vector field to be admissible."""

import dataclasses
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from .._checks import as_number
from .._constraint import Contraction, NoInteriorError, balls_of
from .._runge_kutta import method_rate

MAX_OVERSHOOT = 1e4  # beyond it, float32 cannot invert the metric to the 1 % that slack allows for
MAX_FULL_METRIC = 64  # states. The search for a full metric costs their sixth power.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLPContraction:
    """The fields `x' = linear·x - leak·x + MLP(x)` whose trajectories obey
    `‖Δx(t)‖ ≤ max_overshoot · exp(δt) ‖Δx(0)‖`.

    Every layer but the last is followed by an entrywise activation with slopes in `[min_slope, 1]`.
    The field contracts in a norm `‖SΔx‖`, and `S` is found with the rest of the certificate.

    Attributes:
        euler_step: `h` if fixed steps integrate the ODE, `None` for the exact flow.
        delta: The rate δ: negative contracts, positive bounds the growth.
        leak: A fixed linear decay. A field needs this or a linear term to contract.
        max_overshoot: The cap on the condition number of `S`. 1 is the Euclidean norm.
        min_slope: The smallest slope of the activations. 0 covers ReLU, tanh, softplus and ELU.
        method: `"euler"`, `"heun"` or `"rk4"`: the steps of size `h` that run.
    """

    euler_step: float | None
    delta: float = 0.0
    leak: float = 0.0
    max_overshoot: float = 100.0
    min_slope: float = 0.0
    method: str = "euler"

    def __post_init__(self) -> None:
        for name in ("euler_step", "delta", "leak", "max_overshoot", "min_slope"):
            if not (name == "euler_step" and self.euler_step is None):
                object.__setattr__(self, name, as_number(getattr(self, name), name))
        if not 0 <= self.min_slope <= 1:
            raise ValueError(f"min_slope must lie in [0, 1], got {self.min_slope}.")
        if not 1 <= self.max_overshoot <= MAX_OVERSHOOT:
            raise ValueError(
                f"max_overshoot must lie in [1, {MAX_OVERSHOOT:g}], got {self.max_overshoot}."
            )
        try:
            self._linear(min_slope=1, leak=self.leak)
        except NoInteriorError as error:
            raise NoInteriorError(error.fact, "Raise delta, or shorten euler_step.") from None

    def _linear(self, **changes: Any) -> Contraction:
        same = {"euler_step": self.euler_step, "delta": self.delta, "method": self.method}
        return Contraction(**same | changes)  # type: ignore[arg-type]

    @property
    def is_euclidean(self) -> bool:
        return self.max_overshoot < 1.01

    def check_leak_suffices(self) -> None:
        """For a field without a linear term."""
        try:
            self._linear(min_slope=0, leak=self.leak)
        except NoInteriorError as error:
            raise NoInteriorError(
                "An MLP alone cannot contract, since its units can all saturate, and with "
                f"leak={self.leak:g} nothing else does it. {error.fact}",
                "Add a trained term F @ x to the field and pass Layers(..., linear=F), or subtract "
                "leak * x and pass MLPContraction(leak=...), between -delta and 1 / euler_step.",
            ) from None

    def growth(self, dtype: DTypeLike, delta: Any = None) -> Any:
        """`(ρ² - 1)/h` for the Euler step that gives δ, or `2δ` for the flow."""
        delta = self.delta if delta is None else delta
        return balls_of(self._linear(min_slope=1, delta=delta), dtype).max_growth

    def rate(self, growth: float, towards: int = 1) -> float:
        """The inverse of `growth`, rounded up, or down if `towards` is -1."""
        h, nudge = self.euler_step, 4 * np.finfo(float).eps * towards
        if h is None or growth == np.inf:
            return float(growth / 2)
        euler = np.log1p(max(h * growth + nudge * abs(h * growth), -1)) / (2 * h)
        return float(method_rate(self.method, euler * (1 + nudge * np.sign(euler)), h, np, towards))
