"""Folders of images, and the image recipe."""

import dataclasses
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from PIL import Image

import jaxcontract as jc
from jaxcontract.experiments import RECIPES, Dataset, certified_accuracy, load, load_data, train

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (4, 6, 3), np.uint8)
GREY = COLOUR[..., 0]


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def folders(root, *names, count=1, image=GREY):
    for name in names:
        for index in range(count):
            write(root / name / f"{index}.png", image)
    return root


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return np.rot90(COLOUR).copy(), dict(exif=exif)


@pytest.mark.parametrize(
    ("stored", "options", "seen"),
    [
        (COLOUR, {}, COLOUR),
        (GREY, {}, GREY[..., None]),
        (Image.fromarray(GREY).convert("RGB"), {}, GREY[..., None]),
        (Image.fromarray(COLOUR).quantize(), {}, COLOUR),
        (Image.fromarray(GREY > 99), {}, 255 * (GREY[..., None] > 99)),
        (GREY.astype(np.uint16) * 257, {}, GREY[..., None]),
        (np.dstack([COLOUR, 255 + 0 * GREY]), {}, COLOUR),
        (np.dstack([0 * COLOUR, GREY]), {}, 255 - GREY[..., None]),
        (*turned(), COLOUR),
    ],
    ids=["rgb", "grey", "grey rgb", "palette", "1 bit", "16 bits", "opaque", "ink", "turned"],
)
def test_an_image_reads_as_a_viewer_shows_it(tmp_path, stored, options, seen):
    for name in ("train/a", "train/b", "test/b"):
        write(tmp_path / name / "é 1.PNG", stored, **options)
    data = load_data(tmp_path, keep_uint8=True)
    assert data.train_inputs.dtype == np.uint8 and data.test_labels.tolist() == [1]
    np.testing.assert_array_equal(data.test_inputs[0], seen)
    np.testing.assert_allclose(load_data(tmp_path).train_inputs[0], seen / 255, rtol=1e-6)


def test_grey_and_colour_mix_and_clutter_is_skipped(tmp_path):
    folders(tmp_path, "Train/10", "val/10", "__MACOSX/Train", "Train/.ipynb_checkpoints")
    write(tmp_path / "Train/9/camera/photo.jpeg", np.full((4, 6, 3), (200, 0, 0), np.uint8))
    write(tmp_path / "Train/2/0.png", GREY)
    for name in ("Train/9/._photo.jpeg", "Train/9/Thumbs.db", "README.txt"):
        (tmp_path / name).write_text("no image")
    data = load_data(tmp_path, keep_uint8=True)
    assert data.test_labels.tolist() == [2]
    np.testing.assert_array_equal(data.train_inputs[0], np.dstack([GREY] * 3))
    np.testing.assert_allclose(data.train_inputs[1, 0, 0], [200, 0, 0], atol=3)


@pytest.mark.parametrize("classes", [("train", "truck"), ("train/a", "train/b")])
def test_without_a_test_folder_a_fifth_of_each_class_is_held_out(tmp_path, classes):
    for value in range(30):
        write(tmp_path / classes[value >= 10] / f"{value}.png", np.full((2, 2), value, np.uint8))
    data = load_data(tmp_path, keep_uint8=True)
    assert np.bincount(data.test_labels).tolist() == [2, 4]
    values = np.append(data.train_inputs[:, 0, 0], data.test_inputs[:, 0, 0])
    assert sorted(values) == list(range(30))
    np.testing.assert_array_equal(values >= 10, np.append(data.train_labels, data.test_labels))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/a/large.png", np.zeros((8, 9), np.uint8), r"large.png is 9 × 8 .* --image-size"),
        ("train/a/scan.bmp", GREY, "scan.bmp: only PNG and JPEG"),
        ("train/a/page.jpg", b"<html>", "page.jpg"),
        ("train/a/empty.png", b"", "empty.png"),
        ("train/c/notes.txt", b"", "c: this class has no PNG"),
        ("test/c/0.png", GREY, "no class of this name"),
    ],
)
def test_a_bad_folder_names_its_fault(tmp_path, name, content, message):
    path = folders(tmp_path, "train/a", "train/b", "test/a") / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content) if isinstance(content, bytes) else write(path, content)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path)


