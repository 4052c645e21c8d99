"""Blocks with nothing to train."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._spectral.matrices import norm
from .._spectral.rounding import epsilon
from .block import AbstractBlock
from .scaling import as_array, per_channel, standardised


class _AbstractIsometry(AbstractBlock):
    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return jnp.asarray(1.0)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        return jnp.zeros_like(reach)


class Flatten(_AbstractIsometry):
    """An image as a vector, for the dense layers of a chain."""

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        return jnp.ravel(x)


class Centre(_AbstractIsometry):
    """Subtracts a stored mean from each channel, which is the last axis. It is not trained.

    Example:
        >>> images = jnp.arange(24.0).reshape(2, 2, 2, 3)
        >>> jc.Centre(images.mean(axis=(0, 1, 2)))(images[0])[0, 0].tolist()
        [-10.5, -10.5, -10.5]
    """

    mean: tuple[float, ...] = eqx.field(static=True)  # a leaf would decay

    def __init__(self, mean: ArrayLike):
        self.mean = per_channel(mean, np.size(mean), "mean", positive=False)

    def __check_init__(self) -> None:
        per_channel(self.mean, len(self.mean), "mean", positive=False)

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        x = as_array(x)
        if len(self.mean) != 1 and x.shape[-1:] != (len(self.mean),):
            raise ValueError(f"Centre has {len(self.mean)} means, but the input is {x.shape}.")
        return standardised(x, self.mean, 1.0, jnp.result_type(x, float))

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        centred = self(x)
        return epsilon(centred) * (norm(centred) + norm(x - centred) + reach)


class Dropping(_AbstractIsometry):
    """Equinox's `Dropout` as a block. It has a bound only in inference mode."""

    layer: eqx.nn.Dropout

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        return self.layer(x, key=key)

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        if self.layer.inference is not True:
            raise ValueError(
                "Dropout amplifies while it trains. Pass the model through eqx.nn.inference_mode."
            )
        return super().lipschitz(exact_flow)
