"""Everything else that users call, small and large. Run it through `speed.py`."""

import os
import shutil
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from speed_projection import FLOW, gaussian
from timing import duration, header, interleaved, row, seconds

import jaxcontract as jc
from jaxcontract.experiments import load_data, pgd


def _time(name: str, call) -> None:
    row(name, duration(seconds(call)), duration(seconds(call)))


def _time_matrix_tools(n: int) -> None:
    matrix = gaussian(n, n)
    result = jc.project(matrix, FLOW)
    calls = {
        "verify with its certificate": lambda: jc.verify(result.matrix, FLOW, result.certificate),
        "verify without one": lambda: jc.verify(result.matrix, FLOW),
        "log_norm_bounds": lambda: jc.log_norm_bounds(matrix, min_slope=0.1),
        "critical_slope": lambda: jc.critical_slope(result.matrix, -0.3),
        "diagonal project": lambda: jc.project(matrix, FLOW, perturbation="diagonal"),
        "GradientFlow": lambda: jc.project(matrix, FLOW, solver=jc.GradientFlow()),
    }
    for name, call in calls.items():
        _time(f"{name}, n = {n}", call)


def other(data: str | None) -> None:
    header("call", "first call", "next call")
    jax.clear_caches()  # another section may have compiled the same sizes
    for n in (8, 64, 256):
        _time_matrix_tools(n)
    dataset = load_data(data)
    _time(f"load_data, {dataset.name}", lambda: load_data(data))
    inputs, labels = dataset.test_inputs[:250], dataset.test_labels[:250]
    model = jc.Classifier(inputs[0].size, dataset.num_classes, key=jax.random.key(0))
    attack = jax.jit(jax.vmap(lambda x, label: pgd(model, x, label, 0.06)))
    _time(f"pgd on {len(labels)} images", lambda: attack(inputs, labels))
    plant = jc.DrivenODE(1, 1, key=jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda plant, u: jnp.mean(plant.simulate(u) ** 2)))
    for length in (10_000, 100_000):
        record = jnp.ones((length, 1))
        _time(f"simulate, {length:,} samples", lambda record=record: plant.simulate(record))
        _time(f"its gradient, {length:,} samples", lambda record=record: gradient(plant, record))


def command(data: str | None) -> None:
    header("a whole process", "time", "× Python with JAX and one operation")
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/A.npy", gaussian(8, 8))
        options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": folder}, "check": True}
        run = lambda *args: subprocess.run([sys.executable, *args], capture_output=True, **options)
        project = [
            "project",
            "A.npy",
            "--out",
            "B.npy",
            "--force",
            "--min-slope",
            "0.1",
            "--flow",
            "--delta",
            "-0.2",
        ]

        def first_run() -> None:
            shutil.rmtree(f"{folder}/jaxcontract", ignore_errors=True)
            run("-m", "jaxcontract", *project)

        calls = {
            "baseline": lambda: run("-c", "import jax.numpy as jnp; print(jnp.ones(3) + 1)"),
            "jaxcontract --help": lambda: run("-m", "jaxcontract", "--help"),
            "jaxcontract project, 8 × 8, first run": first_run,
            "a later run": lambda: run("-m", "jaxcontract", *project),
        }
        times = {name: np.median(time) for name, time in interleaved(calls, 5).items()}
    baseline = times.pop("baseline")
    for name, time in times.items():
        row(name, duration(time), f"{time / baseline:.1f}")
