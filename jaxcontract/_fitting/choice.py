"""Choose a proved plant for standardised records: its size, its rate and when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .averaging import averaged
from .barrier import Barrier
from .growth import Grower, Wishes, climbed, sizes_to_try
from .least_squares import Estimate, Objective
from .linear import fit_linear, is_stable
from .segments import FOLDS, Segments, chained
from .validation import LAST_STEPS, RATE_SHARE, Scored, Splits

_SHORT = 4096  # targets. With fewer, one split is too noisy to choose by, and one fit to trust.
_WORKING = 16_500  # samples: many more than there are weights


class Chosen(NamedTuple):
    estimate: Estimate
    delta: float
    squares: tuple[np.ndarray, ...]  # held out: proved, linear and free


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

    whole, linear = fit_linear(splits, wishes.order)
    delta = wishes.delta or RATE_SHARE * np.log(max(whole.model.radius, 0.5))
    grow = Grower(Barrier(np.array(delta), 1.0, wishes.cap), rng)
    least = wishes.order or whole.model.size, wishes.hidden or 1
    plain = splits.scored([grow.linear(at, *least) for at in linear.estimates])
    proved, with_units = climbed(splits, plain, sizes_to_try(whole.model.size, wishes, data), grow)
    free = splits.freed(with_units).or_else(linear)

    if is_short:
        if proved is plain:
            end = grow.linear(whole, *least)
        else:
            end = averaged(proved.estimates, splits, grow, wishes)
        return Chosen(end, delta, (proved.squares, linear.squares, free.squares))
    finish = lambda scored, stage, **terms: _on_everything(
        scored.estimates[0], working, Splits(data, held_out, show), stage, **terms
    )
    linear = finish(linear, "linear", allows=is_stable(data))
    if proved is plain:
        [end] = linear.estimates
        proved = Splits(data, held_out, show).scored([grow.linear(end, *least)])
        # It is too small to overfit, so it may now see what was held out.
        end = Objective(data, allows=is_stable(data)).improved(end, LAST_STEPS)
        proved = proved._replace(estimates=[grow.linear(end, *least)])
    else:
        proved = finish(proved, "proved", barrier=grow.barrier)
    free = finish(free, "unconstrained")
    return Chosen(proved.estimates[0], delta, (proved.squares, linear.squares, free.squares))
