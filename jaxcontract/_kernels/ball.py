"""The kernels whose matrix at every frequency lies in a ball, and the way into that set.

A complex matrix is checked as the real one `[[Re, -Im], [Im, Re]]`, which has its singular values.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Complex, Float

from .._balls import CertifiedBalls
from .._batching import map_in_turn_on_a_cpu
from .._control_flow import bounded_loop, least_proved, rarely
from .._spectral.ball import Ball, NormBall, separation
from .._spectral.clip import Store, overshoot
from .._spectral.matrices import eigh, matmul, times
from .._spectral.rounding import epsilon, tiny
from .convolution import Convolution, Taps

# Every result is so deep inside, in units of its own size, that a search can find its proof again.
_LEAST_DEPTH = 1e-3
_BISECTIONS = 8
PATIENCE, COLD_PATIENCE = 8, 60  # steps of a repair, in training and from afar


def as_real(matrix: Complex[Array, "rows cols"]) -> Array:
    return jnp.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def as_complex(matrix: Array) -> Complex[Array, "rows cols"]:
    return jax.lax.complex(*jnp.split(matrix[:, : matrix.shape[1] // 2], 2))


def at_each_frequency(function: Callable[[Array], Any], phases: np.ndarray, taps: Taps) -> Any:
    """Map over the real forms of the frequencies' matrices."""

    def at(parts: Float[Array, "2 taps"]) -> Any:
        real, imaginary = matmul(parts, taps.reshape(len(taps), -1)).reshape(2, *taps.shape[1:])
        return function(as_real(jax.lax.complex(real, imaginary)))

    return map_in_turn_on_a_cpu(at, _parts(phases, taps))


def _parts(phases: np.ndarray, taps: Taps) -> Float[Array, "frequencies 2 taps"]:
    return jnp.asarray(np.stack([phases.real, phases.imag], axis=1), taps.dtype)


def summing_error(taps: Taps) -> float:
    """The relative error of a frequency's matrix, against the sum of the taps' Frobenius norms."""
    return (len(taps) + 8) * epsilon(taps)


class Push(NamedTuple):
    proved: Bool[Array, ""]
    energy: Float[Array, ""]  # the sum of the squared displacements that would clip the frequencies
    normal: Taps  # the gradient of half that sum, by the taps of X


class Repaired(NamedTuple):
    kernel: Array
    proved: Bool[Array, ""]
    has_moved: Bool[Array, ""]
    slow: Bool[Array, ""]  # whether it had to shrink towards the centre


