"""`verify`: an independent last word on a stored matrix, in float64 on the host."""

import dataclasses
import decimal
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ._balls import CertifiedBalls
from ._checks import check_certificate, check_square, check_stack
from ._constraint import Contraction, balls_of
from ._runge_kutta import method_rate
from ._solvers import corners
from ._solvers.best_certificate import search

_THOROUGH_LIMIT = 256  # above this size the search stops once the verdict is clear
_LARGEST_ENTRY = 1e100
_NEGLIGIBLE = 1e-140  # beside the largest entry. XLA takes the square of a smaller number for 0.
FOR_THE_FLOW = " for the exact flow"


def outward(bound: float, rounding: str = decimal.ROUND_CEILING) -> str:
    """Six digits of a bound, rounded so that it still holds."""
    # From the shortest repr, so that a bound equal to δ = -0.2 is printed as that.
    return f"{float(decimal.Context(6, rounding).create_decimal(repr(float(bound)))):.6g}"


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """What is known about a matrix. It is truthy only when proved.

    For a stack of matrices it describes the stack: proved when all are, with the largest bounds.

    Attributes:
        status: `"proved"`, `"refuted"`, or `"unknown"` when δ lies between the bounds.
        lower: The rate that the witness attains, so the true rate is no lower. For Heun's method
            and RK4 it is the least that Euler's condition could prove.
        upper: The rate that is proved. For a weight with no `slopes`, both bound its norm.
        slopes: The diagonal of the witness `D`, or `None`.
        exact_flow: Whether it is about the exact flow, and not about any solver's steps.
        stack_size: The number of separate matrices that it describes.
        overshoot: For an MLP, the factor before `exp(upper · t)`.
    """

    status: Literal["proved", "refuted", "unknown"]
    lower: float
    upper: float
    slopes: np.ndarray | None = None
    exact_flow: bool = False
    stack_size: int = 1
    overshoot: float = 1.0

    def __bool__(self) -> bool:
        return self.status == "proved"

    def __str__(self) -> str:
        scope = FOR_THE_FLOW * self.exact_flow
        scope += f", as a stack of {self.stack_size} separate matrices" * (self.stack_size > 1)
        lower = outward(self.lower, decimal.ROUND_FLOOR)
        name = "norm" if self.slopes is None else "rate"
        factor = f", with overshoot {outward(self.overshoot)}" * (self.overshoot > 1)
        return f"{self.status}{scope}: {lower} <= {name} <= {outward(self.upper)}{factor}"

    @classmethod
    def of(cls, lower: float, upper: float, limit: float, **fields: Any) -> "Verdict":
        """The verdict on a quantity that lies in `[lower, upper]` and must not exceed `limit`."""
        status: Any = "proved" if upper <= limit else "refuted" if lower > limit else "unknown"
        return cls(status, lower, upper, **fields)


def worst_of(verdicts: list[Verdict]) -> Verdict:
    """The verdict on a stack."""
    statuses = {verdict.status for verdict in verdicts}
    return dataclasses.replace(
        max(verdicts, key=lambda verdict: verdict.lower),
        status=min(statuses, key=["refuted", "unknown", "proved"].index),
        upper=max(verdict.upper for verdict in verdicts),
        overshoot=max(verdict.overshoot for verdict in verdicts),
        stack_size=len(verdicts),
    )


@jax.jit
def _check(matrix: Array, balls: CertifiedBalls, t: Array) -> tuple[Array, Array]:
    # Half a margin: `project` in float64 had a whole one, by arithmetic that may round otherwise.
    return balls.proves(matrix, t, 0.5), balls.proved_growth(matrix, t)


@jax.jit
def _search(matrix: Array, balls: CertifiedBalls) -> Any:
    return search(matrix, balls, stop_when_clear=len(matrix) > _THOROUGH_LIMIT)


@functools.partial(jax.jit, static_argnums=3)
def _bracket(
    matrix: Array, balls: CertifiedBalls, dual: Array | None, starts: int, upper: Array, lost: Array
) -> tuple:
    value, corner = corners.worst_corner(matrix, balls, dual, starts)
    error = corners.value_error(matrix, balls) + lost
    # With one corner, or all corners equal, any search is an enumeration.
    is_exact = (len(matrix) <= corners.ENUMERATION_LIMIT) | (balls.r == 0) | jnp.all(matrix == 0)
    upper = jnp.where(is_exact, jnp.minimum(upper + lost, value + error), upper + lost)
    return balls.rate(value - error, -1), balls.rate(upper), upper <= balls.max_growth, corner


