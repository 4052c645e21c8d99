"""Training that stops on held-out data, for one split or for several in step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .least_squares import Estimate, Objective
from .segments import Segments
from .workers import side_by_side

_FEWEST_STEPS, _MOST_STEPS = 16, 80
_PATIENCE, _PROGRESS = 12, 0.98  # it stops after so many steps that leave this share of the error
WORTH_UNITS, WORTH_GROWING = 0.95, 0.85  # of the held-out error: for any units, and for more
RATE_SHARE = 0.1  # the default δ, over the slowest linear mode's rate
LAST_STEPS = 5  # on all the samples
_EXACT = 1e-4  # of the signals' spread


class Scored(NamedTuple):
    """An estimate for each split, and their mean squared error on what they did not see."""

    estimates: list[Estimate]
    squares: np.ndarray  # for each channel

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.squares)))

    @property
    def is_exact(self) -> bool:
        return self.error < _EXACT

    def or_else(self, other: "Scored", share: float = 1.0) -> "Scored":
        """The other, if it leaves less than this share of the error."""
        return other if other.error < share * self.error else self


class Splits(NamedTuple):
    data: Segments
    held_out: list[np.ndarray]  # masks
    show: Callable[[str, float], Any]

    def scored(self, estimates: list[Estimate]) -> Scored:
        parts = [self.data.only(mask) for mask in self.held_out]
        pairs = zip(parts, estimates, strict=True)
        squares = sum(part.squares(estimate.outputs(part)) for part, estimate in pairs)
        counts = sum(part.scored.sum(axis=(0, 1)) for part in parts)
        return Scored(estimates, np.nan_to_num(squares / np.maximum(counts, 1), nan=np.inf))

    def trained(
        self, stage: str, starts: list[Estimate], steps: int = _MOST_STEPS, **terms: Any
    ) -> Scored:
        """All splits stop at the same step, so that none can pick a lucky one."""
        pairs = zip(self.held_out, starts, strict=True)
        paths = [Objective(self.data.only(~mask), **terms).steps(start) for mask, start in pairs]
        best = latest = self.scored(starts)
        history = [best.error]
        for _ in range(0 if best.is_exact else steps):
            before = list(zip(paths, latest.estimates, strict=True))
            latest = self.scored(list(side_by_side(lambda pair: next(*pair), before)))
            best = best.or_else(latest)
            history.append(best.error)
            self.show(stage, best.error)
            is_late = len(history) > _FEWEST_STEPS
            if best.is_exact or (is_late and best.error > _PROGRESS * history[-_PATIENCE - 1]):
                break
        return best

    def freed(self, *proved: Scored) -> Scored:
        """The best of these, when each is trained on without its constraint."""
        starts = {id(one): [at._replace(proof=None) for at in one.estimates] for one in proved}
        ends = (self.trained("unconstrained", start) for start in starts.values())
        return functools.reduce(Scored.or_else, ends)
