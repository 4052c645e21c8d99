"""A kernel's certificate, with one `t` for each channel: what it proves, and the search for it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from .._balls import CertifiedBalls
from .._control_flow import bounded_loop
from .._spectral.matrices import diagonal, norm, set_diagonal
from .._spectral.rounding import tiny
from .ball import KernelBall, at_each_frequency, summing_error
from .convolution import Convolution

_MAX_TRIALS = 200
_STALL = 0.999  # a step that keeps this share of the energy ends the search


def proved_growths(
    convolution: Convolution, kernel: Array, balls: CertifiedBalls, t: Array
) -> Float[Array, " frequencies"]:
    """`CertifiedBalls.proved_growth` at each frequency. The largest holds for the convolution."""
    taps, phases = convolution.taps(kernel), convolution.phases(kernel.shape)
    growths = at_each_frequency(lambda x: balls.proved_growth(x, jnp.tile(t, 2)), phases, taps)
    # Each is ‖Y‖² - α²mt at most, for a Y that is this uncertain.
    rows = jnp.sqrt(jnp.sum(taps * taps / balls.left(t)[None, :, None], axis=(1, 2)) + tiny(t))
    error = summing_error(taps) * float(np.abs(phases).max()) * jnp.sum(rows)
    size = jnp.sqrt(jnp.abs(growths) + balls.alpha**2 * balls.m * jnp.max(t) + tiny(t))
    growths = growths + jax.lax.stop_gradient(error * (2 * size + error))
    return jnp.where(jnp.isnan(growths), jnp.inf, growths)


def _first_guess(convolution: Convolution, kernel: Array, balls: CertifiedBalls) -> Array:
    """A ball that is centred near the kernel, and about as wide as the rest of the kernel."""
    taps = convolution.taps(kernel)
    middle = taps[len(taps) // 2]
    rest = norm(taps.at[len(taps) // 2].set(set_diagonal(middle, 0.0))) / len(middle) ** 0.5
    centred = jnp.nan_to_num(-diagonal(middle) / balls.centre_slope)
    t = jnp.maximum(centred, balls.certificate_for_radius(rest))
    low, high = balls.certificate_range(taps)
    high = jnp.where(balls.h > 0, balls.widest_certificate(taps), high)
    return jnp.minimum(jnp.maximum(t, 2 * low), high)


class _Descent(NamedTuple):
    place: Array  # the logit of t within its range
    energy: Float[Array, ""]
    direction: Array
    length: Float[Array, ""]
    curvature: Any
    is_over: Bool[Array, ""]


def search(convolution: Convolution, kernel: Array, balls: CertifiedBalls) -> Array:
    """A `t` whose ball holds the kernel, or else is near it.

    It is L-BFGS on the squared displacement that would clip the frequencies to the least depth.
    """
    balls = jax.tree.map(jnp.asarray, balls)  # NumPy would warn as it divides by h = 0
    start = _first_guess(convolution, kernel, balls)
    taps, lbfgs = convolution.taps(kernel), optax.scale_by_lbfgs()
    low, high = balls.certificate_range(taps)
    certificate = lambda place: low + (high - low) * jax.nn.sigmoid(place)
    ball_at = lambda place: KernelBall.of_certificate(
        convolution, kernel, balls, certificate(place)
    )
    share = jnp.clip(jnp.nan_to_num((start - low) / (high - low)), tiny(start), 0.999)
    first = jax.scipy.special.logit(share)
    mean_log_radius = lambda place: jnp.mean(jnp.log(balls.radius(certificate(place))))

    def trial(old: _Descent, count: Array) -> _Descent:
        place = old.place - old.length * old.direction
        ball = ball_at(place)
        depth = ball.least_depth(kernel)
        push = ball.push(kernel, depth, depth)

        def near_here(place: Array) -> Array:
            change = ball_at(place).normalise(taps) - ball.normalise(taps)
            # In the kernel's own units, or an ever larger ball would always seem nearer.
            unit = jnp.exp(2 * (mean_log_radius(place) - mean_log_radius(first)))
            return unit * (push.energy + 2 * jnp.sum(push.normal * change))

        energy, slope = jax.value_and_grad(near_here)(place)
        direction, curvature = lbfgs.update(slope, old.curvature, place)
        plain = slope * 2 * energy / (jnp.sum(slope * slope) + tiny(slope))
        direction = jnp.where((count > 0) & (jnp.sum(direction * slope) > 0), direction, plain)
        length = 1 / jnp.maximum(jnp.max(jnp.abs(direction)), 1)
        is_proved = ball.proves(kernel, depth / 2)
        has_stalled = (energy > _STALL * old.energy) & (old.length == 1)
        new = _Descent(place, energy, direction, length, curvature, is_proved | has_stalled)
        shorter = old._replace(length=old.length / 3, is_over=old.length < 1e-4)
        return optax.tree.where(is_proved | (energy < old.energy), new, shorter)

    zero = jnp.zeros_like(low)
    state = _Descent(first, zero + jnp.inf, 0 * first, zero, lbfgs.init(first), jnp.bool_(False))
    return certificate(bounded_loop(trial, state, _MAX_TRIALS, until=lambda s: s.is_over).place)
