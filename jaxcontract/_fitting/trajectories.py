"""`fit_trajectories`: a proved `MLPField` from observed states."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._checks import as_count, as_number
from .._models.mlp_field import MLPField
from .._models.scaling import per_channel
from .._networks.constraint import MAX_OVERSHOOT
from .._networks.inequality import Certificate
from .._networks.system import Weights
from .barrier import Barrier
from .flow import Flow
from .least_squares import Estimate, Objective
from .result import Fit, fitting, with_proof
from .segments import Segments
from .signals import MAX_SAMPLES, Signals, as_records, check_lengths
from .validation import LAST_STEPS, RATE_SHARE, WORTH_GROWING, WORTH_UNITS, Scored, Splits

_LONGEST_STEP = 0.3  # of RK4, in the time that the fastest linear mode takes for a radian
_SEGMENT, _WORKING = 1024, 5000  # samples
_UNITS, _MOST_UNITS, _COUPLINGS, _MOST_COUPLED_STATES = 16, 64, 8, 6


def _times(ts: Any, runs: list[np.ndarray]) -> list[np.ndarray]:
    is_list = isinstance(ts, list | tuple) or np.ndim(ts) != 2
    records = as_records(ts if is_list else list(ts), "ts")
    records = records * len(runs) if len(records) == 1 else records
    check_lengths(records, runs, "ts and xs")
    for number, times in enumerate(records):
        steps = np.diff(times, axis=0)
        if times.shape[1] > 1 or not (len(steps) and np.all((steps > 0) & (steps < np.inf))):
            raise ValueError(f"ts must be two or more finite, increasing times; see run {number}.")
    return [times[:, 0] for times in records]


def _regression(times: list, runs: list, has_goal: bool) -> np.ndarray:
    """`[F c]`, by the trapezoidal rule."""
    gaps = np.concatenate([np.diff(ts) for ts in times])[:, None]
    middles = np.concatenate([(run[1:] + run[:-1]) / 2 for run in runs])
    changes = np.concatenate([np.diff(run, axis=0) for run in runs])
    # The rule does not hold across a long pause.
    weights = 1 / np.maximum(gaps / np.quantile(gaps, 0.9), 1) ** 2
    regressors = np.pad(middles, ((0, 0), (0, 1)), constant_values=not has_goal) * gaps
    return np.linalg.lstsq(weights * regressors, weights * changes, rcond=1e-4)[0].T


def _segments(times: list, runs: list) -> tuple[Segments, np.ndarray]:
    """With unobserved samples within long gaps, so that one step spans each. Also their starts."""
    counts = [np.ceil(np.diff(ts) / _LONGEST_STEP).astype(int) for ts in times]
    total = sum(int(count.sum()) for count in counts)
    if total > min(MAX_SAMPLES, 100 * sum(map(len, runs))):
        raise ValueError("The gaps in ts are far longer than the motion. Split the runs at them.")
    durations, observed, guessed = [], [], []
    for ts, run, count in zip(times, runs, counts, strict=True):
        rows, every = np.append(0, np.cumsum(count)), np.arange(count.sum() + 1)
        durations.append(np.append(np.repeat(np.diff(ts) / count, count), 0)[:, None])
        guessed.append(np.stack([np.interp(every, rows, x) for x in run.T], axis=1))
        observed.append(np.where(np.isin(every, rows)[:, None], guessed[-1], np.nan))
    starts = Segments.cut(durations, guessed, _SEGMENT).targets[:, 0]
    return Segments.cut(durations, observed, _SEGMENT), starts


def _held_out(data: Segments) -> np.ndarray:
    """Every fifth run but for its first sample, or blocks of time if there are few runs."""
    if len(data.inputs) < 4:
        return data.fold(3, rounds=2)
    is_chosen = np.arange(len(data.inputs)) % 5 == 2
    return is_chosen[:, None, None] & (np.cumsum(data.scored, axis=1) > 1)


def _choose(
    data: Segments, starts: np.ndarray, flow: Flow, delta: float | None, hidden: int,
    rng: np.random.Generator, show: Callable[[str, float], Any],
) -> tuple[Estimate, float, tuple[Scored, ...]]:  # fmt: skip
    working = data.working_set(_WORKING, rng)
    splits = Splits(part := data.take(working), [_held_out(part)], show)
    training = Objective(part.only(~splits.held_out[0]))
    linear = splits.scored([training.improved(Estimate(flow, starts[working]), 30)])
    [(flow, states, _, _)] = linear.estimates

    matrix = flow.field.weights.linear
    slowest = np.linalg.eigvals(matrix).real.max()
    delta = delta or RATE_SHARE * min(slowest, -1 / data.inputs.sum(axis=1).max())
    barrier = Barrier(np.array(delta), None)
    flow = flow.with_linear(matrix - max(slowest - 1.2 * delta, 0) * np.eye(len(matrix)))

    def trained(stage: str, flow: Flow, states: np.ndarray) -> Scored:
        if (inside := barrier.entered(flow)) is None:
            raise ValueError("No field was found that reaches this delta. Loosen it.")
        return splits.trained(stage, [Estimate(flow, states, inside[1])], barrier=barrier)

    best = plain = trained("proved, linear", flow, states)
    with_units = trained(f"{hidden} units", flow.with_units(hidden, rng), states)
    best = best.or_else(with_units, WORTH_UNITS)
    if 1 < len(matrix) <= _MOST_COUPLED_STATES and not best.is_exact:
        coupled = trained("learnt coordinates", flow.with_couplings(_COUPLINGS, rng), states)
        if coupled.error < WORTH_UNITS * plain.error and not coupled.is_exact:
            [(flow, states, _, _)] = coupled.estimates
            both = trained("coordinates and units", flow.with_units(hidden, rng), states)
            coupled = coupled.or_else(both, WORTH_GROWING)
        best = best.or_else(coupled, WORTH_GROWING)
    [end] = best.estimates
    free = splits.freed(best, with_units).or_else(linear)

    states = np.array(end.model.states_at(starts))
    states[working] = end.states
    last = Objective(data, barrier)
    end = last.improved(end._replace(states=states), LAST_STEPS, lambda e: show("all samples", e))
    return end, delta, (best, linear, free)


def _as_field(fitted: MLPField, proof: Certificate, pace: float, **settings: Any) -> MLPField:
    """In the caller's unit of time."""
    (first, last), linear = fitted.weights.layers, fitted.weights.linear
    overshoot = float(np.clip(1.1 * np.linalg.cond(proof.metric), 100, MAX_OVERSHOOT))
    field = MLPField(
        len(last), width=len(first), depth=1, euler_step=None, max_overshoot=overshoot,
        key=jax.random.key(0), **settings,
    )  # fmt: skip
    weights = Weights((first, pace * last), pace * linear)
    certificate = Certificate(proof.metric, proof.scales * pace**0.5, pace)
    offset = None if fitted.offset is None else pace * fitted.offset
    values = weights, certificate, fitted.biases, offset, fitted.couplings
    places = lambda f: (f.network.weights, f.network.certificate, f.biases, f.offset, f.couplings)
    values = jax.tree.map(lambda x: jnp.asarray(x, float), values)
    return eqx.tree_at(places, field, values, is_leaf=lambda x: x is None)


