"""How fast a given matrix lets trajectories separate: a witness from below, a proof from above."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._balls import CertifiedBalls
from ._batching import over_leading_axes
from ._checks import as_matrices
from ._constraint import Contraction, balls_of
from ._no_derivative import first_order_only
from ._solvers import corners
from ._solvers.best_certificate import BestCertificate, search
from ._spectral.matrices import largest_eigenvalue
from ._spectral.rounding import epsilon, tiny, unit_of
from ._status import Status, raise_on_failure


class LogNormBounds(eqx.Module):
    """`lower ≤ max_D μ₂(DA) ≤ upper`.

    Attributes:
        lower: `μ₂(DA)` for the witness. It is the maximum itself up to n = 14.
        upper: The bound that `certificate` proves. It is differentiable.
        slopes: The diagonal of the witness `D`.
        certificate: The best `t` found.
    """

    lower: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]
    slopes: Float[Array, "*batch n"]
    certificate: Float[Array, "*batch n"]


def finite_matrices(matrix: ArrayLike) -> Array:
    matrix = as_matrices(matrix)
    status = Status.where(jnp.all(jnp.isfinite(matrix)), Status.successful, Status.nonfinite)
    return raise_on_failure(matrix, status)


@jax.custom_jvp
def least_growth(matrix: Array, balls: CertifiedBalls) -> tuple[Array, BestCertificate]:
    best = search(matrix, balls)
    return balls.proved_growth(matrix, best.certificate), best


@least_growth.defjvp
def _least_growth_jvp(primals: tuple, tangents: tuple) -> tuple:
    matrix, balls = first_order_only(primals)
    max_growth, best = least_growth(matrix, balls)
    # The envelope theorem. The top eigenvalue is multiple at the best t, so it takes the dual,
    # which is most accurate from a barrier that is not pushed to the limit of the precision.
    t, dual, _ = search(matrix, balls, sharpness=epsilon(matrix) ** 0.6)
    slope = jax.grad(lambda b: jnp.sum(dual * balls.growth(b, t).matrix))(matrix)
    zeros = jax.tree.map(jnp.zeros_like, best)
    return (max_growth, best), (jnp.sum(slope * tangents[0]), zeros)


def log_norm(matrix: ArrayLike) -> Float[Array, "*batch"]:
    """The logarithmic 2-norm `μ₂(A) = λ_max((A + Aᵀ)/2)`, over any leading axes.

    Example:
        >>> float(jc.log_norm(jnp.array([[-1.0, 2.0], [-2.0, -1.0]])))
        -1.0
    """
    matrix = finite_matrices(matrix)
    return over_leading_axes(largest_eigenvalue, matrix.ndim - 2)(matrix)


@jax.jit
def _log_norm_bounds(matrix: Array, balls: CertifiedBalls) -> LogNormBounds:
    def bound(matrix: Array) -> LogNormBounds:
        unit = jnp.maximum(unit_of(matrix), tiny(matrix))
        matrix = matrix / unit
        upper, best = least_growth(matrix, balls)
        fixed, best = jax.lax.stop_gradient((matrix, best))
        _, corner = corners.worst_corner(fixed, balls, best.dual)
        lower = corners.top_pair(matrix, balls, corner)[0] - corners.value_error(fixed, balls)
        # XLA reads and writes denormal numbers as zero: in each entry, and in the result.
        flushed = (len(matrix) + 2) * tiny(matrix)
        lower, upper = lower / 2 * unit - flushed, upper / 2 * unit + flushed
        return LogNormBounds(lower, upper, corners.slopes(balls, corner), best.certificate * unit)

    return over_leading_axes(bound, matrix.ndim - 2)(matrix)


def log_norm_bounds(matrix: ArrayLike, *, min_slope: float) -> LogNormBounds:
    """Bracket the worst logarithmic norm, `max μ₂(DA)` over diagonal `D` in `[min_slope, 1]`.

    Example:
        >>> bounds = jc.log_norm_bounds(jnp.array([[-1.0, 2.0], [-2.0, -1.0]]), min_slope=0.1)
        >>> print(f"{bounds.lower:.3f} {bounds.upper:.3f}")
        0.456 0.456
    """
    matrix = finite_matrices(matrix)
    any_rate = Contraction(min_slope=min_slope, euler_step=None, delta=1.0)
    return _log_norm_bounds(matrix, balls_of(any_rate, matrix.dtype))
