"""What an Euler step's amplification `1 + g` proves about a Heun or RK4 step of the same length.

The step amplifies by at most `Σₖ gᵏ/k!`, summed up to the number of stages. For RK4 that is false
if `g > 0`, and true again with `5g/4` in place of `g`. The manual has the proof.
"""

import math
from typing import Any

STAGES = {"euler": 1, "heun": 2, "rk4": 4}
LEAST_AMPLIFICATION = 0.01  # of an Euler step; towards 0, Heun's bound is too flat to invert
_NEWTON_STEPS = 16


def exp_series(z: Any, degree: int) -> Any:
    """`Σₖ zᵏ/k!` for `k` from 1 to `degree`."""
    total = 0 * z
    for k in range(degree, 0, -1):
        total = z / k * (1 + total)
    return total


def _stretch(method: str, growth: Any, xp: Any) -> Any:
    return xp.where(growth > 0, 1.25 if method == "rk4" else 1.0, xp.ones_like(growth))


def method_rate(method: str, rate: Any, step: float, xp: Any, towards: int = 1) -> Any:
    """The method's δ from Euler's, rounded up, or down if `towards` is -1. `xp` is a NumPy."""
    if method == "euler":
        return rate
    growth = xp.expm1(rate * step)
    rate = xp.log1p(exp_series(growth * _stretch(method, growth, xp), STAGES[method])) / step
    return rate * (1 + 16 * float(xp.finfo(rate.dtype).eps) * towards * xp.sign(rate))


def euler_growth(method: str, growth: Any, xp: Any) -> Any:
    """The `g` that keeps a step's amplification at `1 + growth`, rounded down; NaN if none does."""
    if method == "euler":
        return growth
    stages = STAGES[method]
    slope = lambda g: 1 + exp_series(g, stages - 1)
    # The series is convex, and both terms of the minimum lie above the root.
    g = xp.minimum(growth, xp.maximum(math.factorial(stages) * growth, 1) ** (1 / stages))
    for _ in range(_NEWTON_STEPS):
        g = g - (exp_series(g, stages) - growth) / slope(g)
    g = g - 8 * float(xp.finfo(g.dtype).eps) * xp.abs(growth) / slope(g)
    is_reachable = growth >= exp_series(LEAST_AMPLIFICATION - 1, stages)
    return xp.where(is_reachable, g / _stretch(method, g, xp), xp.nan)
