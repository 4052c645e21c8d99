"""From a user's own table or arrays to certified predictions."""

import csv
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_wine

import jaxcontract as jc
from jaxcontract.experiments import RECIPES, load, load_data, pgd, predict, save, train

KINDS = np.array(["=SUM(A1)", "Rosé, dry", "-1"])
QUICK = "--epochs", 200, "--width", 8


@functools.cache
def wine():
    """One feature is far from zero, one is tiny and one is constant."""
    table = load_wine(as_frame=True).frame
    table = table.assign(proline=table.proline + 1e12, hue=table.hue * 1e-9, cellar=7.1)
    return table.assign(target=KINDS[table.target])


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream))


def test_a_table_is_trained_on_and_predicted_by_name(command):
    wine().to_csv("wine.csv")
    status, out, _ = command(
        "train", "--data", "wine.csv", "--label", "Target", "--out", "run", *QUICK
    )
    assert status == 0 and "table; sizes and radii are in standard deviations" in out
    assert float(re.search(r"clean accuracy +([\d.]+)", out)[1]) > 90
    model, features = load("run"), wine().drop(columns="target")
    assert model.feature_names == tuple(features) and model.class_names == tuple(sorted(KINDS))
    answers = np.array([model.class_names[np.argmax(model(x))] for x in features.to_numpy()[::9]])
    assert np.mean(answers == wine().target[::9]) > 0.9

    shuffled = wine().assign(note="text").iloc[::9, ::-1]
    shuffled.rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",", index=False)
    assert command("predict", "run", "new.csv", "--out", "out.csv")[0] == 0
    header, *found = rows("out.csv")
    assert header == ["class", "certified L2 radius in standard deviations"]
    assert [row[0] for row in found] == [answer.replace("=", "'=") for answer in answers]
    radii, exact = np.float64([row[1] for row in found]), predict(model, shuffled).radii
    assert np.all(radii <= exact) and np.all(radii > 0.99 * exact) and np.median(radii) > 0.3

    wine().drop(columns="ash").to_csv("short.csv")
    assert "no column 'ash'" in command("predict", "run", "short.csv", "--out", "o.csv")[2]
    # Another order of columns, and a set of classes that numbers them otherwise.
    wine().iloc[59:, ::-1].to_csv("part.csv")
    flags = "--data", "part.csv", "--label", "target"
    status, out, _ = command("train", "--start", "run", "--epochs", 1, "--out", "more", *flags)
    assert status == 0 and float(re.search(r"clean accuracy +([\d.]+)", out)[1]) > 90
    more = load("more")
    assert more.centre == model.centre and 0 < np.abs(more.head - model.head).max() < 0.05
    assert "drop --width" in command("train", "--start", "run", "--width", 4, *flags)[2]


def test_radii_hold_in_standard_and_in_raw_units():
    scale, mean = np.array([0.01, 1, 50]), np.array([0.3, -4, 900])
    model = jc.Classifier(
        3, 3, width=3, blocks=[], input_mean=mean, input_scale=scale, key=jax.random.key(0)
    )
    standard = np.random.default_rng(0).normal(size=(30, 3))
    inputs = mean + scale * standard
    answer = predict(model, inputs)
    on_standard = lambda z: model(jnp.float32(mean) + jnp.float32(scale) * z)

    def flips(function, points, radii):
        attack = lambda x, label, size: pgd(function, x, label, size, norm=2, input_range=None)
        attacked = jax.vmap(attack)(jnp.float32(points), answer.labels, radii)
        return np.mean(np.argmax(jax.vmap(function)(attacked), 1) != answer.labels)

    assert (
        flips(on_standard, standard, answer.radii)
        == 0
        < flips(on_standard, standard, 3 * answer.radii)
    )
    raw = jax.vmap(lambda x: jc.certified_radius(model, x, norm=2))(inputs)
    assert flips(model, inputs, raw) == 0 and np.median(raw / answer.radii) > 0.009
    jacobians = jax.vmap(jax.jacfwd(model))(inputs)
    assert np.linalg.norm(jacobians, 2, axis=(1, 2)).max() <= jc.lipschitz_bound(model)


def test_the_split_is_seeded_and_stratified_unless_there_is_a_test_table(tmp_path):
    wine().to_csv(path := tmp_path / "wine.csv.gz")
    first, again, other = (load_data(path, label="target", split_seed=n) for n in (0, 0, 1))
    np.testing.assert_array_equal(first.test_inputs, again.test_inputs)
    assert not np.array_equal(first.test_inputs, other.test_inputs)
    assert np.bincount(other.test_labels).tolist() == [10, 12, 14]
    assert len(np.unique(np.vstack([other.train_inputs, other.test_inputs]), axis=0)) == 178
    wine().iloc[:3, ::-1].to_csv(tmp_path / "test.csv")
    data = load_data(path, label="target", ignore="cellar", test=tmp_path / "test.csv")
    assert data.train_inputs.shape == (178, 13) and data.test_labels.tolist() == [1] * 3
    np.testing.assert_array_equal(data.test_inputs, data.train_inputs[:3])


