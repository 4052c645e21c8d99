"""Bring a network into the set: the talk's gradient step, on the certificate and then the weights.

The step descends `½‖K₊‖²`, where `K` is the inequality's matrix. Moving the certificate leaves the
model alone, so at first it takes nearly all of the step. If the steps run out, the weights go
back to the last proved ones, and shrink towards a plain decay. Every certificate proves that, and
under one certificate the set is convex.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._batching import without_deadlock
from .._control_flow import bounded_loop, rarely
from .._spectral.cholesky import is_positive_definite
from .._spectral.clip import spare_margins
from .._spectral.few_positive import few_positive_part
from .._spectral.matrices import add_diagonal, compose, finite_or_zero, norm, sym
from .._spectral.rounding import epsilon, tiny
from .constraint import MAX_FULL_METRIC, MLPContraction
from .inequality import Certificate, Frame, Inequality, overshoot_of
from .system import System, Units, Weights

_RELAXATION = 2.0  # in training, where a step that ends deeper spares the next ones
_CERTIFICATE_WEIGHT = 30.0  # at first, over the mean square of the weights
_LAST_WEIGHT = 1e-4  # of that
_LONGEST_MOVE = 0.3  # of the certificate, in its logarithm
_MOVE_PER_EXCESS = 2.0  # a longer one would break the directions that only just hold
_DEEPEST_AIM = 0.02
_LAYER_DECAY = 2.0
_FEW = 10  # directions that may be violated, besides one for each state
_SHRINKS = 24
_WIDEST_SCALE = 1e8


class Repaired(NamedTuple):
    weights: Weights
    certificate: Certificate
    proved: Bool[Array, ""]
    steps: Array


def _square(tree: Any) -> Array:
    return optax.tree.norm(tree, squared=True)


def _balanced(gradient: Weights, weights: Weights) -> Weights:
    """A direction that moves every matrix alike, as Adam does, and decays the layers.

    The gradient itself is mostly on the smallest layer. Following it would crush that one, while
    the optimiser inflates the others, until every step is a large violation.
    """
    sizes = jax.tree.map(lambda g: jnp.sqrt(jnp.mean(g * g) + tiny(g)), gradient)
    largest = jnp.max(jnp.array(jax.tree.leaves(sizes)))
    even = jax.tree.map(lambda g, size: g * (largest / (size + 1e-3 * largest)), gradient, sizes)
    along = lambda d, w: jnp.maximum(jnp.sum(d * w), 0) / (_square(w) + tiny(w))
    decayed = jax.tree.map(
        lambda d, w: d + _LAYER_DECAY * along(d, w) * w, even.layers, weights.layers
    )
    return dataclasses.replace(even, layers=decayed)


class Requirement(NamedTuple):
    """A constraint, with the growth that now stands for its δ, and any cap on the gain."""

    constraint: MLPContraction
    growth: Float[Array, ""]
    cap: Units | None

    @property
    def _inequality(self) -> Inequality:
        growth = self.growth if self.cap is None else jnp.minimum(self.growth, 0)
        return Inequality.of(self.constraint, growth)

    def _system(self, weights: Weights, leak: float | None = None) -> System:
        system = System.of(weights, self.constraint.leak if leak is None else leak, jnp)
        return system.closed() if self.cap is None else system.in_units(self.cap, jnp)

    def _matrix(self, weights: Weights, frame: Frame) -> Array:
        return self._inequality.matrix(self._system(weights), frame, jnp)

    def _margin(self, matrix: Array, weights: Weights, frame: Frame) -> Array:
        system, leak = self._system(weights), self.constraint.leak
        return self._inequality.margin(matrix, system, frame, leak, jnp)

    def _holds(self, matrix: Array, depth: Array, metric: Array) -> Bool[Array, ""]:
        overshoot = without_deadlock(lambda metric: overshoot_of(metric, jnp))(metric)
        is_inside = is_positive_definite(-add_diagonal(matrix, depth))
        return is_inside & (overshoot <= self.constraint.max_overshoot)

    @jax.default_matmul_precision("highest")
    def proves(self, weights: Weights, certificate: Certificate, margins: float) -> Bool[Array, ""]:
        frame = Frame.of(certificate, jnp)
        matrix = self._matrix(weights, frame)
        depth = margins * self._margin(matrix, weights, frame)
        return self._holds(matrix, depth, certificate.metric)

    @jax.default_matmul_precision("highest")
    def separation(self, weights: Weights, other: Weights, certificate: Certificate) -> Array:
        """A bound on the spectral norm of the change in `K`."""
        frame, (h, m, _) = Frame.of(certificate, jnp), self._inequality
        change = frame.applied(self._system(optax.tree.sub(weights, other), leak=0), jnp)
        rates, arguments, outputs = map(norm, change)
        if m:
            arguments *= 1 + m + 2 * m * norm(frame.applied(self._system(other), jnp).arguments)
        # The square of a change in the arguments only lowers K. The 2 % is for the inverse.
        return 2.04 * ((jax.lax.rsqrt(certificate.pace) + h**0.5) * rates + arguments + outputs)

    def decay(self, weights: Weights) -> tuple[Array, Array]:
        """The rate of a plain decay on the time scale of these weights, and its room in `K`."""
        (h, _, growth), leak = self._inequality, self.constraint.leak
        rate = leak + 0 * growth
        if weights.has_linear:
            typical = norm(weights.linear[:, : weights.size]) / weights.size**0.5 + leak
            rate = jnp.maximum(jnp.maximum(typical, jnp.abs(growth)), 1e-6)
            rate = jnp.minimum(rate, 1 / h) if h else rate
        return rate, rate * (2 - h * rate) + growth

    def _shrunk(self, weights: Weights, fraction: Array) -> Weights:
        centre = optax.tree.zeros_like(weights)
        if weights.has_linear:
            rate = self.decay(weights)[0] - self.constraint.leak
            identity = jnp.eye(weights.size, weights.linear.shape[1], dtype=rate.dtype)
            centre = dataclasses.replace(centre, linear=-rate * identity)
        return jax.tree.map(lambda old, end: old + fraction * (end - old), weights, centre)

    def _moved(self, certificate: Certificate, by_metric: Array, by_scales: Array) -> Certificate:
        """Multiply the metric by `I + by_metric`, within the cap, and the scales likewise."""
        metric, scales = certificate.metric, certificate.scales * jnp.exp(by_scales)
        if not self.constraint.is_euclidean:
            decompose = without_deadlock(lambda x: tuple(jnp.linalg.svd(x)))
            _, values, vectors = decompose(finite_or_zero(metric + by_metric @ metric))
            middle = jnp.sqrt(values[0] * values[-1])
            reach = (1 + 0.97 * (self.constraint.max_overshoot - 1)) ** 0.5
            # Without a gain only the ratios count, so keep the sizes from drifting.
            unit = middle if self.cap is None else 1
            metric = compose(vectors.T, jnp.clip(values, middle / reach, middle * reach) / unit)
            scales = scales / unit
        else:
            size = jnp.mean(jnp.diagonal(metric + by_metric @ metric))
            metric = size * jnp.eye(len(metric), dtype=size.dtype)
        scales = jnp.clip(scales, 1 / _WIDEST_SCALE, _WIDEST_SCALE)
        return Certificate(metric, scales, certificate.pace)

    def _descended(
        self,
        state: Repaired,
        frame: Frame,
        pull_back: Callable,
        excess: Array,
        priority: Array,
        is_cold: bool,
    ) -> tuple[Weights, Certificate]:
        """A Polyak step. `priority` is the weight of the certificate's part."""
        by_weights, by_frame = pull_back(excess)
        by_metric = sym(by_frame.metric @ frame.metric.T - frame.inverse.T @ by_frame.inverse)
        size, identity = len(by_metric), jnp.eye(len(by_metric), dtype=by_metric.dtype)
        if self.constraint.is_euclidean:
            by_metric = identity * jnp.mean(jnp.diagonal(by_metric)) * (self.cap is not None)
        elif size > MAX_FULL_METRIC:
            by_metric = identity * by_metric
        # A unit's share of the excess is the curvature along its scale.
        by_scales, shares = by_frame.scales * frame.scales, jnp.diagonal(excess)
        own = shares[size : size + len(by_scales)]
        along_scales = by_scales * jnp.sum(shares) / (2 * own + 0.6 * jnp.mean(own) + tiny(own))
        along_weights = by_weights if is_cold else _balanced(by_weights, state.weights)

        priority /= _square(state.weights) / optax.tree.size(state.weights) + epsilon(own) ** 2
        fall = priority * (_square(by_metric) + jnp.sum(by_scales * along_scales))
        fall = fall + optax.tree.vdot(by_weights, along_weights) + tiny(fall)
        length = (1 if is_cold else _RELAXATION) * _square(excess) / fall
        largest = jnp.maximum(norm(by_metric), jnp.max(jnp.abs(along_scales))) + tiny(fall)
        longest = jnp.minimum(_LONGEST_MOVE, _MOVE_PER_EXCESS * norm(excess))
        stride = jnp.minimum(length * priority, longest / largest)
        return (
            optax.tree.add_scale(state.weights, -length, along_weights),
            self._moved(state.certificate, -stride * by_metric, -stride * along_scales),
        )

    @jax.default_matmul_precision("highest")
    def repair(
        self,
        weights: Weights,
        certificate: Certificate,
        slack: Any,
        store: Any,
        patience: int,
        before: Weights | None = None,
    ) -> Repaired:
        """Prove the network, or else move it `slack` inside, in about `patience` steps.

        `store` rounds weights and a certificate as they will be kept. `before` are the weights
        that `certificate` last proved, to fall back on.
        """

        def check_or_move(state: Repaired, step: Array) -> Repaired:
            frame = Frame.of(state.certificate, jnp)
            matrix, pull_back = jax.vjp(self._matrix, state.weights, frame)
            margin = self._margin(matrix, state.weights, frame)
            proved = self._holds(matrix, margin + slack * (step > 0), state.certificate.metric)

            def move(state: Repaired) -> Repaired:
                # Each step aims deeper, and trusts the certificate less.
                progress = jnp.minimum(step.astype(margin.dtype) / patience, 1)
                spare = slack + spare_margins(matrix) * margin
                aim = slack + margin + spare * jnp.maximum(_DEEPEST_AIM / spare, 1) ** progress
                count = state.weights.size + _FEW
                excess = few_positive_part(add_diagonal(matrix, aim), -2.0, count, step >= patience)
                priority = _CERTIFICATE_WEIGHT * _LAST_WEIGHT**progress
                moved = self._descended(state, frame, pull_back, excess, priority, before is None)
                urgency = 2 ** (step - patience).astype(margin.dtype)
                top = norm(excess)
                shrunk = self._shrunk(state.weights, jnp.minimum(urgency * top / (1 + top), 1))
                new, proof = optax.tree.where(step < patience, moved, (shrunk, state.certificate))
                if before is not None:
                    retreat = self._shrunk(before, slack + 2 * margin), certificate
                    new, proof = optax.tree.where(step == patience, retreat, (new, proof))
                proof = dataclasses.replace(proof, pace=self.decay(new)[1])
                new, proof = store(new, proof)
                return Repaired(new, proof, proved, step + 1)

            return rarely(~proved, move, state)._replace(proved=proved)

        start = Repaired(weights, certificate, jnp.bool_(False), jnp.int32(0))
        return bounded_loop(check_or_move, start, patience + _SHRINKS, lambda state: state.proved)
