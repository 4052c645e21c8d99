"""Data sets from tensorflow-datasets, cached as `.npz`."""

import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .._extras import require
from .._files.atomic import atomic_write
from .._files.reading import naming
from .arrays import CONVERTERS, KERAS_NAMES, Arrays, check_size, read_npz_data

_NAME = re.compile(r"([a-z][a-z0-9_]*)(/[\w-]+)?(:[\d.*]+)?")  # name/config:version


def read_tfds(name: str) -> Arrays:
    """Read the data set `name`, which is known not to be the path of a file or folder."""
    missing = f"{name}: no such file or folder"
    match = _NAME.fullmatch(name)
    if not match or Path(match[1]).exists():
        raise FileNotFoundError(missing)
    try:
        tfds = require("tensorflow_datasets", "tfds")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{missing}. If it is a tensorflow-datasets name: {error}", name=error.name
        ) from error
    # The community list would be fetched from the network.
    if match[1] not in tfds.list_builders(with_community_datasets=False):
        raise FileNotFoundError(f"{missing}, and no such name in tensorflow-datasets")

    with naming(name):
        builder = tfds.builder(name)
    cache = Path(builder.data_dir) / "jaxcontract.npz"
    with suppress(OSError, ValueError):  # A missing or damaged cache is made again.
        return read_npz_data(cache)
    try:
        with naming(name):
            stored = _extract(tfds, builder)
            arrays = [convert(array) for convert, array in zip(CONVERTERS, stored, strict=True)]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name}: tensorflow-datasets needs another package for this data set ({error}). "
            "Install it, or pass a folder of IDX files or an .npz file instead.",
            name=error.name,
        ) from error
    with suppress(OSError), atomic_write(cache) as stream:  # A shared folder may be read-only.
        np.savez(stream, **dict[str, Any](zip(KERAS_NAMES, stored, strict=True)))
    return arrays


def _extract(tfds: ModuleType, builder: Any) -> Arrays:
    keys = list(builder.info.supervised_keys or ())
    if len(keys) != 2 or not all(isinstance(key, str) for key in keys):
        raise ValueError("its examples are not pairs of one input and one label")
    shape = builder.info.features[keys[0]].shape
    if not isinstance(shape, tuple) or None in shape:
        raise ValueError(f"its inputs have no fixed shape: {shape}")

    if not builder.is_prepared():
        _prepare(tfds, builder)

    arrays = []
    for split in ("train", "test"):
        if split not in builder.info.splits:
            raise ValueError(f"has no '{split}' split, only {list(builder.info.splits)}")
        check_size((builder.info.splits[split].num_examples, *shape))
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            examples = builder.as_data_source(split=split)
        else:  # Prepared earlier by `tfds.load`.
            examples = tfds.as_numpy(builder.as_dataset(split=split))
        pairs = [[example[key] for key in keys] for example in examples]
        arrays += [np.array(column) for column in zip(*pairs, strict=True)]
    return arrays


def _prepare(tfds: ModuleType, builder: Any) -> None:
    # MNIST and Fashion-MNIST have the same file names and must not share a folder.
    downloads = Path(builder.data_dir_root) / "downloads" / builder.name
    try:
        builder.download_and_prepare(
            download_dir=downloads,
            # The copies on GCS are TFRecords, which only TensorFlow reads.
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format="array_record",
        )
    except Exception as error:  # Its download and extraction errors share no base class.
        raise ValueError(
            f"tensorflow-datasets could not prepare it: {error}\n"
            "Preparing needs TensorFlow (pip install tensorflow), and either the network or the "
            f"original files in {downloads / 'manual'}. IDX and .npz files need neither."
        ) from error
