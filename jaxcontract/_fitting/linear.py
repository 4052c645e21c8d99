"""The best linear model: add the mode that explains most of the residual, refine, and repeat.

A subspace method would be quicker, but it fails on smooth inputs and on missing outputs.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy

from .least_squares import Estimate, Objective
from .plant import Plant
from .segments import Segments
from .validation import Scored, Splits

_DAMPING_RATIOS = 0.03, 0.15, 0.6
_STEPS, _MOST_STATES = 20, 16
_WORTH_A_STATE = 0.99  # of the error
_LOOK_AHEAD = 2  # orders past the last that helped


def is_stable(data: Segments) -> Callable[[Plant], bool]:
    """A mode that outlasts a segment would only fit each one's level, through its start state."""
    return lambda plant: plant.radius < 1 - 0.1 / data.inputs.shape[1]


@jax.jit
def _visited(plant: Plant, states: Any, inputs: Any) -> jax.Array:
    advance = lambda x, u: (plant.step(x, u)[0], x)
    return jax.vmap(lambda x, u: jax.lax.scan(advance, x, u)[1])(states, inputs)


def _whitened(at: Estimate, data: Segments) -> Estimate:
    """So that one prior, one damping and one random start suit every plant."""
    visited = np.asarray(_visited(at.model, at.states, data.inputs))[data.scored.any(axis=2)]
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(visited.T)))
    basis, origin = vectors * np.sqrt(values + 1e-8 * values[-1] + 1e-20), visited.mean(axis=0)
    states = np.linalg.solve(basis, (at.states - origin).T).T
    return Estimate(at.model.in_coordinates(basis, origin), states)


def _with_mode(at: Estimate, data: Segments, is_pair: bool) -> Estimate:
    (_, length, channels), rows = data.inputs.shape, data.scored.any(axis=2)
    residual = data.residual(at.outputs(data))[rows]

    def regression(pole: complex) -> tuple:
        response = scipy.signal.lfilter([0, 1], [1, -pole], data.inputs, axis=1)[rows]
        response = np.concatenate([response.real, -response.imag][: 1 + is_pair], axis=1)
        overlap = response.T @ residual
        residue = np.linalg.lstsq(response.T @ response, overlap)[0]
        return np.vdot(overlap, residue), pole, residue

    rates = np.geomspace(min(2 / length, 0.1), 2, 14)
    if is_pair:
        frequencies = np.geomspace(min(6 / length, 0.3), 3, 50)
        rates = np.outer(frequencies, np.array(_DAMPING_RATIOS) + 1 / length - 1j).ravel()
    poles = np.exp(-np.maximum(rates.real, 1 / length) + (rates.real - rates))
    _, pole, residue = max(map(regression, poles), key=lambda found: found[0])
    # One mode has a residue of rank 1.
    residue = residue[:channels] + 1j * residue[channels:] if is_pair else residue
    left, values, right = np.linalg.svd(residue)
    into, out, count = left[:, 0], values[0] * right[0], 1 + is_pair
    own = np.array([[pole.real, -pole.imag], [pole.imag, pole.real]])[:count, :count]
    into = np.pad(np.array([into.real, into.imag])[:count], ((0, 0), (at.model.size, 0)))
    plant = at.model.with_states(own, into, np.array([out.real, -out.imag])[:count].T)
    return Estimate(plant, np.pad(at.states, ((0, 0), (0, count))))


def fit_linear(splits: Splits, most_states: int | None) -> tuple[Estimate, Scored]:
    """The model on all the data that may train, and on each split.

    The order is chosen by Schwarz's criterion. Held-out blocks would reward spare modes, which
    interpolate a slow disturbance across them.
    """
    data = splits.data.only(~np.all(splits.held_out, axis=0))
    objective, channels = Objective(data, allows=is_stable(data)), data.targets.shape[2]
    plant = Plant.static(data.inputs.shape[2], channels)
    by_order, errors = [Estimate(plant, np.zeros((len(data.inputs), 0)))], [np.inf]
    per_state, best, last_helpful = plant.width + channels, 0, 0
    for order in range(1, min(most_states or _MOST_STATES, _MOST_STATES) + 1):
        starts = [_with_mode(by_order[-count], data, count == 2) for count in (1, 2)[:order]]
        ends = [objective.improved(_whitened(start, data), _STEPS) for start in starts]
        end = min(ends, key=objective.error)
        by_order.append(_whitened(end, data))
        errors.append(error := objective.error(end))
        splits.show(f"linear, {order} states", error)
        samples = data.independent_samples(by_order[best or 1].outputs(data))
        evidence = 2 * samples * np.log(errors[best] / error)
        last_helpful = order if error < _WORTH_A_STATE * errors[last_helpful] else last_helpful
        if order == last_helpful and evidence > (order - best) * per_state * np.log(samples + 8):
            best = order
        if order >= min(last_helpful + _LOOK_AHEAD, best + 3 * _LOOK_AHEAD):
            break
    each = (Objective(data.only(~mask), allows=objective.allows) for mask in splits.held_out)
    return by_order[best], splits.scored([split.improved(by_order[best], _STEPS) for split in each])