class KernelBall(NamedTuple):
    convolution: Convolution
    phases: np.ndarray
    ball: Any  # for one tap
    doubled: Ball  # for a real form

    @classmethod
    def of_norm(cls, convolution: Convolution, kernel: Array, max_norm: float) -> "KernelBall":
        ball = NormBall(max_norm)
        return cls(convolution, convolution.phases(kernel.shape), ball, ball)

    @classmethod
    def of_certificate(
        cls, convolution: Convolution, kernel: Array, balls: CertifiedBalls, t: Array
    ) -> "KernelBall":
        phases = convolution.phases(kernel.shape)
        return cls(convolution, phases, balls.at(t), balls.at(jnp.tile(t, 2)))

    def normalise(self, taps: Taps) -> Taps:
        """The taps of `X`. A ball's centre is a kernel with only a middle tap."""
        middle = len(taps) // 2
        return jax.vmap(self.ball.scale)(taps).at[middle].set(self.ball.normalise(taps[middle]))

    def separation(self, kernel: Array, other: Array) -> Float[Array, ""]:
        """A bound on the change in `X`, at any frequency."""
        taps = map(self.convolution.taps, (kernel, other))
        each = jax.vmap(functools.partial(separation, self.ball))(*taps)
        return jnp.sum(jnp.asarray(np.abs(self.phases[0]), kernel.dtype) * each)

    def _size(self, kernel: Array) -> Float[Array, ""]:
        return self.separation(kernel, jnp.zeros_like(kernel))

    def least_depth(self, kernel: Array) -> Float[Array, ""]:
        channels = min(self.convolution.sizes(kernel.shape)[1:])
        return _LEAST_DEPTH * jnp.minimum(self._size(kernel) / channels**0.5, 1)

    def _with_error(self, kernel: Array, depth: ArrayLike) -> Float[Array, ""]:
        error = summing_error(self.convolution.taps(kernel)) * self._size(kernel)
        return jnp.where(depth + error < 1, depth + error, jnp.nan)  # NaN fails every check

    def proves(
        self, kernel: Array, depth: ArrayLike = 0.0, margins: float = 1.0
    ) -> Bool[Array, ""]:
        """Whether `‖X‖₂ ≤ 1 - depth` at every frequency."""
        depth = self._with_error(kernel, depth) if margins > 0 else jnp.asarray(depth, kernel.dtype)
        holds = lambda matrix: self.doubled.excess(matrix).deeper(depth).is_negative(margins)
        return jnp.all(at_each_frequency(holds, self.phases, self.convolution.taps(kernel)))

    def push(self, kernel: Array, depth: ArrayLike, aim: ArrayLike) -> Push:
        """Check for `depth`. Only the frequencies that fail are decomposed and clipped to `aim`."""
        depth, aim = self._with_error(kernel, depth), jnp.fmin(self._with_error(kernel, aim), 0.5)
        taps = self.convolution.taps(kernel)

        def at(matrix: Array) -> tuple[Array, Array]:
            excess = self.doubled.excess(matrix)

            def displacement(_: Array) -> Array:
                values, vectors = eigh(as_complex(excess.deeper(aim).padded(2.0)))
                share = (overshoot(values) / (1 + overshoot(values))).astype(vectors.dtype)
                fraction = matmul(vectors * share[None], vectors.conj().T)
                change = times(as_complex(self.doubled.normalise(matrix)), fraction)
                return jnp.stack([change.real, change.imag])

            holds = excess.deeper(depth).is_negative()
            return holds, rarely(~holds, displacement, jnp.zeros((2, *taps.shape[1:]), taps.dtype))

        holds, changes = at_each_frequency(at, self.phases, taps)
        normal = jnp.einsum("fpt,fpij->tij", _parts(self.phases, taps), changes)
        return Push(jnp.all(holds), jnp.sum(changes * changes), normal)

    def repair(
        self, kernel: Array, slack: ArrayLike, store: Store, patience: int, may_stay: bool
    ) -> Repaired:
        """Move the kernel `slack` inside, unless it is inside and `may_stay`.

        A clip at each frequency would need more taps than there are. So each step goes to the
        plane that those clips put between the kernel and the set. They aim ever deeper, and if
        `patience` steps do not arrive, the kernel shrinks towards the centre.
        """
        no, as_kernel = jnp.bool_(False), functools.partial(self.convolution.kernel, like=kernel)
        unscaled = lambda taps: as_kernel(jax.vmap(self.ball.unscale)(taps))
        depth_of = lambda kernel: slack + self.least_depth(kernel)

        def step(state: Repaired, count: Array) -> Repaired:
            depth, haste = depth_of(state.kernel), 1 + 4 * count.astype(kernel.dtype) / patience
            enough = jnp.where(may_stay & (count == 0), self.least_depth(kernel) / 2, depth)
            proved, energy, normal = self.push(state.kernel, enough, depth * (1 + haste))
            length = energy / (jnp.sum(as_kernel(normal) ** 2) + tiny(kernel))
            moved = Repaired(store(state.kernel - length * unscaled(normal)), no, ~no, no)
            return optax.tree.where(proved, state._replace(proved=proved), moved)

        def shrink(state: Repaired) -> Repaired:
            offset = unscaled(self.normalise(self.convolution.taps(state.kernel)))

            def attempt(share: Array) -> Repaired:
                moved = store(state.kernel - share * offset)
                return Repaired(moved, self.proves(moved, depth_of(moved)), ~no, ~no)

            return least_proved(attempt, state, self.least_depth(kernel) / 10, _BISECTIONS)

        end = bounded_loop(step, Repaired(kernel, no, no, no), patience, until=lambda s: s.proved)
        return rarely(~end.proved, shrink, end)
