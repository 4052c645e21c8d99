import functools

import jax
import numpy as np
import pytest
import scipy.io
import scipy.signal
from oracles import network_matrix

import jaxcontract as jc
from jaxcontract._fitting.least_squares import Estimate, Objective, flat
from jaxcontract._fitting.plant import Plant
from jaxcontract._fitting.segments import Segments, chained
from jaxcontract.experiments import export_matrices, load, save

SMALL = {"sample_time": 0.5, "order": 2, "hidden": 4, "progress": False}
LEVEL = 1e5  # float32 could not hold the input on top of it


def lag(u, samples=5):
    return scipy.signal.lfilter([0, 1 / samples], [1, 1 / samples - 1], u, axis=0)


def saturating(length, seed):
    """It starts in motion, and has offsets and units."""
    u = np.random.default_rng(seed).normal(size=(length + 40, 1))
    return LEVEL + 0.01 * u[40:], 20 + 100 * np.tanh(3 * lag(u))[40:]


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@functools.cache
def long_fit(**changes):
    """Unequal records, of which one is cut into segments, with a tenth of the outputs missing."""
    u, y = zip(*(saturating(length, length) for length in (3500, 900, 300, 7)), strict=True)
    rng = np.random.default_rng(0)
    y = [np.where(rng.random(x.shape) < 0.1, np.nan, x + rng.normal(size=x.shape)) for x in y]
    return jc.fit_records(list(u), y, **SMALL | changes)


def test_a_fit_reaches_the_noise_and_says_so():
    fit, (u, y) = long_fit(), saturating(500, 1)
    assert rms((fit.model.simulate(u) - y)[50:]) < 0.3
    assert fit.error == pytest.approx(1, rel=0.15) and fit.linear_error > 10 and not fit.binds
    assert "costs little" in str(fit) and fit.model.start.dtype == np.float32


def test_the_exported_certificate_proves_the_exported_model(tmp_path):
    export_matrices(tmp_path / "plant.npz", model := long_fit().model)
    m = np.load(tmp_path / "plant.npz")
    field = {"layers": [m["H"], m["G"]], "linear": m["F"], "leak": 0, "step": 0.5, "slope": 0}
    growth = np.expm1(0.999 * m["delta"]) / 0.5
    matrix = network_matrix(field, m["metric"].T @ m["metric"], np.diag(m["scales"] ** 2), growth)
    assert np.linalg.eigvalsh(matrix)[-1] <= 0 and m["delta"] < 0 and jc.verify_params(model)


def test_a_fitted_model_saves_with_its_names(tmp_path):
    model, (u, _) = long_fit().model, saturating(20, 1)
    again = load(save(tmp_path, model))
    assert np.array_equal(again.simulate(u), model.simulate(u)) and again.output_names == ("y",)


def test_the_first_samples_of_a_new_record_give_its_state():
    model, (u, y) = long_fit().model, saturating(60, 2)
    state = model.estimate_state(u[:10], np.where(np.arange(10)[:, None] == 3, np.nan, y[:10]))
    assert rms(model.simulate(u, state) - y) < 0.5 < rms(model.simulate(u) - y) / 4
    with pytest.raises(ValueError, match="must have shapes"):
        model.estimate_state(u, y[:5])
    with pytest.raises(ValueError, match="some of the outputs"):
        model.estimate_state(u, np.nan * y)


@pytest.mark.parametrize("shift", [0, 0.003])
def test_the_linearization_matches_small_changes_about_rest(shift):
    model, small = long_fit().model, 2e-5 * np.random.default_rng(0).normal(size=(60, 1))
    system = model.linearize(LEVEL + shift)
    at_rest = np.full((300, 1), LEVEL + shift)
    runs = [model.simulate(np.concatenate([at_rest, at_rest[:60] + s * small])) for s in (1, -1)]
    expected = np.asarray(runs[0] - runs[1])[300:] / 2
    assert isinstance(system, scipy.signal.StateSpace) and system.dt == 0.5
    assert rms(scipy.signal.dlsim(system, small)[1] - expected) < 0.01 * rms(expected)


def test_a_gain_that_the_data_exceed_is_kept_and_reported():
    fit = long_fit(gain=1e4)  # the plant's is three times that
    u, other = saturating(400, 3)[0], LEVEL + np.full((400, 1), 0.001)
    for v in (u, 0 * u + LEVEL):
        assert rms(fit.model.simulate(v) - fit.model.simulate(other)) <= 1e4 * rms(v - other)
    assert 0.8e4 < fit.model.report().gain <= 1e4 and jc.verify_params(fit.model)
    assert fit.binds and "The constraint binds" in str(fit)


def test_a_rate_faster_than_the_plant_is_kept():
    fit = long_fit(delta=-1.5)
    assert fit.model.report().rate <= -1.5 and fit.binds
    [verdict] = jc.verify_params(fit.model).verdicts.values()
    assert verdict.upper == pytest.approx(float(fit.model.report().rate), rel=0.01)


