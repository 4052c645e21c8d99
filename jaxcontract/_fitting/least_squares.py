"""Levenberg-Marquardt on the simulation error, with geodesic acceleration.

The cost is `log rms + prior + barrier`: the logarithm makes the last two mean the same at any noise
level. Only `JᵀJ` is kept, with the segments' start states eliminated, so that memory does not grow
with the product of the samples and the weights, as it would in optimistix's solver.
The acceleration is that of Transtrum and Sethna, arXiv:1201.5885.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from .barrier import Barrier
from .segments import Segments, outputs_of, simulate
from .workers import side_by_side

_PRECISION = 3.0  # of the Gaussian prior on a weight or a state, in standardised units
_BARRIER_WEIGHT = 3e-3
_PROOF_DECAY = 1e-5  # the barrier alone leaves the certificate's size free
_FLOOR = 1e-11  # a mean square that float32 could not show
_JACOBIAN_GROUP, _GRADIENT_GROUP = 1000, 12_000  # samples in one call
_PROBE = 0.1  # of a step, for its second derivative
_TRIES, _FACTOR = 14, 3.0


class Estimate(NamedTuple):
    """`model` has `step(x, u)`, and `prior()`, which weighs each of its entries."""

    model: Any
    states: np.ndarray
    proof: Any = None  # a `Proof`, under a barrier
    damping: float = 1e-2

    def outputs(self, data: Segments) -> np.ndarray:
        return outputs_of(self.model, self.states, data.inputs)

    def moved(self, step: np.ndarray, state_steps: np.ndarray) -> "Estimate":
        leaves, structure = jax.tree.flatten((self.model, self.proof))
        parts = np.split(step, np.cumsum([leaf.size for leaf in leaves])[:-1])
        sums = (leaf + part.reshape(leaf.shape) for leaf, part in zip(leaves, parts, strict=True))
        model, proof = jax.tree.unflatten(structure, sums)
        return Estimate(model, self.states + state_steps, proof, self.damping)


def flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@functools.partial(jax.jit, static_argnums=3)
def _jacobians(model: Any, states: Any, inputs: Any, is_fixed: bool) -> jax.Array:
    """Of each output, by the segment's start state and then, unless they are fixed, the weights."""
    size = states.shape[1]
    leaves = lambda tree: [] if is_fixed else jax.tree.leaves(tree)

    def advance(carry: tuple, u: jax.Array) -> tuple:
        def joined(model: Any, x: jax.Array) -> tuple:
            after, y = model.step(x, u)
            return jnp.concatenate([after, y]), after

        (by_model, by_x), x = jax.jacrev(joined, (0, 1), has_aux=True)(model, carry[0])
        direct = [0 * by_x, *(part.reshape(len(by_x), -1) for part in leaves(by_model))]
        total = by_x @ carry[1] + jnp.concatenate(direct, axis=1)
        return (x, total[:size]), total[size:]

    start = jnp.eye(size, size + sum(leaf.size for leaf in leaves(model)))
    return jax.vmap(lambda x, u: jax.lax.scan(advance, (x, start), u)[1])(states, inputs)


@jax.jit
def _pulled_back(model: Any, states: Any, inputs: Any, errors: Any) -> Any:
    return jax.grad(lambda *at: jnp.vdot(simulate(*at, inputs)[1], errors), (0, 1))(model, states)


class _Normal(NamedTuple):
    """A Hessian, as its blocks for the weights, for each start state, and between the two."""

    weights: np.ndarray
    states: np.ndarray
    mixed: np.ndarray

    def solver(self, damping: float, state_damping: float) -> Callable:
        count, size, width = self.mixed.shape
        inverse = np.linalg.inv(self.states + state_damping * np.eye(size))
        coupling = inverse @ self.mixed
        rows = lambda blocks: blocks.reshape(count * size, width)
        reduced = self.weights + damping * np.eye(width) - rows(self.mixed).T @ rows(coupling)
        factor = scipy.linalg.cho_factor(reduced)

        def descent(by_weights: np.ndarray, by_states: np.ndarray) -> tuple:
            step = -scipy.linalg.cho_solve(factor, by_weights - by_states.ravel() @ rows(coupling))
            return step, -(inverse @ by_states[..., None])[..., 0] - coupling @ step

        return descent


