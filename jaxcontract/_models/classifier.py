"""`Classifier`: a capped encoder, ODE blocks and an affine head."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._checks import as_count, as_positive
from .._nodes import NormCapped, matrix_of
from .lipschitz import AbstractModel, norm_bound, rounded_up
from .neural_ode import NeuralODE
from .potential_ode import PotentialODE, orthonormal_start

Block = NeuralODE | PotentialODE


class Classifier(AbstractModel):
    """`x ↦ head(blocks(encoder((x - input_mean) / input_scale)))`, from one input to its logits.

    The encoder's norm is capped, because a free one grows until it has undone the contraction.
    Scaling is inside the model, so bounds and radii are in the units of the caller's `x`.

    Example:
        >>> model = jc.Classifier(28 * 28, 10, key=jax.random.key(0))
        >>> model(jnp.zeros((28, 28))).shape
        (10,)
    """

    input_mean: Float[Array, " in_size"]
    encoder: NormCapped | Float[Array, "width in_size"]
    encoder_bias: Float[Array, " width"]
    blocks: tuple[Block, ...]
    head: Float[Array, "classes width"]
    head_bias: Float[Array, " classes"]
    input_scale: float = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        num_classes: int,
        *,
        key: PRNGKeyArray,
        width: int = 64,
        delta: float | None = 0.0,
        blocks: Sequence[Block] | None = None,
        max_norm: float | None = 1.0,
        orthonormal: bool = False,
        input_mean: ArrayLike = 0.0,
        input_scale: float = 1.0,
    ):
        """Build a model that is admissible from the start.

        Args:
            in_size: The number of values in one input.
            num_classes: The number of logits.
            key: The random key for the weights.
            width: The size of the state.
            delta: The rate of the default block, or `None` for no constraint on it.
            blocks: Blocks of this width, in place of the default `NeuralODE`.
            max_norm: The cap on the encoder's norm, or `None` for no cap.
            orthonormal: Whether the encoder keeps all its singular values at the cap.
            input_mean: A number or one input, to subtract. It is not trained.
            input_scale: A number to divide by.
        """
        in_size, width = as_count(in_size, "in_size"), as_count(width, "width")
        if as_count(num_classes, "num_classes") < 2:
            raise ValueError("num_classes must be at least 2.")
        if blocks is not None and delta != 0.0:
            raise ValueError("delta is for the default block. With blocks, give each its own.")
        if orthonormal and max_norm is None:
            raise ValueError("An orthonormal encoder needs a max_norm.")
        encoder_key, block_key, head_key = jax.random.split(key, 3)
        self.input_mean = jnp.zeros(in_size) + jnp.asarray(input_mean, float).ravel()
        self.input_scale = as_positive(input_scale, "input_scale")
        encoder = orthonormal_start(encoder_key, width, in_size, max_norm or 1.0)
        self.encoder = encoder if max_norm is None else NormCapped(encoder, max_norm, orthonormal)
        self.encoder_bias = jnp.zeros(width)
        if blocks is None:
            blocks = [NeuralODE(width, delta=delta, key=block_key)]
        self.blocks = tuple(blocks)
        self.head = jax.random.normal(head_key, (num_classes, width)) / math.sqrt(width)
        self.head_bias = jnp.zeros(num_classes)

    def __check_init__(self) -> None:
        width = len(self.encoder_bias)
        for block in self.blocks:
            if not isinstance(block, Block):
                raise TypeError(f"A block must be a NeuralODE or a PotentialODE, got {block!r}.")
            if (size := matrix_of(block.weight).shape[-1]) != width:
                raise ValueError(f"A block has width {size}, but the classifier has width={width}.")

    def features(self, x: Any) -> Float[Array, " width"]:
        """The state after the last block, for one input, flat or image-shaped."""
        x = jnp.asarray(x)
        if x.size != self.input_mean.size:
            raise ValueError(
                f"The model takes one input of {self.input_mean.size} values, got shape {x.shape}. "
                "For a batch, use jax.vmap."
            )
        centred = x.ravel() - jax.lax.stop_gradient(self.input_mean)
        state = centred @ matrix_of(self.encoder).T / self.input_scale + self.encoder_bias
        for block in self.blocks:
            state = block(state)
        return state

    def __call__(self, x: Any) -> Float[Array, " classes"]:
        """The logits of one input."""
        return self.features(x) @ self.head.T + self.head_bias

    @property
    def _bound_is_for_exact_flow(self) -> bool:
        return any(block._bound_is_for_exact_flow for block in self.blocks)

    def _feature_bound(self) -> Float[Array, ""]:
        bound = norm_bound(matrix_of(self.encoder)) / self.input_scale
        for block in self.blocks:
            bound = rounded_up(bound * block._lipschitz_bound())
        return bound

    def _lipschitz_bound(self) -> Float[Array, ""]:
        return rounded_up(self._feature_bound() * norm_bound(self.head))