def fit_trajectories(
    ts: Any,
    xs: Any,
    *,
    goal: Any = None,
    hidden: int = _UNITS,
    delta: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fit[MLPField]:
    """Fit a field whose exact flow provably brings every start to one point.

    Args:
        ts: The times, regular or not: one vector for all the runs, or one for each.
        xs: The whole state, in any units: a `(run, time, state)` array, a list of `(time, state)`
            arrays, or one of them.
        goal: That point, if it is known.
        hidden: The number of hidden units.
        delta: The rate, which is negative. By default it is a tenth of the slowest linear mode's.
        seed: For the random starts.
        progress: Whether a fit that lasts over two seconds shows its stage on `stderr`.
    """
    runs, names, mean, scale = Signals.of(xs, "xs")
    times, hidden = _times(ts, runs), as_count(hidden, "hidden", _MOST_UNITS)
    if delta is not None and as_number(delta, "delta") >= 0:
        raise ValueError(f"delta must be negative, got {delta}.")
    centre = {"mean": mean}
    if goal is not None:
        centre = {"goal": np.array(per_channel(goal, len(names), "goal", positive=False))}
        runs = [run + (mean - centre["goal"]) / scale for run in runs]

    rates = _regression(times, runs, goal is not None)
    pace = max(np.abs(np.linalg.eigvals(rates[:, :-1])).max(), 1 / max(map(np.ptp, times)))
    data, starts = _segments([pace * (ts - ts[0]) for ts in times], runs)
    with fitting(progress) as show:
        flow = Flow.linear(rates[:, :-1] / pace, rates[:, -1] / pace if goal is None else None)
        rng = np.random.default_rng(seed)
        end, rate, scores = _choose(data, starts, flow, delta and delta / pace, hidden, rng, show)
        proof = jax.tree.map(np.asarray, end.proof.certificate())
    field = _as_field(
        end.model.field, proof, pace, delta=delta or rate * pace, scale=scale, **centre
    )
    error, linear, free = (scale * np.sqrt(scored.squares) for scored in scores)
    return Fit(with_proof(field), error, linear, free, scale, names)
