"""Data sets as folders of PNG or JPEG files, with one folder for each class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._extras import require
from .._files.reading import naming
from .arrays import check_size
from .classes import held_out, in_order, numbered
from .dataset import Dataset

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif")
_OTHER_IMAGES = (".avif", ".bmp", ".gif", ".heic", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_TRAINING = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # the first that exists

_Classes = dict[str, list[Path]]


def _entries(folder: Path) -> list[Path]:
    """Without the hidden ones that systems and editors leave."""
    return sorted(path for path in folder.glob("[!.]*") if path.name != "__MACOSX")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES + _OTHER_IMAGES


def _images_in(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        if is_image(path):
            yield path
        elif path.is_dir():
            yield from _images_in(path)


def holds_images(folder: Path) -> bool:
    """Whether it is for this reader: IDX files may have a figure beside them."""
    return not any(folder.glob("*labels*idx*")) and any(_images_in(folder))


def _classes_in(folder: Path) -> _Classes:
    classes = {path.name: list(_images_in(path)) for path in _entries(folder) if path.is_dir()}
    if not classes:
        raise ValueError(f"{folder}: found no class folders; put each class's images in a folder")
    for name, files in classes.items():
        if not files:
            raise ValueError(f"{folder / name}: this class has no PNG or JPEG file")
    return classes


def _splits(folder: Path) -> tuple[_Classes, _Classes]:
    inside = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    train, test = ([inside[n] for n in names if n in inside] for names in (_TRAINING, _TEST))
    # "train" can be a class too, beside "truck": then it holds images and no folders.
    if not train or not (test or any(path.is_dir() for path in _entries(train[0]))):
        return _classes_in(folder), {}
    if not test:
        return _classes_in(train[0]), {}
    known, tested = _classes_in(train[0]), _classes_in(test[0])
    if unknown := sorted(tested.keys() - known.keys()):
        raise ValueError(f"{test[0] / unknown[0]}: {train[0]} has no class of this name")
    return known, tested


def _pixels(path: Path, size: tuple[int, int] | None) -> np.ndarray:
    """As a viewer shows it: upright, on white. The last axis has one channel if it is grey."""
    pillow, operations = (require(f"PIL.{name}", "experiments") for name in ("Image", "ImageOps"))
    with naming(path):
        if path.suffix.lower() in _OTHER_IMAGES:
            raise ValueError("only PNG and JPEG files are read; convert this one, or remove it")
        try:
            with pillow.open(path, formats=("PNG", "JPEG")) as stored:
                image = operations.exif_transpose(stored)
        except (pillow.DecompressionBombError, SyntaxError) as error:
            raise ValueError(f"too large or damaged ({error})") from error
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode not in ("L", "RGB") or "transparency" in image.info:
            white = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        pixels = np.atleast_3d(image if size is None else operations.fit(image, size[::-1]))
    return pixels if (pixels != pixels[..., :1]).any() else pixels[..., :1]


def _stacked(files: list[Path], size: tuple[int, int] | None) -> np.ndarray:
    shape = size or _pixels(files[0], size).shape[:2]
    images = np.empty((len(files), *shape, 0), np.uint8)
    for index, path in enumerate(files):
        if index == 0:
            _check_room(path, len(files), (*shape, 1))
        pixels = _pixels(path, size)
        if pixels.shape[:2] != shape:
            found, usual = (f"{width} × {height}" for height, width, *_ in (pixels.shape, shape))
            raise ValueError(
                f"{path} is {found} pixels, but {files[0]} is {usual}; choose one size for all, "
                "with --image-size or image_size"
            )
        if pixels.shape[2] > images.shape[3]:
            _check_room(path, len(files), pixels.shape)
            grey, images = images[:index], np.empty((len(files), *pixels.shape), np.uint8)
            images[:index] = grey if index else 0
        images[index] = pixels
    return images


def _check_room(path: Path, count: int, shape: tuple[int, ...]) -> None:
    try:
        check_size((count, *shape))
    except ValueError as error:
        raise ValueError(
            f"{path}: with {count:,} such images, {error}; choose a smaller --image-size"
        ) from None


def read_image_folders(folder: Path, size: tuple[int, int] | None, seed: int) -> Dataset:
    train, test = (
        [(path, name) for name, files in split.items() for path in files]
        for split in _splits(folder)
    )
    files, names = zip(*train, *test, strict=True)
    with naming(folder):
        labels = numbered(names, classes := in_order(names))
        is_held = np.arange(len(files)) >= len(train) if test else held_out(labels, seed)
    # Read in the final order, so that the two sets are views of one array.
    order, cut = np.lexsort((labels, is_held)), np.sum(~is_held)
    images, labels = _stacked([files[index] for index in order], size), labels[order]
    arrays = images[:cut], labels[:cut], images[cut:], labels[cut:]
    return Dataset(folder.resolve().name, *arrays, classes)


def read_images(path: Path, shape: tuple[int, ...] | None) -> tuple[list[Path], np.ndarray]:
    """One file, or all those under a folder, scaled and cropped to a model's shape."""
    if not (files := list(_images_in(path)) if path.is_dir() else [path]):
        raise ValueError(f"{path}: found no PNG or JPEG file")
    if shape is None:
        return files, _stacked(files, None)
    images = _stacked(files, (shape[0], shape[1]))
    if images.shape[3] > (colours := (*shape, 1)[2]):
        first = files[np.any(images != images[..., :1], axis=(1, 2, 3)).argmax()]
        raise ValueError(f"{first} is in colour, but the model was trained on grey images")
    return files, np.broadcast_to(images, (*images.shape[:3], colours))
