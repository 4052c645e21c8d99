import jax
import numpy as np
import pytest
from cases import approx
from scipy.integrate import solve_ivp

import jaxcontract as jc
from jaxcontract.experiments import load, save


def runs_of(force, starts, times):
    rate = lambda t, x: [x[1], -force(*x)]
    solve = lambda x, ts: solve_ivp(rate, ts[[0, -1]], x, t_eval=ts, rtol=1e-9, atol=1e-9).y.T
    return list(map(solve, starts, times))


def share(field, ts, run):
    return np.sqrt(
        np.mean(((np.asarray(field.trajectory(run[0], ts)) - run) / run.std(axis=0)) ** 2)
    )


def test_a_linear_oscillator_in_any_units_at_irregular_times(tmp_path):
    rng, scale, goal = np.random.default_rng(0), np.array([1e3, 1e-2]), np.array([500, 0.1])
    times = [np.cumsum(rng.exponential(0.2, length)) for length in (40, 25, 60)]
    runs = runs_of(lambda x, v: 0.4 * v + 4 * x, rng.normal(size=(3, 2)), times)
    times, runs = [1e-4 * ts for ts in times], [goal + scale * run for run in runs]
    fit = jc.fit_trajectories(times[:2], runs[:2], goal=goal, progress=False)
    field = load(save(tmp_path, fit.model))
    assert share(field, times[2], runs[2]) < 2e-3 and field.couplings is None
    assert not np.any(field(0, goal)) and jc.verify_params(field)
    rate, overshoot, _ = field.report()
    [verdict] = jc.verify_params(field).verdicts.values()
    assert rate == approx(-0.2e4, rel=0.01) and verdict.overshoot == approx(overshoot, rel=0.01)
    # The bound holds in the caller's units, where a small speed becomes a large position.
    ts, nudge = 1e-4 * np.linspace(0, 3, 20), np.array([0, 0.01])
    apart = np.linalg.norm(field.trajectory(goal + nudge, ts) - goal[None], axis=1) / 0.01
    assert (
        np.all(apart <= float(overshoot) * np.exp(float(rate) * ts))
        and apart.max() > overshoot / 10
    )


def test_learnt_coordinates_fit_a_spring_that_no_metric_proves():
    ts, starts = np.linspace(0, 6, 25), np.random.default_rng(0).uniform(-1.2, 1.2, (11, 2))
    runs = runs_of(lambda x, v: 0.4 * v + x + 0.5 * x**3, starts, [ts] * 11)
    fit = jc.fit_trajectories(ts, np.array(runs), hidden=2, progress=False)
    [new] = runs_of(lambda x, v: 0.4 * v + x + 0.5 * x**3, [[0.8, 0.5]], [ts])
    assert fit.model.couplings is not None and share(fit.model, ts, new) < 0.02
    assert np.all(fit.error < fit.linear_error / 5) and jc.verify_params(fit.model)
    rate = jax.jacfwd(lambda x: fit.model(0, x))(np.zeros(2))
    assert np.asarray(rate) == pytest.approx(np.array([[0, 1], [-1, -0.4]]), abs=0.05)


TIMES, RUNS = np.arange(20.0), np.random.default_rng(0).normal(size=(3, 20, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ts": TIMES[::-1]}, "increasing"),
        ({"ts": TIMES[:10]}, "10 and 20 samples"),
        ({"ts": [TIMES, TIMES]}, "2 and 3 records"),
        ({"ts": TIMES + 1e9 * (TIMES > 18)}, "gaps in ts"),
        ({"xs": RUNS[0]}, "too few samples"),
        ({"xs": RUNS * np.array([[[1, 0]]])}, r"xs\[1\] is constant"),
        ({"goal": [0, 0, 0]}, "goal must be"),
        ({"delta": 0.1}, "delta must be negative"),
    ],
)
def test_bad_runs_are_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_trajectories(**{"ts": TIMES, "xs": RUNS} | changes)


def test_scaling_is_refused_where_it_is_not_proved():
    with pytest.raises(ValueError, match="need euler_step=None"):
        jc.MLPField(2, euler_step=0.1, scale=[1, 2], key=jax.random.key(0))
