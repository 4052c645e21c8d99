"""How fast a given matrix lets trajectories separate: a witness from below, a proof from above."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._balls import CertifiedBalls
from ._batching import in_turn_on_a_cpu, over_leading_axes
from ._checks import as_matrices, as_number
from ._constraint import Contraction, balls_of
from ._no_derivative import first_order_only
from ._solvers import corners
from ._solvers.best_certificate import BestCertificate, best_certificate
from ._spectral.matrices import largest_eigenvalue, matmul
from ._spectral.rounding import epsilon, tiny, unit_of
from ._status import Status, raise_on_failure

NUM_STARTS = 16
_NEWTON_STEPS = 30
_BISECTIONS = 10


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


class SlopeBracket(eqx.Module):
    """`lower ≤ m⋆ ≤ upper`. An end is infinite if not even `m = 1` can be shown to work.

    Attributes:
        lower: Every smaller `min_slope` has a witness against it.
        upper: The matrix is proved admissible for this `min_slope` and all larger ones.
    """

    lower: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]


def finite_matrices(matrix: ArrayLike) -> Array:
    matrix = as_matrices(matrix)
    is_finite = jnp.all(jnp.isfinite(matrix), axis=(-2, -1))
    return raise_on_failure(
        matrix, Status.where(jnp.all(is_finite), Status.successful, Status.nonfinite)
    )


def search(
    matrix: Array,
    balls: CertifiedBalls,
    sharpness: float | None = None,
    stop_when_clear: bool = False,
) -> BestCertificate:
    """The best certificate over the whole range of `t`, whatever δ the balls has."""
    limits = balls._replace(max_growth=jnp.zeros_like(balls.max_growth)).certificate_range(matrix)
    find = functools.partial(best_certificate, sharpness=sharpness, stop_when_clear=decides)
    return in_turn_on_a_cpu(find)(matrix, balls, *limits)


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
        unit = unit_of(matrix)
        matrix = matrix / unit
        upper, best = least_growth(matrix, balls)
        fixed, best = jax.lax.stop_gradient((matrix, best))
        corner = corners.worst_corner(fixed, balls, best.dual, NUM_STARTS)[1]
        lower = corners.top_pair(matrix, balls, corner)[0] - corners.value_error(fixed, balls)
        slopes = corners.slopes(balls, corner)
        return LogNormBounds(lower / 2 * unit, upper / 2 * unit, slopes, best.certificate * unit)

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


def _critical_slope(matrix: Array, delta: Array) -> SlopeBracket:
    unit = unit_of(matrix)
    matrix, max_growth, eps = matrix / unit, 2 * delta / unit, epsilon(matrix)
    balls_at = lambda m: CertifiedBalls.make(m, 0.0, 0.0, max_growth, matrix.dtype)
    is_small = len(matrix) <= corners.ENUMERATION_LIMIT

    def raise_lower(carry: tuple) -> tuple:
        # Along the worst direction the growth is linear in m: no smaller m than its root works.
        m, _, count = carry
        balls = balls_at(m)
        dual = None if is_small else search(matrix, balls, sharpness=1e-3).dual
        corner = corners.worst_corner(matrix, balls, dual, NUM_STARTS)[1]
        value, direction = corners.top_pair(matrix, balls, corner)
        violation = value - corners.value_error(matrix, balls) - max_growth
        fall = -2 * jnp.sum(jnp.where(corner, 0, direction * matmul(matrix, direction)))
        step = jnp.maximum(violation, 0) / (jnp.maximum(fall, 0) * (1 + 1e-3) + tiny(m))
        return m + step, (step > eps) & (m + step <= 1), count + 1

    carry = (jnp.zeros_like(max_growth), jnp.bool_(True), jnp.int32(0))
    lower = jax.lax.while_loop(lambda c: c[1] & (c[2] < _NEWTON_STEPS), raise_lower, carry)[0]

    def is_proved(m: Array) -> Array:
        balls = balls_at(m)
        if is_small:
            worst = corners.worst_corner(matrix, balls, None, NUM_STARTS)[0]
            return worst + corners.value_error(matrix, balls) <= max_growth
        return (
            balls.proved_growth(matrix, search(matrix, balls, stop_when_clear=True).certificate)
            <= max_growth
        )

    def bisect(index: Array, carry: tuple) -> tuple:
        # On the logarithm of the bracket's width, after a look at m = 1 and at the lower end.
        failing, passing, upper = carry
        middle = jnp.where(index == 0, 0, jnp.where(index == 1, -jnp.inf, (failing + passing) / 2))
        m = jnp.minimum(lower + jnp.exp(middle), 1)
        proved = is_proved(m)
        failing = jnp.where(proved | (index < 2), failing, middle)
        passing = jnp.where(proved & (index >= 2), middle, passing)
        return failing, passing, jnp.where(proved, jnp.minimum(upper, m), upper)

    carry = (
        jnp.log(jnp.full_like(max_growth, eps)),
        jnp.zeros_like(max_growth),
        jnp.full_like(max_growth, jnp.inf),
    )
    upper = jax.lax.fori_loop(0, 2 + _BISECTIONS, bisect, carry)[2]
    return SlopeBracket(jnp.where(lower > 1, jnp.inf, lower), upper)


@jax.jit
def _critical_slopes(matrix: Array, delta: Array) -> SlopeBracket:
    one = functools.partial(_critical_slope, delta=delta)
    return over_leading_axes(one, matrix.ndim - 2)(matrix)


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
    return _critical_slopes(*jax.lax.stop_gradient((matrix, jnp.asarray(delta, matrix.dtype))))