def test_a_short_linear_record_gives_the_linear_model_of_its_order():
    rng = np.random.default_rng(0)
    u, poles = rng.normal(size=300), np.poly(0.98 * np.exp([0.5j, -0.5j])).real
    y = scipy.signal.lfilter([0, 1], poles, u) + 0.3 * rng.normal(size=300)
    with jax.enable_x64(True):
        fit = jc.fit_records(u, y, sample_time=1, hidden=1, progress=False)
    assert np.poly(fit.model.linearize().A) == pytest.approx(poles, abs=0.005)
    assert fit.error == pytest.approx(fit.linear_error) and fit.model.start.dtype == np.float64


def test_a_step_is_the_gauss_newton_step_of_finite_differences(x64):
    rng = np.random.default_rng(0)
    plant = Plant.static(1, 2).grown(2, 3, rng)
    at = Estimate(plant, rng.normal(size=(3, 2)))
    at = at.moved(0.1 * rng.normal(size=len(flat(plant))) * flat(plant.prior()).astype(bool), 0)
    y = np.where(rng.random((50, 2)) < 0.2, np.nan, 1.0)
    data, count = Segments.cut([rng.normal(size=(50, 1))], [y], 20), len(flat(plant))
    outputs = lambda v: at.moved(v[:count], v[count:].reshape(3, 2)).outputs(data)[data.scored]
    slopes = np.array([outputs(v) - outputs(-v) for v in 1e-6 * np.eye(count + 6)]).T / 2e-6
    slopes[:, count - 1] = 0  # the pace is not trained
    errors = outputs(np.zeros(count + 6)) - 1
    expected = -np.linalg.solve(slopes.T @ slopes + np.eye(count + 6), slopes.T @ errors)
    objective = Objective(data)
    gradient = objective._gradient(at, at.outputs(data) - data.targets)
    step = objective._normal(at, 1.0, count).solver(1.0, 1.0)(*gradient)
    assert flat(step) == pytest.approx(expected, abs=1e-6)
    whole = Segments.cut([data.inputs.reshape(-1, 1)], [data.targets.reshape(-1, 2)], 100)
    joined = at._replace(states=chained(at.model, at.states, data)).outputs(data)
    assert joined.ravel() == pytest.approx(at._replace(states=at.states[:1]).outputs(whole).ravel())


RAMP = np.arange(100.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"u": np.c_[RAMP, 0 * RAMP + 3]}, r"u\[1\] is constant at 3"),
        ({"u": 0 * RAMP, "input_names": ["valve"]}, "valve is constant"),
        ({"u": np.where(RAMP == 7, np.nan, RAMP)}, "u is nan at sample 7"),
        ({"y": np.where(RAMP == 7, np.inf, RAMP)}, "y is inf at sample 7"),
        ({"y": np.where(RAMP > 9, np.nan, RAMP)}, "y has too few samples: 10"),
        ({"y": RAMP[:50]}, "100 and 50 samples"),
        ({"y": [RAMP, RAMP]}, "1 and 2 records"),
        ({"u": RAMP[None]}, r"shape \(time, channel\)"),
        ({"u": ["on"] * 100}, "real numbers"),
        ({"u": RAMP[:, None].tolist()}, "rows or records"),
        ({"u": 1j * RAMP}, "real numbers"),
        ({"output_names": ["a", "b"]}, "1 channels"),
        ({"sample_time": 0}, "sample_time must be positive"),
        ({"delta": 0}, "delta must be negative"),
        ({"gain": -1}, "unreachable"),
        ({"order": 0}, "order must be a positive integer"),
        ({"order": 500}, "the limit is 4,000"),
    ],
)
def test_bad_records_are_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_records(**{"u": RAMP, "y": RAMP, "sample_time": 1} | changes)


def test_identify_and_predict_on_a_short_table(command):
    def write(name, length, seed):
        table = np.concatenate(saturating(length, seed), axis=1)
        np.savetxt(name, table, delimiter=";", header="pump;=level", comments="")
        return table

    write("fit.csv.gz", 300, 0)
    new = write("new.csv", 200, 1)
    flags = "--inputs", "pump", "--outputs", "=level", "--sample-time", 0.5, "--out", "plant"
    status, out, _ = command("identify", "fit.csv.gz", *flags, "--order", 2, "--hidden", 4)
    assert status == 0 and all(word in out for word in ("linear", "rate", "overshoot", "gain"))
    assert command("check", "plant")[0] == 0
    assert scipy.io.loadmat("plant/matrices.mat")["F"].shape == (2, 2)
    with open("plant/fit.png", "rb") as picture:
        assert picture.read(4) == b"\x89PNG"
    assert "holds a model already" in command("identify", "fit.csv.gz", *flags)[2]

    status, out, _ = command("predict", "plant", "new.csv", "--rows", "100:", "--out", "y.csv")
    assert status == 0 and "on 50 samples" in out
    assert rms(np.loadtxt("y.csv", skiprows=1) - new[100:, 1]) < 1
    with open("y.csv") as written:
        assert written.readline() == "'=level\n"
    assert "exists already" in command("predict", "plant", "new.csv", "--out", "y.csv")[2]

    scipy.io.savemat("inputs.mat", {"v": new[:, 0]})
    assert "no variable 'pump'" in command("predict", "plant", "inputs.mat", "--out", "z.tsv")[2]
    assert command("predict", "plant", "inputs.mat", "--inputs", "v", "--out", "z.tsv")[0] == 0
    assert rms((np.loadtxt("z.tsv", skiprows=1) - new[:, 1])[50:]) < 1
