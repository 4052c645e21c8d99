"""A chain of blocks as one block, and Equinox's layers as blocks."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._spectral.matrices import norm
from .._spectral.rounding import rounding
from .activations import ELU, ReLU, Sigmoid, Softplus, Tanh
from .block import AbstractBlock, check_shapes, norm_bound, one_matrix, rounded_up
from .fixed_layers import Dropping

_KNOWN_FUNCTIONS = (
    (jax.nn.relu, ReLU()),
    (jnp.tanh, Tanh()),
    (jax.nn.tanh, Tanh()),
    (jax.nn.sigmoid, Sigmoid()),
    (jax.nn.softplus, Softplus()),
    (jax.nn.elu, ELU()),
)


class Affine(AbstractBlock):
    weight: Float[Array, "rows cols"]
    bias: Float[Array, " rows"]

    def __check_init__(self) -> None:
        check_shapes(self, (), bias=self.weight.shape[:-1])

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        return x @ one_matrix(self.weight).T + self.bias

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return norm_bound(self.weight)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        # The partial sums of all rows, taken together, are no longer than ‖W‖₂‖x‖.
        size = norm_bound(self.weight) * (norm(x) + reach) + norm(self.bias)
        return rounding(self.weight) * size


class Chain(AbstractBlock):
    blocks: tuple[AbstractBlock, ...]

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        for index, block in enumerate(self.blocks):
            x = block(x) if key is None else block(x, key=jax.random.fold_in(key, index))
        return x

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        bounds = [block.lipschitz(exact_flow) for block in self.blocks] or [jnp.asarray(1.0)]
        return functools.reduce(lambda product, bound: rounded_up(product * bound), bounds)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        error = jnp.zeros_like(reach)
        for block in self.blocks:
            # As computed, both x and its neighbour are within `error` of their true values.
            gain, own = block.lipschitz(False), block.rounding_error(x, reach + 2 * error)
            x, reach, error = block(x), gain * reach, gain * error + own
        return error


def layers_of(model: Any) -> list[AbstractBlock]:
    """The blocks that a model applies, in order. Types are exact: a subclass may do anything."""
    if isinstance(model, AbstractBlock):
        return [model]
    if type(model) is eqx.nn.Sequential:
        return [block for layer in model.layers for block in layers_of(layer)]
    if type(model) is eqx.nn.Lambda:
        return layers_of(model.fn)
    if type(model) is eqx.nn.Identity:
        return []
    if type(model) is eqx.nn.Dropout:
        return [Dropping(model)]
    if type(model) is eqx.nn.Linear:
        zeros = jnp.zeros(model.weight.shape[:-1], model.weight.dtype)
        return [Affine(model.weight, zeros if model.bias is None else model.bias)]
    for function, block in _KNOWN_FUNCTIONS:
        if function is model:
            return [block]
    raise TypeError(
        f"Cannot bound a {type(model).__name__}. A chain may hold blocks, the library's "
        "activations, and Equinox's Linear, Dropout, Identity and Sequential. For a layer of your "
        "own, subclass AbstractBlock; for one matrix, use verify."
    )


def is_free(model: Any, may_be_head: bool = False) -> bool:
    """Whether it has a layer that can amplify, and that no constraint keeps from doing so."""
    return any(
        (isinstance(block, Affine) and not may_be_head)
        or (isinstance(block, Dropping) and block.layer.inference is not True)
        for block in layers_of(model)
    )
