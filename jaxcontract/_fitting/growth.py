"""Give a plant more states and units, for as long as held-out data say that it pays."""

from typing import Any, NamedTuple

import numpy as np

from .._networks.system import Units
from .barrier import Barrier
from .least_squares import Estimate
from .segments import Segments
from .validation import WORTH_GROWING, WORTH_UNITS, Scored, Splits

MAX_WEIGHTS = 4000  # a step costs their square for each sample
_MOST_CHOSEN_WEIGHTS = 1500
_RUNGS = (1, 8), (4, 16), (6, 32)  # states beyond the linear model's, and units
_EVIDENCE = 8.0  # the gain in log-likelihood that units must bring


class Wishes(NamedTuple):
    """What the caller fixed. `delta` is per sample."""

    order: int | None
    hidden: int | None
    delta: float | None
    cap: Units | None


def weights_in(order: int, hidden: int, inputs: int, outputs: int) -> int:
    return (order + outputs) * (order + inputs + 1 + hidden) + hidden * (order + inputs + 1)


class Grower(NamedTuple):
    barrier: Barrier
    rng: np.random.Generator

    def __call__(self, at: Estimate, size: int, units: int) -> Estimate | None:
        """The estimate with room to learn more, and a certificate."""
        plant = at.model.grown(size, units, self.rng)
        if at.proof is None:
            plant = plant.slowed_at_most(np.exp(1.2 * self.barrier.delta))
        if (inside := self.barrier.entered(plant)) is None:
            return None
        states = np.pad(at.states, ((0, 0), (0, size - at.model.size)))
        return Estimate(inside[0], states, inside[1])

    def linear(self, at: Estimate, size: int, units: int) -> Estimate:
        if (start := self(at, size, units)) is None:
            raise ValueError("No model was found that reaches this delta and gain. Loosen them.")
        return start


def sizes_to_try(order: int, wishes: Wishes, data: Segments) -> list[tuple[int, int]]:
    sizes = [
        (wishes.order or max(order, 2) + more, wishes.hidden or units) for more, units in _RUNGS
    ]
    channels = data.inputs.shape[2], data.targets.shape[2]
    small = (size for size in sizes if weights_in(*size, *channels) <= _MOST_CHOSEN_WEIGHTS)
    return list(dict.fromkeys([sizes[0], *small]))


def climbed(
    splits: Splits, start: Scored, sizes: list[tuple[int, int]], grow: Grower
) -> tuple[Scored, Scored]:
    """Grow the model for as long as that pays. Returns the best, and the best with units."""
    tried = [start]
    sure = 2 if len(splits.held_out) > 1 else 1  # rungs. Averaging makes the larger one better.
    for size, units in sizes:
        starts: list[Any] = [grow(at, size, units) for at in tried[-1].estimates]
        if tried[-1].is_exact or any(start is None for start in starts):
            break
        tried.append(splits.trained(f"{size} states, {units} units", starts, barrier=grow.barrier))
        if len(tried) > 1 + sure and tried[-1].error > WORTH_GROWING * tried[-2].error:
            tried.pop()
            break
    # Units can also follow a slow disturbance across the held-out blocks, so they must do more.
    samples = splits.data.independent_samples(start.estimates[0].outputs(splits.data))
    return start.or_else(tried[-1], min(WORTH_UNITS, np.exp(-_EVIDENCE / samples))), tried[-1]
