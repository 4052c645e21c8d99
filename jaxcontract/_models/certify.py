"""Lipschitz bounds and certified radii, from the weights, and a loss that widens a radius."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._checks import check_precision
from .._spectral.matrices import norm as length
from .._spectral.rounding import epsilon, rounding, tiny
from .chain import Affine, Chain, layers_of
from .classifier import Classifier
from .survey import check_parts

_REACHES = 8.0 ** -np.arange(40)


def _chain(model: Any) -> tuple[Chain, Array]:
    """A model that passes its own checks as a chain, and whether all its weights are finite."""
    chain = model.chain() if isinstance(model, Classifier) else Chain(tuple(layers_of(model)))
    check_parts(model)
    weights = [leaf for leaf in jax.tree.leaves(model) if eqx.is_inexact_array(leaf)]
    for weight in weights:
        check_precision(weight, "A weight")
    return chain, jnp.all(jnp.array([jnp.all(jnp.isfinite(weight)) for weight in weights]))


@eqx.filter_jit
def lipschitz_bound(model: Any, *, exact_flow: bool = False) -> Float[Array, ""]:
    """A proved `L` with `‖model(x) - model(y)‖₂ ≤ L ‖x - y‖₂`. It is differentiable.

    It is computed from the weights and certificates as they are, so after any edit it is loose at
    worst, never wrong. For a `DrivenODE` it is the gain from input to output.

    Args:
        model: A block, or an `eqx.nn.Sequential` of blocks, activations and `eqx.nn.Linear`.
        exact_flow: Whether to accept a bound on the exact flow of a block whose solver cannot be
            proved. The model that runs only approximates that flow, and can exceed the bound.

    Example:
        >>> block = jc.NeuralODE(8, delta=-0.5, key=jax.random.key(0))
        >>> bool(jc.lipschitz_bound(block) <= jnp.exp(-0.5))
        True
    """
    chain, is_finite = _chain(model)
    return jnp.where(is_finite, chain.lipschitz(exact_flow), jnp.inf)


def _leads(head: Array, logits: Array, label: ArrayLike) -> tuple[Array, Array, Array]:
    """For each class: whether it is a rival, the label's lead on it, and their rows' distance."""
    is_rival = jnp.arange(len(logits), dtype=jnp.int32) != jnp.asarray(label, jnp.int32)
    squares = jnp.sum((head - head[label][None]) ** 2, axis=1)
    spread = jnp.sqrt(jnp.where(is_rival, squares + tiny(squares) ** 0.5, 1))
    return is_rival, logits[label] - logits, spread


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _radius(model: Any, x: Array) -> Float[Array, ""]:
    chain, is_finite = _chain(model)
    head = chain.blocks[-1] if chain.blocks else None
    body = Chain(chain.blocks[:-1]) if isinstance(head, Affine) else chain
    gain, features = body.lipschitz(False), body(x)
    if features.ndim != 1 or len(chain(x)) < 2:
        raise ValueError("A radius needs one input, and a vector of at least two logits from it.")
    if not isinstance(head, Affine):
        head = Affine(jnp.eye(len(features), dtype=features.dtype), jnp.zeros_like(features))
    logits = head(features)
    is_rival, lead, spread = _leads(head.weight, logits, jnp.argmax(logits))

    def radius(body_error: Any, head_error: Any) -> Array:
        # Both x and its neighbour are evaluated with errors, each in two logits.
        gaps = (lead - 8**0.5 * head_error) / spread - 2 * body_error
        return jnp.min(jnp.where(is_rival, gaps, jnp.inf)) / gain * (1 - rounding(head.weight))

    def radius_within(reach: Array) -> Array:
        # The caller's inputs may have been rounded on their way in.
        cast = epsilon(x * 1.0) * (length(x * 1.0) + reach) / 2
        error = body.rounding_error(x, reach + 2 * cast) + gain * cast
        head_error = head.rounding_error(features, gain * reach + 2 * error)
        return jnp.minimum(reach, radius(error, head_error))

    # Errors grow with the distance, so the largest radius may be proved only for a smaller reach.
    reaches = jnp.minimum(radius(0, 0), 1e30) * jnp.asarray(_REACHES, gain.dtype)
    best = jnp.nanmax(jax.vmap(radius_within)(reaches))
    return jnp.where(is_finite & (best > 0), best, 0)


def certified_radius(model: Any, x: ArrayLike, *, norm: float) -> Float[Array, ""]:
    """A radius around one input within which the predicted class is proved not to change.

    It is the least of `(z_y - z_j) / (L ‖w_y - w_j‖)` over the other classes `j`, less what
    rounding anywhere in the model could undo. Here `z` are the logits, `w` the rows of the last
    layer if that is linear, and `L` the bound on the layers before it. A tie has radius 0.

    Args:
        model: A `Classifier`, or any model that `lipschitz_bound` takes without `exact_flow`.
        x: One input. Use `jax.vmap` for many; `L` is then computed once.
        norm: `2`, or `jnp.inf`, for which the radius is smaller by `√(x.size)`.
    """
    if norm not in (2, math.inf):
        raise ValueError(f"norm must be 2 or inf, got {norm!r}.")
    x = jnp.asarray(x)
    return _radius(model, x) / (1 if norm == 2 else math.sqrt(x.size))


def margin_loss(
    model: Classifier,
    x: ArrayLike,
    label: Int[ArrayLike, ""],
    *,
    margin: float = 0.5,
    temperature: float = 4.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, ""]:
    """Cross-entropy on the distances to the class boundaries, for one example.

    Each rival's score is `temperature · (margin - (z_y - z_j) / ‖w_y - w_j‖)`. The head cannot
    lower this loss by growing, so the layers before it must separate the classes.

    Args:
        model: The classifier.
        x: One input.
        label: Its class.
        margin: The distance to aim for. A larger one trades accuracy for radius.
        temperature: The factor on the scores. A larger one attends more to the closest examples.
        key: The random key for any dropout.
    """
    is_rival, lead, spread = _leads(model.head, model(x, key=key), label)
    scores = jnp.where(is_rival, temperature * (margin - lead / spread), 0)
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.asarray(label))
