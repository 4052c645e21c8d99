import os
import subprocess
import sys

import hypothesis
import jax
import pytest

from jaxcontract._command import main

# Two simulated devices, so that everything also runs beside a second one. Most of the suite's time
# is compilation of tiny programs, which need no optimising.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))
flags = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # whose default code generator is slow even so
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def strict_dtypes():
    """For the numerics. optax does not work under this setting."""
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run `jaxcontract` in an empty folder, for its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        status = main([str(arg) for arg in args])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def python():
    """Run a program in a fresh interpreter."""

    def run(program, *args):
        command = [sys.executable, "-c", program, *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run
