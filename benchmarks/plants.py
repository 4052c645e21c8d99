"""`fit_records` at its defaults: on three measured plants, on simulated ones, and on long records.

    python benchmarks/plants.py measured FILE... [--peer PYTHON] [--order N]
    python benchmarks/plants.py simulated [--seeds N]
    python benchmarks/plants.py length

The files are the published dataBenchmark.csv, WienerHammerBenchmark.csv and SNLS80mV.csv, gzipped
or not. jax-sysid pins an old JAX, so PYTHON is an interpreter in which it is installed.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import simulated_plants
from timing import describe_machine, header, in_fresh_process, peak_memory, row

import jaxcontract as jc
from jaxcontract._fitting.linear import fit_linear
from jaxcontract._fitting.result import fitting
from jaxcontract._fitting.segments import Segments, outputs_of
from jaxcontract._fitting.validation import Splits
from jaxcontract.experiments._files.columns import read_columns

PEER_SAMPLES, SETTLED = 10_000, 1000


class Measured(NamedTuple):
    name: str
    unit: float  # of the errors, in volts
    sample_time: float
    fit: tuple[list[str], slice]
    test: tuple[list[str], slice]
    warm_up: int  # with none, the test starts from the learnt state


CIRCUIT, BOX = ["uBenchMark", "yBenchMark"], ["V1", "V2"]
MEASURED = {
    "dataBenchmark": Measured(
        "Cascaded Tanks (V)", 1, 4, (["uEst", "yEst"], slice(None)),
        (["uVal", "yVal"], slice(None)), 0
    ),
    "WienerHammerBenchmark": Measured(
        "Wiener-Hammerstein (mV)", 1e-3, 1 / 51200, (CIRCUIT, slice(5200, 105200)),
        (CIRCUIT, slice(105200, 184000)), 50,
    ),
    "SNLS80mV": Measured(
        "Silverbox (mV)", 1e-3, 1 / 610.35, (BOX, slice(40650, 105712)),
        (BOX, slice(105712, 127400)), 50,
    ),
}  # fmt: skip


def rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def timed_fit(u: np.ndarray, y: np.ndarray, **settings) -> tuple[jc.Fit, float]:
    jax.clear_caches()  # so that compiling counts
    start = time.perf_counter()
    fit = jc.fit_records(u, y, progress=False, **settings)
    seconds = time.perf_counter() - start
    assert jc.verify_params(fit.model)
    return fit, seconds


def peer_error(
    python: str, fit: list, test: list, seconds: float, seed: int
) -> tuple[float, float]:
    """The test record follows the other, whose end sets the peer's state."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = np.concatenate([fit[0][-SETTLED:], test[0]])
        np.savez(
            path := f"{folder}/job.npz",
            u=fit[0][:PEER_SAMPLES],
            y=fit[1][:PEER_SAMPLES],
            new=inputs,
        )
        script = Path(__file__).with_name("peer_jax_sysid.py")
        subprocess.run(
            [python, script, path, str(seconds), str(seed)], check=True, capture_output=True
        )
        with np.load(path) as result:
            return rms((result["y"][SETTLED:] - test[1])[50:]), float(result["seconds"])


def measured(args: argparse.Namespace) -> None:
    header(
        "plant", "test RMSE, median", "each seed", "held out: proved; free; linear", "binds",
        "states", "seconds",
    )  # fmt: skip
    spread = lambda values: (f"{np.median(values):.3g}", ", ".join(f"{x:.3g}" for x in values))
    span = lambda values: f"{min(values):.0f} to {max(values):.0f}"
    for path in args.files:
        plant = MEASURED[Path(path).name.split(".")[0]]
        data, (u, y) = (
            [column[:, None] for column in read_columns(path, *part).values()]
            for part in (plant.fit, plant.test)
        )
        settings = {"sample_time": plant.sample_time, "order": args.order}
        fits, times = zip(
            *(timed_fit(*data, seed=n, **settings) for n in range(args.seeds)), strict=True
        )
        errors, first = [], plant.warm_up
        for fit in fits:
            state = fit.model.estimate_state(u[:first], y[:first]) if first else None
            errors.append(rms((fit.model.simulate(u, state) - y)[first:]) / plant.unit)
        held = np.median([[f.error, f.free_error, f.linear_error] for f in fits], axis=0)
        row(
            plant.name, *spread(errors), "; ".join(f"{x:.3g}" for x in held[:, 0] / plant.unit),
            f"{sum(fit.binds for fit in fits)} of {len(fits)}",
            span([fit.model.field.size for fit in fits]), span(times),
        )  # fmt: skip
        if args.peer and plant.fit[0] == CIRCUIT:
            runs = [peer_error(args.peer, data, [u, y], t, seed) for seed, t in enumerate(times)]
            errors, times = np.transpose(runs)
            row("the same, by jax-sysid", *spread(errors / plant.unit), "", "", 8, span(times))


def linear_outputs(u: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The library's own linear model, on all the samples and without the constraint."""
    scaled = lambda x, like: (x - like.mean(axis=0)) / like.std(axis=0)
    data = Segments.cut([scaled(u, u)], [scaled(y, y)], 1024)
    with fitting(False) as show:
        best = fit_linear(Splits(data, [data.fold(0), data.fold(6)], show), 16)[0]
        outputs = outputs_of(best.model, 0 * best.states[:1], scaled(new, u)[None])[0]
    return outputs * y.std(axis=0) + y.mean(axis=0)


def simulated(args: argparse.Namespace) -> None:
    header("plant", "samples", "error over the spread", "linear", "worst ratio", "seconds, at most")
    for name, plant in simulated_plants.PLANTS.items():
        for samples, seeds in ((400, args.seeds), (10_000, 1)):
            results = []
            for seed in range(args.first_seed, args.first_seed + seeds):
                rng = np.random.default_rng(seed)
                u, y = simulated_plants.record(plant, samples, rng)
                new, truth = simulated_plants.record(plant, 5000, rng, noise=0)
                fit, seconds = timed_fit(u, y, sample_time=1)
                outputs = fit.model.simulate(new, 0 * fit.model.start), linear_outputs(u, y, new)
                errors = [rms(((x - truth) / truth.std(axis=0))[SETTLED:]) for x in outputs]
                results.append([*errors, errors[0] / errors[1], seconds])
            ours, linear, _, _ = np.median(results, axis=0)
            _, _, ratio, seconds = np.max(results, axis=0)
            row(name, samples, f"{ours:.1%}", f"{linear:.1%}", f"{ratio:.2f}", f"{seconds:.0f}")


def length(args: argparse.Namespace) -> None:
    if args.samples is None:
        header("samples", "seconds", "peak memory (GB)", "held-out error")
        for samples in (10**5, 3 * 10**5, 10**6):
            print(in_fresh_process(__file__, "length", "--samples", samples), end="", flush=True)
        return
    plant = simulated_plants.PLANTS["rectifier"]
    u, y = simulated_plants.record(plant, args.samples, np.random.default_rng(0))
    fit, seconds = timed_fit(u, y, sample_time=1)
    error = fit.error[0] / fit.spread[0]
    row(f"{args.samples:,}", f"{seconds:.0f}", f"{peak_memory():.2f}", f"{error:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["measured", "simulated", "length"])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--order", type=int)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0, help="of the simulated records")
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()
    if args.samples is None:
        describe_machine()
    {"measured": measured, "simulated": simulated, "length": length}[args.part](args)