def _verify_one(matrix: np.ndarray, constraint: Contraction, t: np.ndarray | None) -> Verdict:
    # NumPy does the scaling, since XLA takes a denormal number for 0.
    balls, step = balls_of(constraint, jnp.float64), constraint.euler_step or 0.0
    size = max(np.abs(matrix).max(), max(abs(balls.max_growth), balls.leak) / _LARGEST_ENTRY)
    unit = math.ldexp(1, math.frexp(size)[1] - 1)
    given = np.append(matrix, [constraint.delta, constraint.leak])
    is_lost = np.any((given != 0) & (np.abs(given) / unit < _NEGLIGIBLE))
    lost = 4 * matrix.size * _NEGLIGIBLE * bool(is_lost or (step and step * unit < _NEGLIGIBLE))
    scaled, balls = matrix / unit, balls.rescaled(np.float64(unit))
    proved, growth, dual = False, np.inf, None
    if t is not None:
        proved, growth = _check(scaled, balls, t / unit)
    if not proved:
        best = _search(scaled, balls)
        proved, found_growth = _check(scaled, balls, best.certificate)
        growth, dual = min(growth, found_growth), best.dual
    starts = corners.NUM_STARTS if dual is not None and len(matrix) <= _THOROUGH_LIMIT else 2
    *rates, fits, corner = _bracket(scaled, balls, dual, starts, jnp.float64(growth), lost)
    lower, upper = (
        # A rate that underflows on its way back must keep its side of zero.
        method_rate(constraint.method, np.nextafter(rate * unit, sign * np.inf), step, np, sign)
        for rate, sign in zip(map(float, rates), (-1, 1), strict=True)
    )
    upper = min(upper, constraint.delta) if proved or fits else upper
    slopes = np.where(corner, 1.0, constraint.min_slope)
    return Verdict.of(
        float(lower), float(upper), constraint.delta, slopes=slopes, exact_flow=not step
    )


def as_host_matrices(matrix: ArrayLike) -> np.ndarray:
    if isinstance(matrix, jax.core.Tracer):
        raise TypeError("verify runs on the host, so it cannot be called under jit, vmap or grad.")
    if np.iscomplexobj(matrix):
        raise TypeError("matrix must be real, but it is complex.")
    values = np.asarray(matrix, np.float64)
    if not np.all(np.isfinite(values)):
        raise ValueError("matrix contains NaN or Inf.")
    if np.any(np.abs(values) > _LARGEST_ENTRY):
        raise ValueError(f"matrix has entries beyond the limit of {_LARGEST_ENTRY:g}.")
    return values


def verify_each(
    of_one: Callable[[np.ndarray, Any], Verdict], weight: Any, t: Any, stack: tuple[int, ...]
) -> Verdict:
    """The verdict on a stack, from those on each weight and its certificate, if any, in float64."""
    weights, certificates = (
        as_host_matrices(weight),
        None if t is None else np.asarray(t, np.float64),
    )
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(cpu), np.errstate(all="ignore"):
        return worst_of(
            [
                of_one(weights[i], None if certificates is None else certificates[i])
                for i in np.ndindex(stack)
            ]
        )


def verify(
    matrix: ArrayLike,
    constraint: Contraction,
    certificate: ArrayLike | None = None,
    *,
    stacked: bool = False,
) -> Verdict:
    """Prove or refute that a matrix, exactly as stored, is admissible.

    Up to n = 14 every corner is checked, and only a matrix within rounding of the boundary is
    unknown. Above that, a proof needs a certificate and a refutation needs a witness.

    Args:
        matrix: A square matrix.
        constraint: The condition to check.
        certificate: A certificate to try first. If there is none or it fails, one is searched for.
        stacked: Whether leading axes are separate matrices.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=0.1)
        >>> jc.verify(-5 * jnp.eye(3), constraint).status
        'proved'
        >>> jc.verify(-25 * jnp.eye(3), constraint).status  # fine for the flow, too stiff for Euler
        'refuted'
    """
    check_square(np.shape(matrix), "matrix")
    check_stack(np.shape(matrix), "matrix", stacked)
    if certificate is not None:
        check_certificate(np.shape(certificate), np.shape(matrix))
    of_one = lambda matrix, t: _verify_one(matrix, constraint, t)
    return verify_each(of_one, matrix, certificate, np.shape(matrix)[:-2])
