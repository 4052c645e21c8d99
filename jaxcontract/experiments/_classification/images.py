"""Moves of an image that may keep its class, and a probe of what suits a data set."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._datasets.arrays import as_unit
from .._datasets.dataset import Dataset

_PROBE_IMAGES, _PROBE_VALUES = 6000, 2**25
_HARMLESS = 0.85  # the share of the probe's accuracy that a move must keep


def image_shape(data: Dataset) -> tuple[int, ...]:
    """Height, width and channels."""
    shape = data.train_inputs.shape[1:]
    if len(shape) not in (2, 3) or (len(shape) == 3 and shape[2] > shape[0]):
        raise ValueError(
            "The image recipe needs inputs of shape (height, width) or (height, width, channels), "
            f"but those of '{data.name}' have shape {shape}."
        )
    return (*shape, 1)[:3]


def shifted(image: Array, rows: ArrayLike, cols: ArrayLike) -> Array:
    """The edge's pixels fill the gap."""
    for axis, offset in enumerate((rows, cols)):
        image = jnp.take(image, jnp.arange(image.shape[axis]) + offset, axis, mode="clip")
    return image


def randomly_moved(image: Array, key: PRNGKeyArray, max_shift: float, flip: bool) -> Array:
    flip_key, shift_key = jax.random.split(key)
    if flip:
        image = jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)
    if max_shift:
        offsets = (max_shift + 0.5) * jax.random.uniform(shift_key, (2,), minval=-1)
        image = shifted(image, *jnp.round(offsets).astype(int))
    return image


class Probe(NamedTuple):
    radius: float  # the median; negative if most images are misclassified
    may_shift: bool
    may_flip: bool


def probe(data: Dataset, shift: int) -> Probe:
    """How a nearest-neighbour classifier does on held-out training images, moved or not."""
    count = min(_PROBE_IMAGES, max(_PROBE_VALUES // data.train_inputs[0].size, 12))
    picked = np.random.RandomState(0).permutation(len(data.train_labels))[:count]
    images, labels = as_unit(data.train_inputs[picked]), data.train_labels[picked]
    held = max(len(picked) // 6, 1)
    images = (
        images / np.float32(np.mean(data.settings().get("input_scale", 1)))
        if data.is_raw
        else images
    )
    known = images[held:].reshape(len(picked) - held, -1)
    is_own = labels[:held, None] == labels[None, held:]

    def radii(moved: ArrayLike) -> np.ndarray:
        x = np.reshape(moved, (held, -1))
        squares = (x * x).sum(1)[:, None] + (known * known).sum(1)[None] - 2 * x @ known.T
        distances = np.sqrt(np.maximum(squares, 0))
        nearest = lambda among: distances.min(1, where=among, initial=distances.max())
        return (nearest(~is_own) - nearest(is_own)) / 2

    still = radii(images[:held])
    is_harmless = lambda moved: bool(np.mean(radii(moved) > 0) >= _HARMLESS * np.mean(still > 0))
    may_shift = is_harmless(jax.vmap(lambda x: shifted(x, shift, shift))(images[:held]))
    return Probe(float(np.median(still)), may_shift, is_harmless(images[:held, :, ::-1]))