@pytest.mark.parametrize(
    ("text", "label", "classes"),
    [
        ("1.5,2,None\n3,4,mild\n5,6,mild\n", "3", ("None", "mild")),
        ("Title\ny;a;b\nv1.10;1,5;2\nv1.2;3;4\nv1.2;5;6\n", "y", ("v1.10", "v1.2")),
        ("a\tb\ty\n1.5\t2\t9\n3\t4\t10\n5\t6\t10\n", "y", ("9", "10")),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, label, classes):
    (tmp_path / "a.data").write_text(text)
    data = load_data(tmp_path / "a.data", label=label)
    assert data.class_names == classes and data.train_inputs[0].tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(ash=t.ash.mask(t.index == 4)), "line 6: .* empty cell in column 'ash'"),
        (lambda t: t.assign(ash="high"), "'high' is not a finite number in column 'ash'"),
        (lambda t: t.assign(target=t.target.mask(t.index == 4)), "line 6: .* no class in column"),
        (lambda t: t.rename(columns={"target": "y"}), "no column 'target'; it has .*'y'"),
        (lambda t: t.assign(id=t.index + 1), "'id' only counts the rows"),
        (lambda t: t.assign(target=t.index / 7), "holds no classes"),
        (lambda t: t.assign(target="red"), "every training label is 'red'"),
        (lambda t: t.assign(target=["red", "Red"] * 89), "classes 'Red' and 'red'"),
        (lambda t: t.assign(target=["1", "1.0"] * 89), "classes '1' and '1.0'"),
        (lambda t: t[["target"]], "no column of features"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, change, message):
    change(wine()).to_csv(tmp_path / "wine.csv", index=False)
    with pytest.raises(ValueError, match=rf"wine\.csv: .*{message}"):
        load_data(tmp_path / "wine.csv", label="target")


def test_raw_arrays_work_like_a_table(command):
    inputs = wine().drop(columns="target").to_numpy()
    np.savez("wine.npz", X=inputs, y=np.array(wine().target.tolist()))
    assert command("train", "--data", "wine.npz", "--out", "run", *QUICK)[0] == 0
    np.save("one.npy", inputs[-1])
    for name, count in (("wine.npz", 178), ("one.npy", 1)):
        assert command("predict", "run", name, "--out", "out.csv", "--force")[0] == 0
        assert len(rows("out.csv")) == count + 1 and rows("out.csv")[-1][0] == "-1"
    np.save("turned.npy", inputs.T)
    assert "takes inputs of 14" in command("predict", "run", "turned.npy", "--out", "o.csv")[2]
    status, out, err = command("evaluate", "run", "--data", "wine.npz")
    assert status == 0 and "proved %" in out and "in standard deviations" in err


def test_the_settings_reach_the_model_and_pixels_are_checked(command):
    flags = "--width", 5, "--blocks", 2, "--learning-rate", 0.01, "--margin", 0.1
    assert command("train", "--out", "run", "--batch-size", 700, "--epochs", 1, *flags)[0] == 0
    model, digits = load("run"), load_data()
    changes = dict(width=5, num_blocks=2, learning_rate=0.01, margin=0.1, batch_size=700, epochs=1)
    expected = train(digits, dataclasses.replace(RECIPES["default"], **changes)).model
    assert model.head.shape == (10, 5) and np.array_equal(model.head, expected.head)
    with pytest.raises(ValueError, match="run from 0 to 16"):
        predict(model, 16 * digits.test_inputs)
    with pytest.raises(ValueError, match="index 1 has a NaN"):
        predict(model, digits.test_inputs[:2] * np.array([1, np.nan])[:, None, None])
    for flag in ("--width", "--blocks", "--margin", "--batch-size", "--learning-rate"):
        status, _, err = command("train", flag, -1)
        assert status == 2 and flag[2:].replace("-", "_") in err


def test_names_must_fit_the_model(tmp_path):
    for names in (dict(class_names=["a", "a"]), dict(feature_names=["x"])):
        with pytest.raises(ValueError, match="2 different strings"):
            jc.Classifier(2, 2, blocks=[], key=jax.random.key(0), **names)
    model = jc.Classifier(2, 2, blocks=[], class_names=["a", "b"], key=jax.random.key(0))
    assert load(save(tmp_path, model)).class_names == ("a", "b")
