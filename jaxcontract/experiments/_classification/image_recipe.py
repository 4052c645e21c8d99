"""`ImageRecipe`: a convolutional classifier, trained for large certified radii."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._models.certify import margin_loss
from ..._models.classifier import Classifier
from ..._models.patches import Downsample, PatchODE
from ..._models.potential_ode import PotentialODE
from ..._nodes.abstract import is_node
from ..._transforms.keep_contractive import keep_contractive
from ..._transforms.tangent import tangent_gradients
from .._datasets.dataset import Dataset
from .images import image_shape, probe, randomly_moved
from .settings import check_settings

_LAST_GRID = 4  # about so many pixels a side reach the encoder
_START_BIAS = -0.3
_MOMENTUM = 0.8
_ADAM_SHARE = 1 / 3  # of Muon's learning rate
_MIN_STEPS = 1000
_JITTER = 1 / 112  # of the side: so slight a shift helps even images that are aligned


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageRecipe:
    """Stages of a `Downsample` and `PatchODE` blocks, and then dense `PotentialODE` blocks.

    Muon trains the orthonormal weights, and Adam the rest. Whatever is `None` is chosen from the
    shape of the images, and from a nearest-neighbour classifier on held-out training images.

    Attributes:
        channels: Those of each stage. Each stage after the first halves the height and width.
        stage_blocks: The `PatchODE` blocks in each stage.
        num_blocks: The dense blocks.
        width: The size of the dense state.
        margin: That of `margin_loss`.
        temperature: That of `margin_loss`.
        max_shift: The most pixels by which a training image is moved. A fraction moves only some.
        flip: Whether half the training images are mirrored.
        learning_rate: Muon's, which falls to 0 along a line.
        epochs: The passes over the data.
        batch_size: The examples in one step, over all devices.
    """

    channels: Any = None
    stage_blocks: int = 4
    num_blocks: int = 8
    width: int = 384
    margin: Any = None
    temperature: Any = None
    max_shift: Any = None
    flip: Any = None
    learning_rate: float = 0.04
    epochs: Any = None
    batch_size: int = 512

    def __post_init__(self) -> None:
        check_settings(self)

    def _with_defaults(self, **values: Any) -> "ImageRecipe":
        unset = {name: value for name, value in values.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def sized_for(self, data: Dataset) -> "ImageRecipe":
        """This recipe, with a value for each `None`."""
        height, width, colours = image_shape(data)
        if None not in dataclasses.astuple(self):
            return self
        side = math.sqrt(height * width)
        shift = math.ceil(side / 16)
        found = probe(data, shift)
        channels = (32, 96) if colours == 1 else (64, 128)
        recipe = self._with_defaults(
            channels=(channels[0] // 2,) * (side > 48) + channels,
            margin=round(max(0.7 + 1.3 * found.radius, 0.35), 2),
            max_shift=shift if found.may_shift else side * _JITTER,
            flip=found.may_flip,
        )
        steps = max(1, len(data.train_labels) // self.batch_size)
        # Moved images repeat less, so they bear more passes.
        epochs = 48 if recipe.max_shift >= shift else 20
        return recipe._with_defaults(
            temperature=round(9 / max(recipe.margin, 1), 2),
            epochs=max(epochs, math.ceil(_MIN_STEPS / steps)),
        )

    def model(self, data: Dataset, key: PRNGKeyArray) -> Classifier:
        shape, stages = image_shape(data), self.sized_for(data).channels
        keys = iter(
            jax.random.split(key, len(stages) * (self.stage_blocks + 1) + self.num_blocks + 1)
        )
        grid = _LAST_GRID * 2 ** (len(stages) - 1)
        patch, channels = math.ceil(math.sqrt(shape[0] * shape[1]) / grid), shape[2]
        stem: list = []
        for wider in stages:
            stem.append(Downsample(channels, wider, patch=patch, key=next(keys)))
            stem += [
                PatchODE(wider, shift=index % 2, start_bias=_START_BIAS, key=next(keys))
                for index in range(self.stage_blocks)
            ]
            patch, channels = 2, wider
        dense = functools.partial(
            PotentialODE, self.width, hidden=math.ceil(self.width / 2), t1=2.0, num_steps=1
        )
        blocks = [dense(start_bias=_START_BIAS, key=next(keys)) for _ in range(self.num_blocks)]
        return Classifier(
            shape, data.num_classes, key=next(keys), width=self.width, stem=stem, blocks=blocks,
            orthonormal=True, **data.settings(),
        )  # fmt: skip

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        def labels(model: Classifier) -> Classifier:
            label = lambda part: jax.tree.map(lambda _: "muon" if is_node(part) else "adam", part)
            return jax.tree.map(label, model, is_leaf=is_node)

        axes = lambda weights: jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), weights)
        muon = optax.contrib.scale_by_muon(beta=_MOMENTUM, weight_dimension_numbers=axes)
        adam = optax.chain(optax.scale_by_adam(_MOMENTUM), optax.scale(_ADAM_SHARE))
        schedule = optax.linear_schedule(self.learning_rate, 0.0, num_steps)
        return optax.chain(
            tangent_gradients(),
            optax.partition({"muon": muon, "adam": adam}, labels),
            optax.scale_by_learning_rate(schedule),
            keep_contractive(),
        )

    def augmented(self, inputs: Array, key: PRNGKeyArray) -> Array:
        move = functools.partial(randomly_moved, max_shift=self.max_shift, flip=self.flip)
        return jax.vmap(move)(inputs, jax.random.split(key, len(inputs)))

    def loss(self, model: Classifier, inputs: Array, labels: Array) -> Float[Array, ""]:
        of_example = functools.partial(
            margin_loss, model, margin=self.margin, temperature=self.temperature
        )
        return jnp.mean(jax.vmap(of_example)(inputs, labels))
