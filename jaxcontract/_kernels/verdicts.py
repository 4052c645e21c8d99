"""The last word on one kernel, in float64. Each witness is a wave at the worst frequency."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._balls import CertifiedBalls
from .._constraint import Contraction, balls_of
from .._runge_kutta import method_rate
from .._spectral.rounding import rounding
from .._verify import Verdict
from .ball import KernelBall, as_complex, as_real, summing_error
from .certificate import proved_growths, search
from .convolution import Convolution

_WITNESS_SIZE = 64  # a longer wave would gain under 0.2 %
_WITNESS_ERROR = 1e-11  # relative to the size of its terms


def _for_witness(convolution: Convolution, kernel: np.ndarray) -> Convolution:
    if convolution.is_circular:
        return convolution
    extent = np.array(convolution.sizes(kernel.shape)[0])
    size = np.minimum(convolution.input_size, _WITNESS_SIZE * extent)
    return dataclasses.replace(convolution, input_size=size)


def _waves(
    convolution: Convolution, size: tuple[int, ...], frequency: np.ndarray, channels: np.ndarray
) -> list[np.ndarray]:
    """The real and imaginary parts of a plane wave, with and without a fade to the edges."""
    product = lambda axes: functools.reduce(np.multiply.outer, axes)
    wave = product([np.exp(1j * w * np.arange(n)) for n, w in zip(size, frequency, strict=True)])
    fade = product([np.sin(np.linspace(0, np.pi, n + 2)[1:-1]) for n in size])
    waves = (np.multiply.outer(values, channels) for values in (wave, fade * wave))
    parts = (part for values in waves for part in (values.real, values.imag))
    return [np.moveaxis(part, -1, convolution.channel_axis) for part in parts if part.any()]


def verdict_on_norm(convolution: Convolution, kernel: np.ndarray, max_norm: float) -> Verdict:
    unit = math.ldexp(1, math.frexp(np.abs(kernel).max())[1])
    kernel, phases = kernel / unit, convolution.phases(kernel.shape)
    taps = np.asarray(convolution.taps(jnp.asarray(kernel)))
    matrix_at = lambda row: np.tensordot(phases[row], taps, 1)
    norms = np.array([np.linalg.norm(matrix_at(row), 2) for row in range(len(phases))])
    size = np.abs(phases[0]) @ np.linalg.norm(taps, axis=(1, 2))
    upper = norms.max() * (1 + rounding(taps)) + summing_error(jnp.asarray(taps)) * size

    small, row = _for_witness(convolution, kernel), int(norms.argmax())
    shape = (*small.input_size, small.sizes(kernel.shape)[2])
    y, back = jax.vjp(
        lambda x: small(jnp.asarray(kernel), jnp.moveaxis(x, -1, small.channel_axis)),
        jnp.zeros(shape),
    )
    outputs = jnp.moveaxis(y, small.channel_axis, -1).shape[:-1]
    channels = np.linalg.svd(matrix_at(row), full_matrices=False)[0][:, 0]
    waves = _waves(small, outputs, convolution.frequency(kernel.shape, row), channels)
    lower = max((np.linalg.norm(back(y)[0]) / np.linalg.norm(y) for y in waves), default=0)
    return Verdict.of(float(lower * (1 - _WITNESS_ERROR) * unit), float(upper * unit), max_norm)


@eqx.filter_jit
def _examine(convolution: Convolution, kernel: Array, balls: CertifiedBalls, t: Array) -> tuple:
    ball = KernelBall.of_certificate(convolution, kernel, balls, t)
    # Half a margin: the step had a whole one, by arithmetic that may round otherwise.
    proved = ball.proves(kernel, margins=0.5)
    return proved, proved_growths(convolution, kernel, balls, t), t


_search = eqx.filter_jit(search)


def _witness(x: np.ndarray, y: np.ndarray, balls: CertifiedBalls) -> tuple[float, np.ndarray]:
    """The growth that the difference `x` attains, given `y = K∗x`, and the slopes that do it."""
    m, h, alpha = float(balls.m), float(balls.h), float(balls.alpha)
    gains = [2 * alpha * x * slope * y + h * (slope * y) ** 2 for slope in (m, 1.0)]
    error = _WITNESS_ERROR * np.sum(2 * abs(alpha) * np.abs(x * y) + h * y * y)
    growth = (np.sum(np.maximum(*gains)) - error) / np.sum(x * x)
    return float(growth), np.where(gains[1] > gains[0], 1.0, m)


def verdict_on_rate(
    convolution: Convolution, kernel: Any, constraint: Contraction, t: Any
) -> Verdict:
    balls = jax.tree.map(jnp.asarray, balls_of(constraint, jnp.float64))
    tries = [] if t is None else [_examine(convolution, kernel, balls, t)]
    if not (tries and tries[0][0]):
        tries.append(_examine(convolution, kernel, balls, _search(convolution, kernel, balls)))
    proved, growths, t = min(tries, key=lambda found: (not found[0], found[1].max()))

    small, row = _for_witness(convolution, kernel), int(growths.argmax())
    matrix = np.tensordot(convolution.phases(kernel.shape)[row], convolution.taps(kernel), 1)
    excess = as_complex(balls.growth(as_real(jnp.asarray(matrix)), jnp.tile(t, 2)).matrix)
    channels = np.linalg.eigh(np.nan_to_num(excess, posinf=0, neginf=0))[1][:, -1]
    waves = _waves(small, small.input_size, convolution.frequency(kernel.shape, row), channels)
    witnesses = (_witness(x, np.asarray(small(kernel, x)), balls) for x in waves)
    attained, slopes = max(witnesses, key=lambda witness: witness[0])

    step = constraint.euler_step or 0.0
    lower, upper = (
        float(method_rate(constraint.method, np.float64(balls.rate(growth, sign)), step, np, sign))
        for growth, sign in ((jnp.asarray(attained), -1), (growths.max(), 1))
    )
    upper = min(upper, constraint.delta) if proved else upper
    return Verdict.of(lower, upper, constraint.delta, slopes=slopes.ravel(), exact_flow=not step)
