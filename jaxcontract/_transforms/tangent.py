"""`tangent_gradients`: the companion of orthonormal weights."""

from typing import Any

import jax
import optax
from jaxtyping import Array, PyTree

from .._batching import over_leading_axes
from .._nodes.abstract import is_node
from .._nodes.norm_capped import NormCapped
from .._spectral.matrices import is_wide, sym


def _tangent(frame: Array, gradient: Array) -> Array:
    if is_wide(frame):
        return gradient - sym(gradient @ frame.T) @ frame
    return gradient - frame @ sym(frame.T @ gradient)


def _of_leaf(leaf: Any, gradient: Any) -> Any:
    is_orthonormal = isinstance(leaf, NormCapped) and leaf.orthonormal
    if not (is_orthonormal and jax.tree.leaves(leaf) and jax.tree.leaves(gradient)):
        return gradient
    project = over_leading_axes(_tangent, len(leaf.stack_shape))
    return jax.tree.map(lambda g: project(leaf.matrix / leaf.max_norm, g), gradient)


def tangent_gradients() -> optax.GradientTransformation:
    """Project the gradient of each orthonormal `NormCapped` weight on its tangent space.

    It goes first in the chain: Adam scales each entry by its own history, which should not be
    filled with moves that `keep_contractive` then undoes. No guarantee depends on it.

    Example:
        >>> optimizer = optax.chain(jc.tangent_gradients(), optax.adam(3e-3), jc.keep_contractive())
    """

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError(
                "tangent_gradients needs params: optimizer.update(grads, state, params)."
            )
        is_leaf = lambda leaf: leaf is None or is_node(leaf)
        return jax.tree.map(_of_leaf, params, updates, is_leaf=is_leaf), state

    return optax.GradientTransformation(optax.init_empty_state, update)
