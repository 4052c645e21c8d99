"""The best certificate of a fixed network, by a primal-dual interior-point method in float64.

The inequality is linear in `Π = diag(SᵀS, t²)`: it reads `Sym(AᵀΠB) + YᵀY ⪯ level · head`. The head
is `SᵀS` on the states when the level is the growth, and `I` on the inputs when it is the squared
gain. Each unknown touches only two rows of `A` and `B`, so a step costs a few products, where a
general solver's costs hundreds. The direction is that of Helmberg, Kojima and Monteiro.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from .inequality import Inequality
from .system import System

_MAX_STEPS = 150
_LENGTHS = 0.7 ** np.arange(40)
_CLEARANCE = 1.1  # a step this much longer must still be inside

_Blocks = list[np.ndarray]  # the inequality, and the lower and the upper bound on Π


class Point(NamedTuple):
    multipliers: np.ndarray
    level: float
    dual: np.ndarray  # of the inequality


class Problem(NamedTuple):
    """A system with inputs asks for its gain, at the inequality's growth. Others ask for growth."""

    system: System
    inequality: Inequality
    pairs: np.ndarray  # the rows and columns of the unknown entries of Π
    low: np.ndarray  # diagonal bounds on Π
    high: np.ndarray

    @property
    def is_gain(self) -> bool:
        return self.system.rates.shape[1] > self.system.closed_size

    def _factors(self, growth: float) -> tuple[np.ndarray, np.ndarray]:
        (rates, arguments, _), (h, m, _) = self.system, self.inequality
        x, z = np.split(np.eye(self.system.closed_size, rates.shape[1]), [len(rates)])
        stretch = 1 + np.sqrt(max(1 + h * growth, 0))
        return (
            np.concatenate([stretch * x + h * rates, 2 * (z - m * arguments)]),
            np.concatenate([rates - growth / stretch * x, arguments - z]),
        )

    def _at(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return self._factors(self.inequality.growth if self.is_gain else level)

    def _head(self, multipliers: np.ndarray) -> np.ndarray:
        inputs = self.system.rates.shape[1] - self.system.closed_size
        if inputs:
            return np.pad(np.eye(inputs), (self.system.closed_size, 0))
        return np.pad(multipliers[: self.system.size, : self.system.size], (0, self.units))

    @property
    def units(self) -> int:
        return len(self.system.arguments)

    def _slacks(self, multipliers: np.ndarray, level: float) -> _Blocks:
        (a, b), outputs = self._at(level), self.system.outputs
        slack = -_sym(a.T @ multipliers @ b) - outputs.T @ outputs
        slack = slack + level * self._head(multipliers) if self.is_gain else slack
        return [slack, multipliers - np.diag(self.low), np.diag(self.high) - multipliers]

    def tight(self, multipliers: np.ndarray) -> Point | None:
        """The least level that these multipliers prove, or `None` if no level is enough."""
        slack, head = self._slacks(multipliers, 0)[0], self._head(multipliers)
        on = np.diag(head) > 0
        try:
            lift = np.eye(len(on))[:, on]
            lift[~on] = -_solve(slack[~on][:, ~on], slack[~on][:, on])
            values, vectors = scipy.linalg.eigh(-slack[on] @ lift, head[on][:, on])
        except (np.linalg.LinAlgError, ValueError):
            return None
        worst = lift @ vectors[:, -1]
        return Point(multipliers, values[-1], np.outer(worst, worst))

    def _traces(self, terms: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """`Σ trace(E U E' V)` over the terms `(U, V)`, for all unknowns `E = eᵢeⱼᵀ + eⱼeᵢᵀ`."""
        orders, (rows, cols) = (self.pairs, self.pairs[::-1]), self.pairs
        left = np.stack([u[j] for u, _ in terms for _, j in orders], axis=1)
        right = np.stack([v.T[i] for _, v in terms for i, _ in orders], axis=1)
        # The unknowns off the diagonal come first, and lie in the metric's corner.
        off = np.count_nonzero(rows != cols)
        size = cols[:off].max(initial=-1) + 1
        corner = left[..., :size].mT @ right[..., :size]
        on_diagonal = 2 * np.einsum("ktl,ktl->kl", left, right)[:, rows[off:]]
        return np.hstack([(corner + corner.mT)[:, rows[:off], cols[:off]], on_diagonal])

    def _direction(
        self, point: Point, slacks: _Blocks, duals: _Blocks, mu: float
    ) -> tuple[np.ndarray, float, _Blocks]:
        """The changes of Π, of the level and of the duals, towards the central point for μ."""
        (a, b), head = self._at(point.level), self._head(point.multipliers)
        inverses = [_solve(slack, np.eye(len(slack))) for slack in slacks]
        entries = lambda matrix: (matrix + matrix.T)[tuple(self.pairs)]
        za, zb, sa, sb = (side @ middle for middle in (point.dual, inverses[0]) for side in (a, b))
        mixed = sb @ a.T
        terms = [(zb @ b.T, sa @ a.T / 4), (za @ a.T, sb @ b.T / 4), (zb @ a.T, mixed / 2)]
        hessian = _sym(self._traces([*terms, *zip(duals[1:], inverses[1:], strict=True)]))
        with_level = -entries(zb @ head @ sa.T + za @ head @ sb.T)[:, None] / 2
        on_level = np.sum(head @ point.dual * (inverses[0] @ head), keepdims=True)
        hessian = np.block([[hessian, with_level], [with_level.T, on_level]])
        gradient = mu * entries(mixed - inverses[1] + inverses[2])
        gradient = np.append(gradient, 1 - mu * np.sum(head * inverses[0]))
        *step, rise = -_solve(hessian + 1e-14 * np.diag(np.diag(hessian)), gradient)

        change = np.zeros_like(point.multipliers)
        change[tuple(self.pairs)] = step
        change = change + change.T
        moves = rise * head - _sym(a.T @ change @ b), change, -change
        blocks = zip(inverses, duals, moves, strict=True)
        return change, rise, [_sym((mu * np.eye(len(z)) - z @ d) @ s) - z for s, z, d in blocks]

    def _advance(self, point: Point, duals: _Blocks, share: float) -> tuple[Point, _Blocks, float]:
        """Aim at `share` of the gap. Also returns how much of a full step was taken."""
        multipliers, level, _ = point
        slacks = self._slacks(multipliers, level)
        mu = share * _gap(slacks, duals) / sum(map(len, slacks))
        change, rise, moves = self._direction(point, slacks, duals, mu)
        primal = lambda length: (multipliers + length * change, level + length * rise)
        dual = lambda length: [z + length * move for z, move in zip(duals, moves, strict=True)]
        lengths = _longest(lambda length: self._slacks(*primal(length))), _longest(dual)
        duals = dual(lengths[1])
        return Point(*primal(lengths[0]), duals[0]), duals, min(lengths)

    def minimise(self, start: Point, room: float, is_done: Callable[[float, float], bool]) -> Point:
        """From `room` above a tight point, until `is_done(level, gap)`."""
        slacks = self._slacks(start.multipliers, start.level + room)
        duals = [_solve(slack, np.eye(len(slack))) for slack in slacks]
        total = np.sum(duals[0] * self._head(start.multipliers))
        duals = [dual / total for dual in duals]
        point, length = Point(start.multipliers, start.level + room, duals[0]), 0.0
        for _ in range(_MAX_STEPS):
            try:
                point, duals, length = self._advance(point, duals, max(0.1, 0.8 * (1 - length)))
            except (np.linalg.LinAlgError, ValueError):  # rounding has ended the path
                break
            # After a short step the duals may not be feasible, and then their gap bounds nothing.
            gap = _gap(self._slacks(*point[:2]), duals) if length > 0.3 else np.inf
            if is_done(point.level, gap):
                break
        return (self.tight(point.multipliers) or start)._replace(dual=point.dual)

    def slope(self, point: Point) -> System:
        """The derivative of the level by the system, from the envelope theorem."""
        (h, m, _), size, (a, b) = self.inequality, self.system.size, self._at(point.level)
        by_a, by_b = (point.multipliers @ factor @ point.dual for factor in (b, a))
        by_outputs = 2 * self.system.outputs @ point.dual
        return System((h * by_a + by_b)[:size], (by_b - 2 * m * by_a)[size:], by_outputs)


def _sym(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


def _solve(positive: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(positive), rhs)


def _gap(slacks: _Blocks, duals: _Blocks) -> float:
    return sum(map(np.vdot, slacks, duals))


def _longest(blocks_at: Callable[[float], _Blocks]) -> float:
    """The longest step that leaves every block clear of the edge of the semidefinite cone."""
    for length in _LENGTHS:
        if all(
            scipy.linalg.lapack.dpotrf(block)[1] == 0 for block in blocks_at(_CLEARANCE * length)
        ):
            return length
    raise np.linalg.LinAlgError("no step is inside")
