import signal

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import node

import jaxcontract as jc
from jaxcontract.experiments import load, save

KEY = jax.random.key(0)


def test_round_trip_keeps_every_array_and_constraint(tmp_path):
    blocks = [
        jc.NeuralODE(4, delta=-0.3, leak=1.0, activation=jc.Tanh(), key=KEY),
        jc.NeuralODE(4, delta=None, solver=diffrax.Tsit5(), tolerance=1e-4, key=KEY),
        jc.PotentialODE(4, hidden=3, key=KEY),
    ]
    saved = {
        "model": jc.Classifier(5, 2, width=4, blocks=blocks, key=KEY),
        "naïve =1": [node(), "text"],
        "chain": eqx.nn.Sequential(
            [jc.NeuralODE(4, solver=jc.RK4(), key=KEY), jc.ReLU(), eqx.nn.Linear(4, 2, key=KEY)]
        ),
    }
    loaded = load(save(tmp_path / "new" / "folder", saved))
    assert eqx.tree_equal(loaded, saved, typematch=True)
    assert loaded["model"].blocks[0].weight.constraint.delta == -0.3


def test_refusals_lose_nothing(tmp_path):
    path = save(tmp_path, node())
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tmp_path, node(seed=1))
    with pytest.raises(ValueError, match="NaN or Inf"):
        save(tmp_path, jnp.array(np.nan), overwrite=True)
    with pytest.raises(TypeError, match="its function is code"):
        save(tmp_path, jc.Activation(jnp.tanh, 0.0), overwrite=True)
    assert path.read_bytes() == before


def test_float64_is_not_rounded_silently(tmp_path):
    save(tmp_path, np.ones(2))
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "upgrade jaxcontract"),
        ('"num_steps": 10', '"num_steps": 0', "num_steps must be a positive"),
        ('"num_steps": 10', '"num_steps": 10000000000', "the limit is"),
        ('"input_scale": 1.0', '"input_scale": -1', "input_scale must be positive"),
        ('"array_1"', '"array_0"', "has shape"),
        ('"NeuralODE"', '"Popen"', "damaged"),
        ('"Euler"', '"diffeqsolve"', "damaged"),
        ('"array_0"', '"array_9"', "damaged"),
        ('"num_steps": 10', '"num_steps": 2', "does not describe this block"),
        ("}", "", "damaged|Expecting"),
    ],
)
def test_an_edited_description_is_refused(old, new, message, tmp_path):
    path = save(tmp_path, jc.Classifier(3, 2, width=2, key=KEY))
    contents = dict(np.load(path))
    text = contents["jaxcontract"].tobytes().decode().replace(old, new)
    np.savez(path, **contents | {"jaxcontract": np.frombuffer(text.encode(), np.uint8)})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    path = save(tmp_path, node())
    whole, refusals = path.read_bytes(), 0
    for position in range(0, len(whole), 5):
        flipped = whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            try:
                assert eqx.tree_equal(load(path), node())
            except ValueError as error:
                assert str(path) in str(error)
                refusals += 1
    assert refusals > len(whole) / 4


def test_a_small_file_that_claims_gigabytes_is_refused(tmp_path):
    path = save(tmp_path, np.ones(2, np.float32))
    np.savez_compressed(path, **np.load(path), padding=np.zeros(10**8, np.uint8))
    with pytest.raises(ValueError, match="past the limit"):
        load(path)


def test_other_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such model"):
        load(tmp_path)
    np.savez(tmp_path / "other.npz", a=np.ones(2))
    with pytest.raises(ValueError, match="not a jaxcontract model"):
        load(tmp_path / "other.npz")


def test_a_kill_in_the_middle_of_a_save_keeps_the_earlier_file(tmp_path, python):
    save(tmp_path, node())
    result = python(
        "import os, signal, sys, numpy as np\n"
        "from jaxcontract.experiments import save\n"
        "def die(stream, **arrays):\n"
        "    stream.write(b'half a file'); stream.flush(); os.kill(os.getpid(), signal.SIGKILL)\n"
        "np.savez = die\n"
        "save(sys.argv[1], np.ones(3), overwrite=True)",
        tmp_path,
    )
    assert result.returncode == -signal.SIGKILL
    assert eqx.tree_equal(load(tmp_path), node())
