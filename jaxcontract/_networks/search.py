"""The least growth and the least gain that can be proved of a network, on the host."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg

from .constraint import MAX_FULL_METRIC, MLPContraction
from .inequality import Certificate, Frame, Inequality, overshoot_of
from .interior_point import Point, Problem
from .system import System, Units

_ACCURACY = 1e-3  # of the level; far less if it is near 0
_RANGE = 1e8  # how far a multiplier may rise above its start
_DOUBLINGS = 60


class Bound(NamedTuple):
    """A growth or a squared gain, which is infinite if nothing is proved."""

    level: float
    certificate: Certificate
    slope: System  # the derivative of the level


def _pairs(size: int, total: int, is_fixed: bool) -> np.ndarray:
    full = np.triu_indices(size, 1) if size <= MAX_FULL_METRIC and not is_fixed else ((), ())
    diagonal = np.arange(size * is_fixed, total)
    return np.concatenate([full, [diagonal, diagonal]], axis=1).astype(int)


def _certificate(multipliers: np.ndarray, size: int, pace: float) -> Certificate:
    values, vectors = np.linalg.eigh(multipliers[:size, :size])
    metric = vectors * np.sqrt(values) @ vectors.T
    return Certificate(metric, np.sqrt(np.diag(multipliers)[size:]), np.float64(pace))


@dataclasses.dataclass(frozen=True)
class Network:
    """A system in float64. `widths` are the sizes of its hidden layers."""

    system: System
    widths: tuple[int, ...]
    constraint: MLPContraction

    @functools.cached_property
    def pace(self) -> float:
        """About the fastest rate of the field, whether its units are all off or all on."""
        size, (rates, arguments, _) = self.system.size, self.system.closed()
        chain = np.eye(len(arguments)) - arguments[:, size:]
        on = scipy.linalg.solve_triangular(chain, arguments[:, :size], lower=True)
        parts = rates[:, :size], rates[:, size:] @ on
        return (
            sum(np.linalg.norm(part) / size**0.5 for part in parts)
            or abs(self.constraint.delta)
            or 1.0
        )

    def proves(self, system: System, certificate: Certificate, growth: float) -> bool:
        """With half a margin: training in float64 had a whole one, and may round otherwise."""
        inequality = Inequality.of(self.constraint, growth)
        try:
            frame = Frame.of(certificate, np)
            matrix = inequality.matrix(system, frame, np)
            margin = inequality.margin(matrix, system, frame, self.constraint.leak, np)
            scipy.linalg.cholesky(-matrix - margin / 2 * np.eye(len(matrix)))
        except (np.linalg.LinAlgError, ValueError):
            return False
        return True

    def _checked(self, problem: Problem, point: Point, unit: float) -> Bound:
        """The barrier's level, raised until the check with its rounding margin passes."""
        system, top, slope = problem.system, point.level, problem.slope(point)
        certificate = _certificate(point.multipliers, system.size, self.pace)
        for level in top + (unit + abs(top)) * 10.0 ** np.arange(-13, 1):
            growth, posed = level, system
            if problem.is_gain:
                gains = (np.sqrt(level),) * (system.rates.shape[1] - system.closed_size)
                posed = system.in_units(Units(gains, (1.0,) * len(system.outputs)), np)
                growth = problem.inequality.growth
            if self.proves(posed, certificate, growth):
                return Bound(level, certificate, slope)
        return Bound(np.inf, certificate, slope)

    def _unproved(self, system: System) -> Bound:
        plain = _certificate(np.eye(system.closed_size), system.size, 1.0)
        return Bound(np.inf, plain, System(*map(np.zeros_like, system)))

    def growth_under(self, certificate: Certificate) -> Bound:
        """What a given certificate proves."""
        system, metric = self.system.closed(), certificate.metric
        multipliers = scipy.linalg.block_diag(metric.T @ metric, np.diag(certificate.scales**2))
        unused = np.zeros(len(multipliers))
        problem = Problem(system, Inequality.of(self.constraint, 0), unused, unused, unused)
        point = problem.tight(multipliers)
        return self._checked(problem, point, self.pace) if point else self._unproved(system)

    def _first_scales(self, doublings: int) -> np.ndarray:
        """From the last layer back, each scale outweighs all that its layer feeds."""
        rates, arguments, _ = self.system
        weight = np.sqrt((self.constraint.euler_step or 0) + 1 / self.pace)
        scales, end = np.zeros(len(arguments)), len(arguments)
        for width in reversed(self.widths):
            fed = np.concatenate([weight * rates, scales[:, None] * arguments])
            load = np.linalg.norm(fed[:, len(rates) + end - width : len(rates) + end], 2)
            scales[end - width : end] = 1.2 * 2**doublings * (load or 1e-3 * self.pace**0.5)
            end -= width
        return scales

    def least_growth(self, enough: float = -np.inf) -> Bound:
        """Under the cap on the overshoot. It stops early if it is below `enough`, or
        if that is given and the constraint is clearly out of reach.
        """
        system, cap, pace = self.system.closed(), self.constraint.max_overshoot, self.pace
        size, is_fixed = system.size, self.constraint.is_euclidean
        pairs, inequality = (
            _pairs(size, system.closed_size, is_fixed),
            Inequality.of(self.constraint, 0),
        )
        for doublings in range(_DOUBLINGS):
            start = np.concatenate([np.ones(size), self._first_scales(doublings) ** 2])
            low, high = 0 * start, _RANGE * start
            if not is_fixed:
                high[:size] = min(2, cap)
                low[:size] = high[:size] / cap**2 * (1 + 1e-6)
            problem = Problem(system, inequality, pairs, low, high)
            if point := problem.tight(np.diag(start)):
                break
        else:
            return self._unproved(system)
        target = float(self.constraint.growth(np.float64))

        def is_done(level: float, gap: float) -> bool:
            if enough > -np.inf and level - 10 * gap > target:
                return True
            is_clear = level <= target or level - gap > target
            return (
                level < enough or gap < 1e-10 * pace or (is_clear and gap < _ACCURACY * abs(level))
            )

        return self._checked(
            problem, problem.minimise(point, pace + abs(point.level), is_done), pace
        )

    def least_squared_gain(self, growth: float, start: Certificate) -> Bound:
        """From `u` to `y`, with no cap on the overshoot. `start` proves a lower growth."""
        system = self.system
        shape = scipy.linalg.block_diag(start.metric.T @ start.metric, np.diag(start.scales**2))
        diagonal, inequality = np.diag(shape), Inequality.of(self.constraint, growth)
        pairs = _pairs(system.size, system.closed_size, False)
        # The multipliers must outweigh the outputs, and by no more than they have to.
        least = np.sum(system.outputs[:, : len(shape)] ** 2 / diagonal) / (1 + self.pace) or 1e-30
        for factor in least * 4.0 ** np.arange(_DOUBLINGS):
            problem = Problem(system, inequality, pairs, 0 * diagonal, _RANGE * factor * diagonal)
            if point := problem.tight(factor * shape):
                break
        else:
            return self._unproved(system)
        room = point.level + 1e-100
        is_done = lambda level, gap: gap < _ACCURACY * level + 1e-16 * room
        best = self._checked(problem, problem.minimise(point, room, is_done), 1e-16 * room)
        return best if best.level < np.inf else self._checked(problem, point, room)

    def fits(self, certificate: Certificate) -> bool:
        return overshoot_of(certificate.metric, np) <= self.constraint.max_overshoot