def test_a_cut_file_and_too_many_pixels_are_refused(tmp_path):
    with pytest.raises(ValueError, match="smaller --image-size"):
        load_data(folders(tmp_path, "a", "b", count=2), image_size=(10**5, 10**5))
    cut = tmp_path / "a" / "0.png"
    cut.write_bytes(cut.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"0\.png"):
        load_data(tmp_path)


def patterns(shape, count, is_moved):
    """Two classes of noisy images, in which each may also be mirrored and rolled."""
    labels = np.arange(count, dtype=np.int32) % 2
    images = RANDOM.integers(0, 200, (2, *shape))[labels] + RANDOM.integers(0, 56, (count, *shape))
    if is_moved:
        move = lambda x: np.roll(x[:, :: RANDOM.choice([1, -1])], RANDOM.integers(-2, 3, 2), (0, 1))
        images = np.stack([move(image) for image in images])
    return Dataset("patterns", *[np.uint8(images), labels] * 2)


@pytest.mark.parametrize("is_moved", [False, True])
def test_the_recipe_moves_images_only_where_that_keeps_their_class(is_moved):
    recipe = RECIPES["image"].sized_for(patterns((12, 12), 600, is_moved))
    assert (recipe.max_shift >= 1, recipe.flip) == (is_moved, is_moved)


@pytest.mark.parametrize("shape", [(1, 1), (28, 28), (30, 45, 3), (224, 224, 3)])
def test_the_recipe_fits_any_size_with_few_weights(shape):
    data = patterns(shape, 4, False)
    recipe = RECIPES["image"].sized_for(data)
    model = eqx.filter_eval_shape(lambda: recipe.model(data, jax.random.key(0)))
    assert eqx.filter_eval_shape(lambda model: model(data.test_inputs[0]), model).shape == (2,)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < 2.5e6


def test_the_recipe_refuses_what_is_no_image():
    for shape in [(5,), (3, 8, 8)]:
        with pytest.raises(ValueError, match=r"\(height, width, channels\)"):
            train(patterns(shape, 4, False), RECIPES["image"])


def test_uint8_and_float_images_give_the_same_model():
    pixels, recipe = patterns((3, 3), 8, False), dataclasses.replace(RECIPES["default"], epochs=2)
    scaled = np.float32(pixels.train_inputs) / 255
    floats = pixels._replace(train_inputs=scaled, test_inputs=scaled)
    models = [train(data, recipe).model for data in (pixels, floats)]
    np.testing.assert_allclose(*(model(scaled[0]) for model in models), atol=1e-4)
    assert certified_accuracy(models[0], pixels) == certified_accuracy(models[0], floats)


def test_the_command_trains_on_photos_of_mixed_sizes(command, tmp_path, monkeypatch):
    small = dict(channels=(4, 8), stage_blocks=2, num_blocks=1, width=8)
    monkeypatch.setitem(RECIPES, "image", dataclasses.replace(RECIPES["image"], **small))
    for index in range(20):
        photo = RANDOM.integers(0, 99, (20 + index, 30, 3), np.uint8)
        photo[..., index % 2] += 150
        write(tmp_path / "photos" / ("red", "green")[index % 2] / f"{index}.jpg", photo)
    arguments = "train", "--recipe", "image", "--data", "photos", "--epochs", 30
    assert "--image-size" in command(*arguments)[2]
    assert "delta must be 0" in command(*arguments, "--delta", -1)[2]
    status, out, _ = command(*arguments, "--image-size", "12x8", "--out", "run")
    assert status == 0 and re.search(r"100.00 % at L2 radius 0.141", out)
    model = load("run")
    assert model.image_shape == (8, 12, 3) and jc.verify_params(model)
    assert model.class_names == ("green", "red")

    write(tmp_path / "photos" / "=grey.png", GREY)
    assert command("predict", "run", "photos", "--out", "out.csv")[0] == 0
    header, grey, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert header.startswith("file,class,") and grey.startswith("'=grey.png,") and len(lines) == 20
    assert all(re.match(r"(\w+)/\d+\.jpg,\1,", line) for line in lines)
