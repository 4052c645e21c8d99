"""Follow the nearest admissible matrix through training, with a little work at each step.

The matrix is moved into the ball of the current `t`, and `t` drifts down the gradient of half the
squared displacement, so that the ball goes where the optimiser is pushing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._balls import CertifiedBalls
from .._spectral.ball import Excess
from .._spectral.clip import Store, clip_by_products, excess_part
from .._spectral.matrices import add_diagonal, diagonal, matmul, norm
from .._spectral.rounding import tiny

_LONGEST_DRIFT = 0.05  # in one step, of the distance to the nearer end of the range of t
_GAIN_UP, _GAIN_DOWN = 1.05, 0.7
_MOMENTUM = 0.8  # the gain is limited by the stiffest direction of t; this speeds up the rest
_DIAGONAL_STEPS = 10


class Drift(NamedTuple):
    """The move of `t` that the next step makes: `-gain · velocity`, in units of its room."""

    slope: Float[Array, " n"]
    velocity: Float[Array, " n"]
    gain: Float[Array, ""]

    @classmethod
    def start(cls, t: Float[Array, "*batch n"]) -> "Drift":
        return cls(jnp.zeros_like(t), jnp.zeros_like(t), jnp.ones(t.shape[:-1], t.dtype))

    def follow(self, slope: Array) -> "Drift":
        """Speed up while successive slopes agree, and back off when they swing."""
        slope = jnp.nan_to_num(slope, posinf=0, neginf=0)
        velocity = slope + _MOMENTUM * self.velocity
        agreement = jnp.sum(slope * self.slope)
        can_grow = (agreement > 0) & (self.gain * norm(velocity) < _LONGEST_DRIFT)
        gain = jnp.where(can_grow, self.gain * _GAIN_UP, self.gain)
        return Drift(
            slope, velocity, jnp.clip(jnp.where(agreement < 0, gain * _GAIN_DOWN, gain), 0.01, 1e12)
        )


class Tracked(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    slope: Float[Array, " n"]  # for `Drift.follow`
    proved: Bool[Array, ""]
    slow: Bool[Array, ""]


def _room(balls: CertifiedBalls, t: Array, low: Array, high: Array) -> Array:
    """The scale on which the ball changes with `t`: the distance to the nearer end of its range."""
    return jnp.maximum(jnp.minimum(t - low, high - t), 1e-3 * balls.r * t)


def drifted(balls: CertifiedBalls, matrix: Array, t: Array, drift: Drift) -> Float[Array, " n"]:
    low, high = balls.certificate_range(matrix)
    move = jnp.clip(drift.gain * drift.velocity, -_LONGEST_DRIFT, _LONGEST_DRIFT)
    # When δ falls past t, the ball at the very end of the range would flatten the matrix.
    restart = jnp.minimum(1.2 * low, (low + high) / 2)
    t = jnp.where(t > 0.999 * low, t - move * _room(balls, t, low, high), restart)
    return jnp.clip(t, low, high)


def _slopes(balls: CertifiedBalls, matrix: Array, t: Array, normal: Array) -> tuple[Array, Array]:
    """The derivatives of `⟨normal, X⟩` by the matrix's diagonal and by `t`."""
    ball = balls.at(t)
    left_rate, right_rate = balls.log_slopes(t)
    products = normal * ball.normalise(matrix)
    by_diagonal = diagonal(normal) * ball.left * ball.right
    by_scales = jnp.sum(products, axis=1) * left_rate + jnp.sum(products, axis=0) * right_rate
    return by_diagonal, by_scales + balls.centre_slope * by_diagonal


def track_full(
    balls: CertifiedBalls, matrix: Array, t: Array, moved: Array, store: Store, at_once: bool
) -> Tracked:
    """Clip into the ball of `t`. In its coordinates the matrix is within `moved` of it."""
    ball = balls.at(t)
    clipped = clip_by_products(ball, matrix, moved, store)
    # For the displacement as the Frobenius norm measures it, in units of the ball's mean radius.
    unit = jnp.mean(ball.left * ball.right)
    normal = ball.unscale((matrix - clipped.matrix) * unit) * unit
    slope = _slopes(balls, clipped.matrix, t, normal)[1]
    slope = slope * _room(balls, t, *balls.certificate_range(matrix))
    return Tracked(clipped.matrix, t, slope, clipped.proved, clipped.slow)


def track_diagonal(
    balls: CertifiedBalls, matrix: Array, t: Array, moved: Array, store: Store
) -> Tracked:
    """Polyak steps on the diagonal and `t` together, until the check passes. It may give up."""
    low, high = balls.certificate_range(matrix)

    def examine(matrix: Array, t: Array) -> tuple[Excess, Array]:
        excess = balls.at(t).excess(matrix)
        return excess, excess.is_negative()

    def step(carry: tuple) -> tuple:
        (current, t, slope, _, _), excess, count = carry
        part = excess_part(excess, moved)
        weights = matmul(part, part)  # on the violated directions, and mostly on the worst
        total = jnp.sum(diagonal(weights)) + tiny(t)
        violation = norm(weights) / jnp.sqrt(total)
        normal = 2 * matmul(balls.at(t).normalise(current), weights) / total
        by_diagonal, by_t = _slopes(balls, current, t, normal)

        # Steepest descent in the ball's size and the diagonal's offset from the ball's centre.
        # Growing the ball helps every direction at once; it stops where the range of t ends.
        room = _room(balls, t, low, high)
        t_move = (balls.centre_slope * by_diagonal - by_t) * (room / t / balls.c) ** 2
        move = -by_diagonal - balls.centre_slope * t_move
        fall = -jnp.sum(by_diagonal * move + by_t * t_move)
        length = (1.2 + 0.3 * count.astype(t.dtype)) * violation / (fall + tiny(t))
        is_wild = ~(length * jnp.max(jnp.abs(t_move) / (room + tiny(t))) < 0.5) | ~(violation < 1)

        new_t = jnp.clip(t + length * t_move, low, high)
        new = store(add_diagonal(current, length * move))
        excess, proved = examine(new, new_t)
        slope = slope + violation * by_t * room / 4
        tracked = Tracked(new, new_t, slope, proved & ~is_wild, jnp.bool_(False))
        return tracked, excess, optax.tree.where(is_wild, jnp.int32(_DIAGONAL_STEPS), count + 1)

    excess, proved = examine(matrix, t)
    carry = Tracked(matrix, t, jnp.zeros_like(t), proved, jnp.bool_(False)), excess, jnp.int32(0)
    return jax.lax.while_loop(lambda c: ~c[0].proved & (c[2] < _DIAGONAL_STEPS), step, carry)[0]
