"""`tangent_gradients`: the companion of orthonormal weights."""

from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import Array, PyTree

from .._batching import over_leading_axes
from .._nodes import NormCapped
from .._spectral.matrices import is_wide, sym
from .selection import Selection


def _tangent(frame: Array, gradient: Array) -> Array:
    if is_wide(frame):
        return gradient - sym(gradient @ frame.T) @ frame
    return gradient - frame @ sym(frame.T @ gradient)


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
        sites, leaves, structure = Selection().find(params)
        gradients = structure.flatten_up_to(updates)
        for site in sites:
            node, gradient = leaves[site.position], site.read(gradients)
            if isinstance(node, NormCapped) and node.orthonormal and eqx.is_array(gradient):
                project = over_leading_axes(_tangent, gradient.ndim - 2)
                site.write(gradients, project(node.matrix / node.max_norm, gradient), None)
        return jax.tree.unflatten(structure, gradients), state

    return optax.GradientTransformation(optax.init_empty_state, update)
