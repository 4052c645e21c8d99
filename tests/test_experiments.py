import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import RUNTIME_ERRORS

import jaxcontract as jc
from jaxcontract.experiments import RECIPES, attacked_accuracy, fgsm, load, load_data, pgd, train

DIGITS = load_data()
INPUTS, LABELS = DIGITS.test_inputs[:100], DIGITS.test_labels[:100]


def short(name, **changes):
    return dataclasses.replace(
        RECIPES[name], **{"width": 16, "epochs": 25, "learning_rate": 0.02} | changes
    )


@functools.cache
def trained(name):
    small = dict(stage_blocks=2, num_blocks=1, batch_size=128, margin=0.3)
    return train(DIGITS, short(name, **small) if name == "image" else short(name))


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_learn_and_verify(name):
    model, losses, _ = trained(name)
    assert losses[-1] < losses[0] / 2 and jc.verify_params(model)
    assert np.mean(np.argmax(jax.vmap(model)(DIGITS.test_inputs), 1) == DIGITS.test_labels) > 0.9


def test_a_trained_model_takes_its_images_as_uint8():
    model, image = trained("default").model, np.uint8(255 * INPUTS[0])
    np.testing.assert_allclose(model(image), model(image / 255), atol=1e-5)


def test_the_certified_recipe_fits_its_budget_on_28_by_28_images():
    images = DIGITS._replace(train_inputs=np.zeros((2, 28, 28), np.float32))
    model = RECIPES["certified"].model(images, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) <= 65_000


@pytest.mark.parametrize(("name", "norm"), [("default", np.inf), ("default", 2), ("certified", 2)])
def test_no_attack_flips_a_prediction_inside_its_radius(name, norm):
    model = trained(name).model

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def flips(x, factor):
        label, radius = jnp.argmax(model(x)), jc.certified_radius(model, x, norm=norm)
        attacked = pgd(model, x, label, factor * radius, norm=norm, input_range=None)
        return jnp.argmax(model(attacked)) != label

    assert not flips(INPUTS, 1.0).any()
    assert flips(INPUTS, 6.0).mean() > 0.9


@pytest.mark.parametrize("norm", [np.inf, 2])
@pytest.mark.parametrize("attack", [fgsm, pgd])
def test_attacks_on_a_confident_linear_model(attack, norm):
    w, x = np.array([300.0, -400.0, 0.0], np.float32), jnp.array([0.9, 0.1, 0.5])
    model = lambda x: jnp.stack([w @ x, -w @ x])
    best = np.sign(w) if norm == np.inf else w / 500
    np.testing.assert_allclose(
        attack(model, x, 0, 0.05, norm=norm)[:2], (x - 0.05 * best)[:2], atol=1e-5
    )
    clipped = attack(model, x, 1, 0.5, norm=norm)
    assert clipped[0] == 1 and clipped[1] == 0 and np.linalg.norm(clipped - x, norm) <= 0.5 + 1e-6
    with pytest.raises(RUNTIME_ERRORS, match="outside input_range"):
        attack(model, 255 * x, 0, 0.05, norm=norm)


def test_pgd_is_at_least_as_strong_as_fgsm():
    model = trained("default").model
    by_fgsm, by_pgd = (
        attacked_accuracy(model, DIGITS, attack, [0.0, 0.1]) for attack in (fgsm, pgd)
    )
    assert by_pgd[1] <= by_fgsm[1] < by_fgsm[0] - 5 and by_pgd[0] == by_fgsm[0]


def test_an_interrupted_run_continues_to_the_same_result(tmp_path):
    def interrupt(epoch, loss):
        if epoch == 10:
            with pytest.raises(FileExistsError, match="Another run is training"):
                train(DIGITS, short("default"), out=tmp_path)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(DIGITS, short("default"), out=tmp_path, on_epoch=interrupt)
    with pytest.raises(ValueError, match=r"other settings.*seed 0, now 1"):
        train(DIGITS, short("default"), out=tmp_path, seed=1)
    epochs = []
    resumed = train(
        DIGITS, short("default"), out=tmp_path, on_epoch=lambda epoch, _: epochs.append(epoch)
    )
    assert epochs[0] > 1 and resumed.losses == trained("default").losses
    assert eqx.tree_equal(load(tmp_path), trained("default").model)
    assert [path.name for path in tmp_path.iterdir()] == ["model.npz"]
    with pytest.raises(FileExistsError, match="overwrite"):
        train(DIGITS, short("default"), out=tmp_path)


def test_two_devices_train_as_one_does(monkeypatch):
    assert jax.local_device_count() > 1 or jax.default_backend() != "cpu"
    together, first = trained("default").losses, jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: first)
    np.testing.assert_allclose(train(DIGITS, short("default")).losses[:3], together[:3], rtol=1e-2)
