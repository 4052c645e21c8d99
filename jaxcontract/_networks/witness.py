"""Slopes at which a network grows fast, whatever the metric."""

import numpy as np
import scipy.linalg

from .constraint import MLPContraction
from .system import System

_STARTS, _ROUNDS = 12, 12


def _growth_at(
    system: System, slopes: np.ndarray, constraint: MLPContraction
) -> tuple[float, np.ndarray]:
    """The growth of the linear field with these slopes, rounded down, and its gradient's signs."""
    size, (rates, arguments, _), h = system.size, system, constraint.euler_step or 0.0
    chain = np.eye(len(slopes)) - slopes[:, None] * arguments[:, size:]
    units = scipy.linalg.solve_triangular(chain, slopes[:, None] * arguments[:, :size], lower=True)
    columns = np.concatenate([np.eye(size), units])
    jacobian = rates @ columns
    error = 8 * len(columns) * np.finfo(float).eps * np.linalg.norm(abs(rates) @ abs(columns))
    if constraint.max_overshoot == 1:
        values, vectors = np.linalg.eigh(jacobian + jacobian.T + h * jacobian.T @ jacobian)
        growth, right = values[-1], vectors[:, -1]
        left = right + h * jacobian @ right
    else:
        values, lefts, rights = scipy.linalg.eig(jacobian, left=True)
        growths = 2 * values.real + h * abs(values) ** 2
        top = np.argmax(growths)
        growth, right = growths[top], rights[:, top]
        overlap = np.vdot(lefts[:, top], right) or np.finfo(float).tiny
        left = lefts[:, top].conj() * (1 + h * values[top].conj()) / overlap
        error /= abs(overlap)
    pull = scipy.linalg.solve_triangular(chain.T, left @ rates[:, size:], check_finite=False)
    error *= 2 + h * (2 * np.linalg.norm(jacobian) + error)
    return growth - error, (pull * (arguments @ (columns @ right))).real


def worst_slopes(system: System, constraint: MLPContraction) -> tuple[float, np.ndarray]:
    """Climb from corner to corner, from several starts."""
    count, m = len(system.arguments), constraint.min_slope
    corners = (
        np.random.default_rng(0).random((_STARTS, count)) < np.linspace(0, 1, _STARTS)[:, None]
    )
    best = -np.inf, np.ones(count)
    for corner in corners:
        for _ in range(_ROUNDS):
            slopes = np.where(corner, 1.0, m)
            growth, gradient = _growth_at(system.closed(), slopes, constraint)
            best = max(best, (growth, slopes), key=lambda found: found[0])
            corner, last = (gradient > 0) | (gradient == 0) & corner, corner
            if np.array_equal(corner, last):
                break
    return best
