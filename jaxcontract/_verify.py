"""`verify`: an independent last word on a stored matrix, in float64 on the host."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ._balls import CertifiedBalls
from ._checks import check_certificate, check_square
from ._constraint import Contraction, balls_of
from ._solvers import corners
from ._solvers.best_certificate import search
from ._spectral.rounding import unit_of

_THOROUGH_LIMIT = 256  # above this size the search stops once the verdict is clear
_LARGEST_ENTRY = 1e100


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """What is known about a matrix. It is truthy only when proved.

    For a stack of matrices it describes the stack: proved when all are, with the largest bounds.

    Attributes:
        status: `"proved"`, `"refuted"`, or `"unknown"` when δ lies between the bounds.
        lower: The rate that the witness attains, so the true rate is no lower.
        upper: The rate that is proved. For a `NormCapped` weight both bound the norm.
        slopes: The diagonal of the witness `D`; `None` for a `NormCapped` weight.
    """

    status: Literal["proved", "refuted", "unknown"]
    lower: float
    upper: float
    slopes: np.ndarray | None = None

    def __bool__(self) -> bool:
        return self.status == "proved"

    @classmethod
    def of(cls, lower: float, upper: float, limit: float, slopes: np.ndarray | None) -> "Verdict":
        if upper <= limit:
            return cls("proved", lower, upper, slopes)
        return cls("refuted" if lower > limit else "unknown", lower, upper, slopes)


@jax.jit
def _check(matrix: Array, balls: CertifiedBalls, t: Array) -> tuple[Array, Array]:
    # Half a margin: `project` in float64 had a whole one, by arithmetic that may round otherwise.
    return balls.proves(matrix, t, 0.5), balls.proved_growth(matrix, t)


@jax.jit
def _search(matrix: Array, balls: CertifiedBalls) -> Any:
    return search(matrix, balls, stop_when_clear=len(matrix) > _THOROUGH_LIMIT)


@functools.partial(jax.jit, static_argnums=3)
def _bracket(
    matrix: Array, balls: CertifiedBalls, dual: Array | None, starts: int, upper: Array
) -> tuple:
    value, corner = corners.worst_corner(matrix, balls, dual, starts)
    error = corners.value_error(matrix, balls)
    # With one corner, or all corners equal, any search is an enumeration.
    is_exact = (len(matrix) <= corners.ENUMERATION_LIMIT) | (balls.r == 0) | jnp.all(matrix == 0)
    upper = jnp.where(is_exact, jnp.minimum(upper, value + error), upper)
    return balls.rate(value - error, -1), balls.rate(upper), upper <= balls.max_growth, corner


def _verify_one(matrix: np.ndarray, constraint: Contraction, t: np.ndarray | None) -> Verdict:
    unit = float(unit_of(jnp.asarray(matrix)))
    scaled, balls = jnp.asarray(matrix / unit), balls_of(constraint, jnp.float64)
    balls = balls.rescaled(jnp.asarray(unit))
    proved, max_growth, dual = False, np.inf, None
    if t is not None:
        proved, max_growth = _check(scaled, balls, t / unit)
    if not proved:
        found, dual, _ = _search(scaled, balls)
        proved, found_growth = _check(scaled, balls, found)
        max_growth = min(max_growth, found_growth)
    starts = corners.NUM_STARTS if dual is not None and len(matrix) <= _THOROUGH_LIMIT else 2
    lower, upper, fits, corner = _bracket(scaled, balls, dual, starts, jnp.float64(max_growth))
    upper = float(upper) * unit
    if proved or fits:
        upper = min(upper, constraint.delta)
    slopes = np.where(corner, 1.0, constraint.min_slope)
    return Verdict.of(float(lower) * unit, upper, constraint.delta, slopes)


def as_host_matrices(matrix: ArrayLike, name: str = "matrix") -> np.ndarray:
    if isinstance(matrix, jax.core.Tracer):
        raise TypeError("verify runs on the host, so it cannot be called under jit, vmap or grad.")
    if np.iscomplexobj(matrix):
        raise TypeError(f"{name} must be real, but it is complex.")
    values = np.asarray(matrix, np.float64)
    if not np.all(np.isfinite(values)):
        raise ValueError(f"{name} contains NaN or Inf.")
    if np.any(np.abs(values) > _LARGEST_ENTRY):
        raise ValueError(f"{name} has entries beyond the limit of {_LARGEST_ENTRY:g}.")
    return values


def verify(
    matrix: ArrayLike, constraint: Contraction, certificate: ArrayLike | None = None
) -> Verdict:
    """Prove or refute that a matrix, exactly as stored, is admissible.

    Up to n = 14 every corner is checked, and only a matrix within rounding of the boundary is
    unknown. Above that, a proof needs a certificate and a refutation needs a witness.

    Args:
        matrix: A square matrix, or a stack of them.
        constraint: The condition to check.
        certificate: A certificate to try first. If there is none or it fails, one is searched for.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=0.1)
        >>> jc.verify(-5 * jnp.eye(3), constraint).status
        'proved'
        >>> jc.verify(-25 * jnp.eye(3), constraint).status  # fine for the flow, too stiff for Euler
        'refuted'
    """
    check_square(np.shape(matrix), "matrix")
    matrices = as_host_matrices(matrix)
    certificates = None if certificate is None else np.asarray(certificate, np.float64)
    if certificates is not None:
        check_certificate(certificates.shape, matrices.shape)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        verdicts = [
            _verify_one(matrices[i], constraint, None if certificates is None else certificates[i])
            for i in np.ndindex(matrices.shape[:-2])
        ]
    worst = max(verdicts, key=lambda verdict: verdict.lower)
    upper = max(verdict.upper for verdict in verdicts)
    return Verdict.of(worst.lower, upper, constraint.delta, worst.slopes)
