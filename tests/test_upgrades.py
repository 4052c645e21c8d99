"""What was saved in format 1 opens whole. The fixtures were written by version 0.2.1."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import run

import jaxcontract as jc
from jaxcontract.experiments import RECIPES, load, load_data, save, train

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "format_1.json").read_text())
X = jnp.arange(3.0)


def assert_gives(found, name):
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-6)


def test_models():
    models = load(FIXTURES / "format_1.npz")
    assert_gives(models["classifier"](jnp.arange(4.0)), "logits")
    assert_gives(models["plant"].simulate(jnp.ones((3, 1))), "outputs")
    assert jc.verify_params(models)


@pytest.mark.parametrize("name", ["plain", "metric", "free"])
def test_a_driven_model_is_the_same_function_with_a_report_no_worse(name):
    model, old = load(FIXTURES / "format_1_plants.npz")[name], EXPECTED["plants"][name]
    u = np.float32(3 + np.sin(np.arange(80.0).reshape(40, 2)))
    np.testing.assert_allclose(model.simulate(u)[::13, 0], old["outputs"], rtol=1e-5)
    np.testing.assert_allclose(model.states(u)[-1], old["last"], rtol=1e-4)
    assert jc.verify_params(model).status == ("unconstrained" if name == "free" else "proved")
    assert model.report().rate < old["report"][0] + 1e-4
    assert name == "free" or model.report().gain < old["report"][2]


def test_a_stack_of_driven_models_trains_on():
    stack = load(FIXTURES / "format_1_plants.npz")["stack"]
    history, _ = run(optax.chain(optax.adam(1e-3), jc.keep_contractive()), stack, steps=3)
    assert jc.verify_params(stack) and jc.verify_params(history)


def test_other_solvers_stay_models_of_the_exact_flow(tmp_path):
    models = load(FIXTURES / "format_1_solvers.npz")
    assert eqx.tree_equal(load(save(tmp_path, models)), models)
    for name in ("heun", "tsit5", "free"):
        assert_gives(models[name](X), name)
    for name in ("heun", "tsit5"):
        assert jc.verify_params(models[name]).status == "proved for the exact flow"
    assert jc.verify_params(models["stack"])


def test_a_trained_classifier_refuses_what_may_be_pixels():
    model, x = load(FIXTURES / "format_1_solvers.npz")["trained"], load_data().test_inputs[0]
    assert_gives(model(x), "trained")
    with pytest.raises(RuntimeError, match="pixels / 255"):
        model(np.uint8(255 * x))


def test_an_unfinished_run_resumes(tmp_path):
    shutil.copy(FIXTURES / "format_1_checkpoint.npz", tmp_path / "checkpoint.npz")
    recipe, epochs = dataclasses.replace(RECIPES["default"], width=4, epochs=6), []
    recipe = dataclasses.replace(recipe, learning_rate=0.02)
    result = train(load_data(), recipe, out=tmp_path, on_epoch=lambda n, _: epochs.append(n))
    assert epochs == [2, 3, 4, 5, 6] and jc.verify_params(result.model)
    np.testing.assert_allclose(result.losses, EXPECTED["losses"], rtol=5e-3)


@pytest.mark.filterwarnings("ignore")
def test_the_changelogs_way_to_go_on_from_orbax():
    changelog, names = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", changelog, re.S)[1], names)
    model = jc.Classifier(3, 2, width=4, input_mean=0.5, key=jax.random.key(1))
    optimizer = optax.chain(optax.adam(1e-2), jc.keep_contractive())
    template = model, optimizer.init(model)
    model, state = names["restore_by_name"](FIXTURES / "format_1_orbax", template)
    assert_gives(model(X), "orbax")
    assert state[0][0].count == 3 and np.all(state[0][0].nu.head > 0)
    updates, state = optimizer.update(jax.grad(jc.margin_loss)(model, X, 0), state, model)
    model = optax.apply_updates(model, updates)
    assert state[1].num_steps == 4 and jc.verify_params(model)
