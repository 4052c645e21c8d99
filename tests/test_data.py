import gzip
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxcontract.experiments._datasets.load import load_data
from jaxcontract.experiments._extras import require

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 4, 5), np.uint8)
LABELS = np.arange(9, dtype=np.uint8) % 3
ARRAYS = {"x_train": PIXELS[:6], "y_train": LABELS[:6], "x_test": PIXELS[6:], "y_test": LABELS[6:]}


def assert_is_sample(data):
    assert [array.dtype for array in data[1:5]] == [np.float32, np.int32] * 2
    for array, stored, scale in zip(data[1:5], ARRAYS.values(), [255, 1] * 2, strict=True):
        np.testing.assert_allclose(array, stored / scale, rtol=1e-7)
    assert data.num_classes == 3


def idx_header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def idx(array):
    return idx_header(*array.shape) + array.tobytes()


def write_idx(folder, pattern="{}-{}-idx{}-ubyte", test="t10k", pack=bytes):
    parts = [(split, kind) for split in ("train", test) for kind in ("images", "labels")]
    for part, array in zip(parts, ARRAYS.values(), strict=True):
        (folder / pattern.format(*part, array.ndim)).write_bytes(pack(idx(array)))


def test_digits():
    data = load_data()
    assert (data.name, data.num_classes) == ("digits", 10)
    assert (data.train_inputs.shape, data.test_inputs.shape) == ((1437, 8, 8), (360, 8, 8))
    assert (data.train_inputs.min(), data.train_inputs.max()) == (0, 1)
    np.testing.assert_array_equal(load_data("digits").test_inputs, data.test_inputs)


def test_validation_partitions_the_training_set():
    data = load_data()
    data = data._replace(train_inputs=np.arange(1437))
    split = data.with_validation(100)
    assert len(split.test_inputs) == 100
    assert sorted([*split.train_inputs, *split.test_inputs]) == list(range(1437))
    np.testing.assert_array_equal(split.test_labels, data.train_labels[split.test_inputs])
    np.testing.assert_array_equal(split.train_labels, data.train_labels[split.train_inputs])
    np.testing.assert_array_equal(split.test_inputs, data.with_validation(100).test_inputs)
    for size in (-1, 0, 1437):
        with pytest.raises(ValueError, match="from 1 to 1436"):
            data.with_validation(size)


@pytest.mark.parametrize(
    ("pattern", "test", "pack"),
    [
        ("{}-{}-idx{}-ubyte", "t10k", bytes),
        ("{}-{}-idx{}-ubyte.gz", "t10k", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", "t10k", bytes),
        ("{}-{}.idx{}-ubyte", "t10k", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte.gz", "test", gzip.compress),
        ("{}_{}.idx", "test", bytes),
    ],
)
def test_idx(tmp_path, pattern, test, pack):
    write_idx(tmp_path, pattern, test, pack)
    assert_is_sample(load_data(tmp_path))


def test_idx_folder_holds_one_data_set(tmp_path):
    with pytest.raises(ValueError, match="no IDX file named like train-images"):
        load_data(tmp_path)
    write_idx(tmp_path)
    write_idx(tmp_path, "{}-{}-idx{}-ubyte.gz", pack=gzip.compress)
    write_idx(tmp_path, "._{}-{}-idx{}-ubyte")
    assert_is_sample(load_data(str(tmp_path)))
    write_idx(tmp_path, "other-{}-{}-idx{}-ubyte")
    with pytest.raises(ValueError, match="several data sets"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (idx(PIXELS)[:-1], "truncated"),
        (gzip.compress(idx(PIXELS))[:-20], "truncated"),
        (gzip.compress(idx(PIXELS))[:-8] + bytes(8), "CRC"),
        (idx(PIXELS) + b"\0", "more data"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx_header(0, 4, 5), "no examples"),
        (idx_header(2**31, 28, 28), "past the limit"),
        (idx_header(2**20, 28, 28), "truncated or damaged: .* takes 822,083,584 bytes, not 0"),
        (gzip.compress(idx_header(2**20, 28, 28)), "takes 822,083,584 bytes"),
        (idx(LABELS), "two axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(tmp_path, content, message):
    write_idx(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte: .*{message}"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        ARRAYS,
        {**ARRAYS, "x_train": PIXELS[:6] / 255, "y_test": LABELS[6:, None].astype(float)},
        dict(zip(["X_train", "Y_train", "testX", "testY"], ARRAYS.values(), strict=True)),
        {
            "train_images": PIXELS[:6],
            "train_labels": LABELS[:6],
            "test_images": PIXELS[6:],
            "test_labels": LABELS[6:],
            "notes": np.array({}),
        },
    ],
)
def test_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "sample.npz", **arrays)
    data = load_data(tmp_path / "sample.npz")
    assert data.name == "sample"
    assert_is_sample(data)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x_test", np.full((3, 4, 5), 255.0), r"scale them to \[0, 1\]"),
        ("x_test", np.full((3, 4, 5), -1), "the other is not"),
        ("x_test", np.full((3, 4, 5), np.nan), "x_test: .* NaN"),
        ("x_test", PIXELS[:0], "x_test: holds no examples"),
        ("x_test", PIXELS[6:].astype(object), "x_test: holds object"),
        ("x_test", PIXELS[6:, :3], r"\(4, 5\) but test inputs \(3, 5\)"),
        ("y_test", [0, 1], "3 inputs but 2 labels"),
        ("y_test", [0, -1, 1], "y_test: the label at index 1 is -1"),
        ("y_test", [0, 1, 0.5], "index 2 is 0.5"),
        ("y_test", [0, 1, np.nan], "index 2 is nan"),
        ("y_test", [0, 1, 2**32], "from 0 to 9999"),
        ("y_test", [0, 9999, 1], "the test label at index 1 is 9999, but only 4 classes"),
        ("y_test", np.eye(3), "one-hot"),
        ("y_test", ["a", "b", "c"], "'a' is none of those in training"),
        ("y_train", [1] * 6, "two classes"),
        ("test_labels", [0, 1, 2], r"\(test_labels, y_test\); keep one array named like y_test"),
    ],
)
def test_bad_npz(tmp_path, name, array, message):
    np.savez(tmp_path / "sample.npz", **{**ARRAYS, name: array})
    with pytest.raises(ValueError, match=rf"sample\.npz.*{message}"):
        load_data(tmp_path / "sample.npz")