@dataclasses.dataclass(frozen=True)
class Objective:
    """`barrier` applies to estimates that have a proof, and `allows` can refuse any model."""

    data: Segments
    barrier: Barrier | None = None
    allows: Callable[[Any], bool] = lambda model: True
    is_fixed: bool = False  # whether only the start states move

    @functools.cached_property
    def _count(self) -> int:
        return int(self.data.scored.sum()) or 1

    def _each_group(self, function: Callable, samples: int, *arrays: np.ndarray) -> Iterator:
        """Groups have one shape, so the last is filled up with segments of zeros."""
        count, length, _ = self.data.inputs.shape
        size = min(-(-samples // length), count)
        fill = lambda x: np.concatenate([x, np.zeros((size - len(x), *x.shape[1:]), x.dtype)])
        call = lambda start: function(*(fill(x[start : start + size]) for x in arrays))
        return side_by_side(call, range(0, count, size))

    def _decay(self, at: Estimate) -> np.ndarray:
        of_proof = jax.tree.map(lambda leaf: np.full(leaf.shape, _PROOF_DECAY), at.proof)
        return flat((flat(at.model.prior()) * _PRECISION / self._count, of_proof))

    def _mean_square(self, outputs: np.ndarray) -> float:
        return self.data.squares(outputs).sum() / self._count + _FLOOR

    def error(self, at: Estimate) -> float:
        return np.sqrt(self._mean_square(at.outputs(self.data)))

    def _penalty(self, at: Estimate) -> float:
        """Not finite for a model that is not allowed."""
        weights = flat((at.model, at.proof))
        if not (np.isfinite(weights).all() and self.allows(at.model)):
            return np.inf
        prior = self._decay(at) @ weights**2 + _PRECISION * np.sum(at.states**2) / self._count
        if at.proof is None or self.barrier is None:
            return prior / 2
        return prior / 2 + _BARRIER_WEIGHT * float(self.barrier.value(at.model, at.proof))

    def _gradient(self, at: Estimate, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Jᵀ errors`."""

        def of_group(*arrays: np.ndarray) -> tuple:
            by_model, by_states = _pulled_back(at.model, *arrays)
            return flat((by_model, jax.tree.map(np.zeros_like, at.proof))), np.asarray(by_states)

        errors = np.where(self.data.scored, errors, 0)
        groups = self._each_group(of_group, _GRADIENT_GROUP, at.states, self.data.inputs, errors)
        by_weights, by_states = zip(*groups, strict=True)
        return np.sum(by_weights, axis=0), np.concatenate(by_states)[: len(errors)]

    def _normal(self, at: Estimate, unit: float, width: int) -> _Normal:
        """`JᵀJ · unit`, with zeros up to `width` weights."""
        count, size = at.states.shape

        def of_group(states: np.ndarray, inputs: np.ndarray, scored: np.ndarray) -> tuple:
            slopes = np.asarray(_jacobians(at.model, states, inputs, self.is_fixed))
            by_state = np.where(scored[..., None], slopes[..., :size], 0)
            merged = lambda x: x.reshape(len(x), -1, x.shape[-1])
            rows = slopes[scored]
            return rows.T @ rows, merged(by_state).mT @ merged(slopes)

        total: Any = 0
        own: list[np.ndarray] = []
        for square, rows in self._each_group(
            of_group, _JACOBIAN_GROUP, at.states, self.data.inputs, self.data.scored
        ):
            total = total + square
            own.append(rows)
        blocks, rest = unit * np.concatenate(own)[:count], (0, width + size - len(total))
        mixed = np.pad(blocks[..., size:], ((0, 0), (0, 0), rest))
        return _Normal(np.pad(unit * total[size:, size:], rest), blocks[..., :size], mixed)

    def steps(self, at: Estimate) -> Iterator[Estimate]:
        """Estimates of ever lower cost, until no step finds one."""
        outputs, decay = at.outputs(self.data), self._decay(at)
        cost = np.log(self._mean_square(outputs)) / 2 + self._penalty(at)
        state_decay, moves = _PRECISION / self._count, not self.is_fixed
        while np.isfinite(cost):
            unit = 1 / (self._count * self._mean_square(outputs))
            by_weights, by_states = self._gradient(at, unit * (outputs - self.data.targets))
            by_weights = by_weights + decay * flat((at.model, at.proof))
            normal = self._normal(at, unit, len(decay))
            curvature = normal.weights + np.diag(decay)
            if at.proof is not None and self.barrier is not None:
                slope, rows = map(np.asarray, self.barrier.linearised(at.model, at.proof))
                by_weights = by_weights + _BARRIER_WEIGHT * slope
                curvature = curvature + _BARRIER_WEIGHT * (rows.T @ rows)
            normal = normal._replace(weights=curvature)

            for damping in at.damping * _FACTOR ** np.arange(_TRIES):
                try:
                    descent = normal.solver(
                        damping * unit * self._count, damping * unit + state_decay
                    )
                    step = descent(moves * by_weights, by_states + state_decay * at.states)
                    bend = self._gradient(at, unit * self._second_derivative(at, step, outputs))
                    turn = descent(moves * bend[0], bend[1])
                except (np.linalg.LinAlgError, ValueError):  # not definite, or not finite
                    continue
                trial = at.moved(*(a + b / 2 for a, b in zip(step, turn, strict=True)))
                if not np.isfinite(penalty := self._penalty(trial)):
                    continue
                ahead = trial.outputs(self.data)
                if (lower := np.log(self._mean_square(ahead)) / 2 + penalty) < cost:
                    break
            else:
                return
            at, outputs, cost = trial._replace(damping=max(damping / _FACTOR, 1e-12)), ahead, lower
            yield at

    def _second_derivative(self, at: Estimate, step: tuple, outputs: np.ndarray) -> np.ndarray:
        probe = lambda length: at.moved(*(length * part for part in step)).outputs(self.data)
        return (probe(_PROBE) + probe(-_PROBE) - 2 * outputs) / _PROBE**2

    def improved(self, start: Estimate, count: int, show: Callable = float) -> Estimate:
        """After `count` steps, or once three in a row hardly change the error."""
        end, errors = start, []
        for end in itertools.islice(self.steps(start), count):
            errors.append(self.error(end))
            show(errors[-1])
            if len(errors) > 3 and np.ptp(errors[-4:]) < 1e-3 * errors[-1]:
                break
        return end
