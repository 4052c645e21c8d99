"""Choose a proved plant for standardised records: its size, its rate and when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._networks.system import Units
from .barrier import Barrier
from .least_squares import Estimate, Objective
from .linear import fit_linear, is_stable
from .segments import FOLDS, Segments, chained, outputs_of
from .validation import LAST_STEPS, RATE_SHARE, WORTH_GROWING, WORTH_UNITS, Scored, Splits
from .workers import side_by_side

MAX_WEIGHTS = 4000  # a step costs their square for each sample
_MOST_LINEAR_STATES = 16
_RUNGS = (1, 8), (4, 16), (6, 32)  # states beyond the linear model's, and units
_MOST_CHOSEN_WEIGHTS = 1500
_EVIDENCE = 8.0  # the gain in log-likelihood that units must bring
_SHORT = 4096  # targets. With fewer, one split is too noisy to choose by, and one fit to trust.
_WORKING = 16_500  # samples: many more than there are weights
_REFIT_STEPS = 12
_TAUGHT, _LESSONS = 8192, 60  # samples and steps


class Wishes(NamedTuple):
    """What the caller fixed. `delta` is per sample."""

    order: int | None
    hidden: int | None
    delta: float | None
    cap: Units | None


class Chosen(NamedTuple):
    estimate: Estimate
    delta: float
    squares: tuple[np.ndarray, ...]  # held out: proved, linear and free


def weights_in(order: int, hidden: int, inputs: int, outputs: int) -> int:
    return (order + outputs) * (order + inputs + 1 + hidden) + hidden * (order + inputs + 1)


class _Grower(NamedTuple):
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


def _sizes(order: int, wishes: Wishes, data: Segments) -> list[tuple[int, int]]:
    sizes = [
        (wishes.order or max(order, 2) + more, wishes.hidden or units) for more, units in _RUNGS
    ]
    channels = data.inputs.shape[2], data.targets.shape[2]
    small = (size for size in sizes if weights_in(*size, *channels) <= _MOST_CHOSEN_WEIGHTS)
    return list(dict.fromkeys([sizes[0], *small]))


def _climbed(
    splits: Splits, start: Scored, sizes: list[tuple[int, int]], grow: _Grower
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


def _surrogate(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Segments with the values and about the spectrum of these, at random phases."""
    spectrum = np.fft.rfft(inputs, axis=1)
    phases = np.exp(2j * np.pi * rng.random((*spectrum.shape[:2], 1)))
    ranks = np.fft.irfft(spectrum * phases, inputs.shape[1], axis=1).argsort(axis=1).argsort(axis=1)
    return np.take_along_axis(np.sort(inputs, axis=1), ranks, axis=1)


def _taught(teachers: list[Estimate], splits: Splits, grow: _Grower, wishes: Wishes) -> Estimate:
    """One model that does what the splits' models do on average, which beats each of them.

    They first get to see what they held out. It is then fitted to the records, and to their
    average on new inputs like the old.
    """
    data, (count, length, _) = splits.data, splits.data.inputs.shape
    whole = Objective(data, grow.barrier)
    refit = lambda at: whole.improved(at._replace(damping=1e-3), _REFIT_STEPS)
    teachers = list(side_by_side(refit, teachers))
    which = np.arange(max(_TAUGHT // length, count)) % count
    inputs = _surrogate(data.inputs[which], grow.rng)
    answers = [outputs_of(at.model, at.states[which], inputs) for at in teachers]
    targets = np.sort(answers, axis=0)[1:-1].mean(axis=0)  # one may stray far
    new = Segments(inputs, targets, np.ones(targets.shape, bool), data.continues[which])
    both = Segments(*map(np.concatenate, zip(data, new, strict=True)))
    starts = [at._replace(states=np.concatenate([at.states, at.states[which]])) for at in teachers]
    start = min(starts, key=lambda at: both.squares(at.outputs(both)).sum())
    size = wishes.order or start.model.size + 1, wishes.hidden or len(start.model.arguments) + 8
    show = lambda error: splits.show("averaging", error)
    return Objective(both, grow.barrier).improved(grow(start, *size) or start, _LESSONS, show)


def _on_everything(
    at: Estimate, working: np.ndarray, splits: Splits, stage: str, **terms: Any
) -> Scored:
    """Take the last steps on all the segments, and score each record as one simulation."""
    data = splits.data
    states = np.zeros((len(data.inputs), at.model.size))
    states[working] = at.states
    at = at._replace(states=chained(at.model, states, data))
    if len(working) < len(states):
        settle = Objective(data.only(~splits.held_out[0]), is_fixed=True)
        at = at._replace(states=settle.improved(Estimate(at.model, at.states), 3).states)
        [at] = splits.trained(f"{stage}, all samples", [at], LAST_STEPS, **terms).estimates
    return splits.scored([at._replace(states=chained(at.model, at.states, data))])


def choose(
    data: Segments, wishes: Wishes, rng: np.random.Generator, show: Callable[[str, float], Any]
) -> Chosen:
    is_short = np.count_nonzero(data.scored) < _SHORT and data.inputs[..., 0].size < 4 * _SHORT
    rounds = np.clip(data.inputs.shape[1] // 200, 1, 4)
    held_out = [data.fold(k, rounds) for k in range(FOLDS)] if is_short else [data.fold(FOLDS - 1)]
    working = data.working_set(_WORKING, rng)
    splits = Splits(data.take(working), [mask[working] for mask in held_out], show)

    whole, linear = fit_linear(
        splits, min(wishes.order or _MOST_LINEAR_STATES, _MOST_LINEAR_STATES)
    )
    delta = wishes.delta or RATE_SHARE * np.log(max(whole.model.radius, 0.5))
    grow = _Grower(Barrier(np.array(delta), 1.0, wishes.cap), rng)
    least = wishes.order or whole.model.size, wishes.hidden or 1
    plain = splits.scored([grow.linear(at, *least) for at in linear.estimates])
    proved, with_units = _climbed(splits, plain, _sizes(whole.model.size, wishes, data), grow)
    free = splits.freed(with_units).or_else(linear)

    if is_short:
        is_linear = proved is plain
        end = (
            grow.linear(whole, *least)
            if is_linear
            else _taught(proved.estimates, splits, grow, wishes)
        )
        return Chosen(end, delta, (proved.squares, linear.squares, free.squares))
    finish = lambda scored, stage, **terms: _on_everything(
        scored.estimates[0], working, Splits(data, held_out, show), stage, **terms
    )
    linear = finish(linear, "linear", allows=is_stable(data))
    if proved is plain:
        end = grow.linear(linear.estimates[0], *least)
        proved = Splits(data, held_out, show).scored([end])
    else:
        proved = finish(proved, "proved", barrier=grow.barrier)
    free = finish(free, "unconstrained")
    return Chosen(proved.estimates[0], delta, (proved.squares, linear.squares, free.squares))