def test_missing_array(tmp_path):
    np.savez(tmp_path / "sample.npz", x_test=PIXELS, y=LABELS)
    with pytest.raises(ValueError, match=r"no array named like x_train among \['x_test', 'y'\]"):
        load_data(tmp_path / "sample.npz")


def load_labels(folder, labels):
    inputs = np.zeros((len(labels), 1), np.uint8)
    np.savez(folder / "a.npz", x_train=inputs, y_train=labels, x_test=inputs[:2], y_test=labels[:2])
    return load_data(folder / "a.npz")


@pytest.mark.parametrize("stray", [99, 255, 9999])
def test_stray_label(tmp_path, stray):
    labels = np.arange(500) % 10
    labels[123] = stray
    with pytest.raises(ValueError, match=f"training label at index 123 is {stray}, but only 11"):
        load_labels(tmp_path, labels)


def test_stray_label_in_idx(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(np.zeros((99, 4, 5), np.uint8)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.uint8([0, 1] * 49 + [255])))
    with pytest.raises(ValueError, match="training label at index 98 is 255"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        [*range(1, 27)] * 20,
        [3, 8] * 50,
        [17, 985] * 50,
        [*range(10)] * 50 + [14],
        [0] * 500 + [*range(1, 5000, 2)],
    ],
    ids=["from 1", "two digits", "two of 1,000", "rare after a gap", "long tail"],
)
def test_unused_and_rare_classes(tmp_path, labels):
    assert load_labels(tmp_path, labels).num_classes == max(labels) + 1


def test_flipped_bit_in_a_header_length(tmp_path):
    path = tmp_path / "sample.npz"
    np.savez(path, **{**ARRAYS, "x_train": np.zeros((6, 100, 100), np.uint8)})
    path.write_bytes(path.read_bytes().replace(b"NUMPY\1\0\x76", b"NUMPY\1\0\x66", 1))
    with pytest.raises(ValueError, match=r"sample\.npz: more data than its header says"):
        load_data(path)


def test_truncated_npz(tmp_path):
    path = tmp_path / "sample.npz"
    np.savez(path, **ARRAYS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"sample\.npz: truncated"):
        load_data(path)


@pytest.mark.parametrize("source", ["./mnist", "mnist.npz", "data/mnsit", "a/b/c", Path("mnist")])
def test_mistyped_path_does_not_reach_tfds(tmp_path, monkeypatch, source):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        load_data(source)


def test_missing_package_names_its_extra(tmp_path, monkeypatch):
    assert require("gzip", "experiments") is gzip
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r'no such file.*pip install "\.\[tfds\]"'):
        load_data("mnist")


def test_tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    tfds = pytest.importorskip("tensorflow_datasets")

    class TinySample(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Tensor(shape=(4, 5), dtype=np.uint8),
                "label": tfds.features.ClassLabel(num_classes=3),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, manager):
            rows = {"train": range(6), "test": range(6, 9)}
            return {split: self._generate_examples(rows[split]) for split in rows}

        def _generate_examples(self, rows):
            for row in rows:
                yield row, {"image": PIXELS[row], "label": int(LABELS[row])}

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="could not prepare"):
        patch.setattr(TinySample, "_split_generators", None)
        load_data("tiny_sample")
    assert_is_sample(load_data("tiny_sample"))
    [cache] = tmp_path.rglob("jaxcontract.npz")
    cache.write_bytes(b"damaged")
    assert_is_sample(load_data("tiny_sample"))
    monkeypatch.setattr(TinySample, "as_data_source", None)  # Only the cache can answer now.
    assert_is_sample(load_data("tiny_sample"))
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        load_data("mnsit")
