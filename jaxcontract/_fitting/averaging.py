"""For a short record, one small model that stands for all those of a cross-validation."""

import numpy as np

from .growth import Grower, Wishes
from .least_squares import Estimate, Objective
from .segments import Segments, outputs_of
from .validation import Splits
from .workers import side_by_side

_REFIT_STEPS = 12
_TAUGHT, _LESSONS = 8192, 60  # samples and steps


def _surrogate(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Segments with the values and about the spectrum of these, at random phases."""
    spectrum = np.fft.rfft(inputs, axis=1)
    phases = np.exp(2j * np.pi * rng.random((*spectrum.shape[:2], 1)))
    ranks = np.fft.irfft(spectrum * phases, inputs.shape[1], axis=1).argsort(axis=1).argsort(axis=1)
    return np.take_along_axis(np.sort(inputs, axis=1), ranks, axis=1)


def averaged(teachers: list[Estimate], splits: Splits, grow: Grower, wishes: Wishes) -> Estimate:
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
