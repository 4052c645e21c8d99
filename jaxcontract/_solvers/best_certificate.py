"""The certificate that proves the best rate for a fixed matrix, by a barrier method.

With `g = t / (1 - c²ht)`, `U = r (αI + chB)` and `G = diag(g)`, the matrix to be bounded is
`S = const + UᵀGU + BᵀG⁻¹B`, which is convex in `log g`. Newton's method minimises
`min_λ λ - μ log det(λI - S)` for a falling `μ`; each step costs O(n³).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._balls import CertifiedBalls
from .._batching import in_turn_on_a_cpu
from .._control_flow import bounded_loop, vary_together
from .._spectral.matrices import add_diagonal, compose, eigh, matmul
from .._spectral.rounding import epsilon, tiny

_MAX_STEPS = 150
_SHRINK = 6.0  # of μ, once Newton's method has nearly settled
_LONGEST_STEP = 3.0  # in log g


class BestCertificate(NamedTuple):
    certificate: Float[Array, " n"]
    dual: Float[Array, "n n"]  # of trace 1, on the top eigenspace: the derivative of λ_max by S
    floor: Float[Array, ""]  # an estimate of the R₀ that no certificate goes below


class _Point(NamedTuple):
    log_g: Float[Array, " n"]
    values: Float[Array, " n"]
    vectors: Float[Array, "n n"]


class _Descent(NamedTuple):
    point: _Point
    mu: Float[Array, ""]
    damping: Float[Array, ""]
    floor: Float[Array, ""]
    is_done: Bool[Array, ""]


def _smoothed(values: Array, mu: Array) -> tuple[Array, Array]:
    """The barrier's stand-in for `max(values)`, and its derivative, which sums to 1."""
    gaps = (values[-1] - values) / mu

    def newton(level: Array, _: Array) -> Array:
        # 1/Σ is concave in the level, so Newton's method on it rises to the root.
        total, slope = jnp.sum(1 / (level + gaps)), jnp.sum(1 / (level + gaps) ** 2)
        return level + (total - 1) * total / slope

    level = bounded_loop(newton, jnp.ones_like(gaps[0]), 8)
    return values[-1] + mu * (level - jnp.sum(jnp.log(level + gaps))), 1 / (level + gaps)


def best_certificate(
    matrix: Float[Array, "n n"],
    balls: CertifiedBalls,
    low: ArrayLike,
    high: ArrayLike,
    *,
    sharpness: float | None = None,
    stop_when_clear: bool = False,
) -> BestCertificate:
    """Minimise the proved `R₀` over `low ≤ t ≤ high`, to a relative accuracy of `sharpness`.

    With `stop_when_clear`, stop once it is clear on which side of the balls' `R₀` the minimum lies.
    """
    eps, inverse_pole = epsilon(matrix), balls.c**2 * balls.h
    rising = balls.r * add_diagonal(balls.c * balls.h * matrix, balls.alpha)
    bottom, top = (jnp.log(t / (1 - inverse_pole * t)) for t in (low, high))

    def certificate(log_g: Array) -> Array:
        return jnp.clip(1 / (jnp.exp(-log_g) + inverse_pole), low, high)

    def evaluate(log_g: Array) -> _Point:
        log_g = jnp.clip(jnp.nan_to_num(log_g), bottom, top)
        return _Point(log_g, *eigh(balls.growth(matrix, certificate(log_g)).matrix))

    def newton(point: _Point, mu: Array) -> tuple[Array, Array]:
        """The Newton step and its squared decrement."""
        weights, root = _smoothed(point.values, mu)[1], jnp.exp(point.log_g / 2)[:, None]
        basis = point.vectors * jnp.sqrt(weights)[None, :]
        up, down = matmul(rising * root, basis), matmul(matrix / root, basis)
        rises, falls = jnp.sum(up**2, axis=1), jnp.sum(down**2, axis=1)
        with_level = matmul(up**2 - down**2, weights)
        mixed = matmul(up, down.T) ** 2
        hessian = matmul(up, up.T) ** 2 + matmul(down, down.T) ** 2 - mixed - mixed.T
        hessian = (hessian - jnp.outer(with_level, with_level) / jnp.sum(weights**2)) / mu
        ridge = 4 * eps * (rises + falls) ** 2 / mu + eps * mu
        hessian = add_diagonal(hessian, rises + falls + ridge)
        gradient = rises - falls
        free = jnp.where(gradient > 0, point.log_g > bottom, point.log_g < top)
        hessian = jnp.where(free[:, None] & free[None], hessian, jnp.diag(jnp.ones_like(gradient)))
        step = -jax.scipy.linalg.solve(hessian, jnp.where(free, gradient, 0), assume_a="pos")
        step = jnp.nan_to_num(step, posinf=0, neginf=0)
        return step, -jnp.sum(step * gradient) / mu

    rows = [jnp.sum(part**2, axis=1) + tiny(matrix) for part in (matrix, rising)]
    start = evaluate((jnp.log(rows[0]) - jnp.log(rows[1])) / 2)
    size = jnp.max(jnp.abs(start.values)) + tiny(matrix) ** 0.5
    last_mu = (sharpness or 8 * eps) * size

    def advance(old: _Descent, _: Array) -> _Descent:
        point, mu, damping, floor, _ = old
        step, decrement = newton(point, mu)
        length = damping * jnp.minimum(1, _LONGEST_STEP / (jnp.max(jnp.abs(step)) + tiny(mu)))
        trial = evaluate(point.log_g + length * step)
        gain = _smoothed(point.values, mu)[0] - _smoothed(trial.values, mu)[0]
        accepted = gain > 0.01 * length * decrement * mu - 4 * eps * size
        floor = jnp.where(decrement < 1, point.values[-1] - 2 * len(step) * mu, floor)
        is_stuck = damping < 1e-4
        # Rounding in the eigenvalues limits how small the decrement can get.
        done = (mu <= last_mu) & ((decrement < (10 * eps * size / mu) ** 2) | is_stuck)
        point = optax.tree.where(accepted, trial, point)
        if stop_when_clear:
            is_below = point.values[-1] < balls.max_growth - 1e4 * eps * size
            done |= is_below | (floor > balls.max_growth)
        mu = jnp.where((decrement < 1) | is_stuck, jnp.maximum(mu / _SHRINK, last_mu), mu)
        damping = jnp.where(accepted, jnp.minimum(1, 4 * damping), damping / 4)
        return _Descent(point, mu, jnp.where(is_stuck, 1, damping), floor, done)

    first = _Descent(start, size / 20, jnp.ones_like(size), -jnp.inf * size, jnp.bool_(False))
    point, mu, _, floor, _ = bounded_loop(advance, first, _MAX_STEPS, lambda new: new.is_done)
    dual = compose(point.vectors, _smoothed(point.values, mu)[1])
    return BestCertificate(certificate(point.log_g), dual, floor)


def search(
    matrix: Array,
    balls: CertifiedBalls,
    sharpness: float | None = None,
    stop_when_clear: bool = False,
) -> BestCertificate:
    """The best certificate over the whole range of `t`, whatever δ the balls have."""
    limits = balls._replace(max_growth=jnp.zeros_like(balls.max_growth)).certificate_range(matrix)
    find = functools.partial(best_certificate, sharpness=sharpness, stop_when_clear=stop_when_clear)
    return in_turn_on_a_cpu(find)(*vary_together((matrix, balls, *limits)))
