"""`Classifier`: a capped encoder, ODE blocks and an affine head."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._checks import as_count, as_positive
from .._control_flow import error_if
from .._nodes.abstract import matrix_of
from .._nodes.norm_capped import NormCapped
from .._spectral.matrices import norm
from .._spectral.rounding import epsilon
from .block import AbstractBlock, check_shapes, rounded_up
from .chain import Affine, Chain, is_free, layers_of
from .fixed_layers import Flatten
from .neural_ode import NeuralODE
from .potential_ode import orthonormal_start
from .scaling import as_array, per_channel, standardised

_NOT_SCALED = "The model was trained on inputs in [0, 1]. Pass floats, such as pixels / 255."


class _Input(AbstractBlock):
    """Centres and scales one input, and gives it the shape that the next layer takes."""

    mean: tuple[float, ...] = eqx.field(static=True)
    scale: float | tuple[float, ...] = eqx.field(static=True)
    pixels: bool | None = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)
    image_shape: tuple[int, ...] | None = eqx.field(static=True)

    def _in_its_units(self, x: Any) -> Any:
        if x.size != len(self.mean):
            raise ValueError(
                f"The model takes one input of {len(self.mean)} values, got shape {x.shape}. "
                "For a batch, use jax.vmap."
            )
        # Another order of the same axes would run, and scramble the image.
        axes = lambda shape: [length for length in shape if length > 1]
        if self.image_shape and len(axes(x.shape)) > 1 and axes(x.shape) != axes(self.image_shape):
            raise ValueError(f"The model takes images of shape {self.image_shape}, got {x.shape}.")
        if self.pixels and x.dtype == np.uint8:
            return x.ravel() / 255
        if self.pixels is not False and jnp.issubdtype(x.dtype, jnp.integer):
            x = error_if(jnp.asarray(x), jnp.any(x > 1), _NOT_SCALED)
        return x.ravel()

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        x = self._in_its_units(as_array(x))
        dtype = jnp.result_type(x, self.dtype)
        return standardised(x, self.mean, self.scale, dtype).reshape(self.image_shape or -1)

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Array:
        return rounded_up(1 / jnp.asarray(np.min(self.scale), self.dtype))

    def rounding_error(self, x: Array, reach: Array) -> Array:
        centred = self(x)
        mean = float(np.linalg.norm(np.divide(self.mean, self.scale)))
        size = norm(centred) + reach / float(np.min(self.scale)) + mean
        return 2 * epsilon(centred) * size


def _as_scale(scale: Any, size: int) -> float | tuple[float, ...]:
    if np.ndim(scale) == 0:
        return as_positive(scale, "input_scale")
    return per_channel(np.ravel(scale), size, "input_scale", positive=True)


def _in_order(parts: Sequence[Any]) -> tuple[AbstractBlock, ...]:
    return tuple(block for part in parts for block in layers_of(part))


class Classifier(AbstractBlock):
    """`x ↦ head(blocks(encoder(stem((x - input_mean) / input_scale))))`: one input's logits.

    The encoder's norm is capped, because a free one grows until it has undone the contraction.
    Scaling is inside the model, so bounds and radii are in the units of the caller's `x`.

    Example:
        >>> model = jc.Classifier(28 * 28, 10, key=jax.random.key(0))
        >>> model(jnp.zeros((28, 28))).shape
        (10,)
    """

    encoder: NormCapped | Float[Array, "width in_size"]
    encoder_bias: Float[Array, " width"]
    blocks: tuple[Any, ...]
    head: Float[Array, "classes width"]
    head_bias: Float[Array, " classes"]
    centre: tuple[float, ...] = eqx.field(static=True, repr=False)  # a leaf would decay
    input_scale: float | tuple[float, ...] = eqx.field(static=True)
    pixels: bool | None = eqx.field(static=True, default=False)
    stem: tuple[Any, ...] | None = None
    image_shape: tuple[int, ...] | None = eqx.field(static=True, default=None)
    feature_names: tuple[str, ...] = eqx.field(static=True, default=())
    class_names: tuple[str, ...] = eqx.field(static=True, default=())

    def __init__(
        self,
        in_size: int | tuple[int, ...],
        num_classes: int,
        *,
        key: PRNGKeyArray,
        width: int = 64,
        delta: float | None = 0.0,
        blocks: Sequence[Any] | None = None,
        stem: Sequence[Any] | None = None,
        max_norm: float | None = 1.0,
        orthonormal: bool = False,
        input_mean: ArrayLike = 0.0,
        input_scale: ArrayLike = 1.0,
        pixels: bool | None = False,
        feature_names: Sequence[str] = (),
        class_names: Sequence[str] = (),
    ):
        """Build a model that is admissible from the start.

        Args:
            in_size: The number of values in one input, or its shape, which a `stem` needs.
            num_classes: The number of logits.
            key: The random key for the weights.
            width: The size of the state.
            delta: The rate of the default block, or `None` for no constraint on it.
            blocks: Blocks or chains that keep this width, in place of the default `NeuralODE`.
            stem: Blocks on the image, such as `Downsample` and `PatchODE`, before the encoder.
            max_norm: The cap on the encoder's norm, or `None` for no cap.
            orthonormal: Whether the encoder keeps all its singular values at the cap.
            input_mean: A number or one input, to subtract. It is not trained.
            input_scale: A number or one input, to divide by.
            pixels: Whether its inputs lie in [0, 1], so that `uint8` ones are first divided by 255.
                Radii are then in units of that range. `None` refuses integers above 1.
            feature_names: If given, one for each value of an input.
            class_names: If given, one for each logit.
        """
        shape = tuple(as_count(length, "in_size") for length in np.ravel(in_size).tolist())
        in_size, width = math.prod(shape), as_count(width, "width")
        self.stem, self.image_shape = tuple(stem or ()) or None, shape if shape[1:] else None
        if as_count(num_classes, "num_classes") < 2:
            raise ValueError("num_classes must be at least 2.")
        if blocks is not None and delta != 0.0:
            raise ValueError("delta is for the default block. With blocks, give each its own.")
        if orthonormal and max_norm is None:
            raise ValueError("An orthonormal encoder needs a max_norm.")
        encoder_key, block_key, head_key = jax.random.split(key, 3)
        self.centre = per_channel(np.ravel(input_mean), in_size, "input_mean", positive=False)
        self.input_scale, self.pixels = _as_scale(input_scale, in_size), pixels
        self.feature_names, self.class_names = tuple(feature_names), tuple(class_names)
        encoder = orthonormal_start(encoder_key, width, self._stem_size(), max_norm or 1.0)
        self.encoder = encoder if max_norm is None else NormCapped(encoder, max_norm, orthonormal)
        self.encoder_bias = jnp.zeros(width)
        if blocks is None:
            blocks = [NeuralODE(width, delta=delta, key=block_key)]
        self.blocks = tuple(blocks)
        self.head = jax.random.normal(head_key, (num_classes, width)) / math.sqrt(width)
        self.head_bias = jnp.zeros(num_classes)

    def __check_init__(self) -> None:
        _as_scale(self.input_scale, len(self.centre))
        per_channel(self.centre, len(self.centre), "input_mean", positive=False)
        stack, (classes, width) = self.head.shape[:-2], self.head.shape[-2:]
        for field, count in (("feature_names", len(self.centre)), ("class_names", classes)):
            names = getattr(self, field)
            if names and not len(names) == len({n for n in names if isinstance(n, str)}) == count:
                raise ValueError(f"{field} must be {count} different strings, got {names[:20]}.")
        if self.image_shape and math.prod(self.image_shape) != len(self.centre):
            raise ValueError(f"input_mean does not have the shape {self.image_shape}.")
        shapes = {"encoder": (width, self._stem_size(len(stack))), "encoder_bias": (width,)}
        check_shapes(self, stack, **shapes, head_bias=(classes,))
        for block in _in_order(self.blocks):
            if (size := getattr(block, "width", width)) != width:
                raise ValueError(f"A block has width {size}, but the classifier has width={width}.")

    def _stem_size(self, stack_axes: int = 0) -> int:
        """The number of values that the encoder takes."""
        if self.stem is None:
            return len(self.centre)
        stem = eqx.nn.inference_mode(Chain(_in_order(self.stem)))
        first = lambda leaf: leaf[(0,) * stack_axes] if eqx.is_array(leaf) else leaf
        run = lambda: jax.tree.map(first, stem)(jnp.zeros(self.image_shape or len(self.centre)))
        return jax.eval_shape(run).size

    @property
    def input_mean(self) -> np.ndarray:
        """What is subtracted from each input."""
        return np.array(self.centre)

    def chain(self) -> Chain:
        """Its layers in order. The last is the head."""
        encoder = Affine(matrix_of(self.encoder), self.encoder_bias)
        dtype = encoder.weight.dtype
        first = _Input(self.centre, self.input_scale, self.pixels, dtype, self.image_shape)
        stem, blocks = _in_order(self.stem or ()), _in_order(self.blocks)
        return Chain((first, *stem, Flatten(), encoder, *blocks, Affine(self.head, self.head_bias)))

    def features(self, x: Any) -> Float[Array, " width"]:
        """The state after the last block, for one input, flat or image-shaped."""
        return Chain(self.chain().blocks[:-1])(x)

    def __call__(self, x: Any, *, key: Any = None) -> Float[Array, " classes"]:
        """The logits of one input. `key` is for any dropout."""
        return self.chain()(x, key=key)

    def nodes(self) -> dict:
        free = {
            f"{field}[{index}]": None
            for field in ("stem", "blocks")
            for index, part in enumerate(getattr(self, field) or ())
            if is_free(part)
        }
        return {"encoder": self.encoder if isinstance(self.encoder, NormCapped) else None} | free

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return self.chain().lipschitz(exact_flow)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        return self.chain().rounding_error(x, reach)
