"""How far an input can move before its class can change, and a loss that widens that."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from .._spectral.matrices import norm as length
from .._spectral.rounding import rounding, tiny
from .classifier import Classifier


def _leads(model: Classifier, logits: Array, label: ArrayLike) -> tuple[Array, Array, Array]:
    """For each class: whether it is a rival, the label's lead on it, and their rows' distance."""
    is_rival = jnp.arange(len(logits), dtype=jnp.int32) != jnp.asarray(label, jnp.int32)
    squares = jnp.sum((model.head - model.head[label][None]) ** 2, axis=1)
    spread = jnp.sqrt(jnp.where(is_rival, squares + tiny(squares) ** 0.5, 1))
    return is_rival, logits[label] - logits, spread


@eqx.filter_jit
def certified_radius(model: Classifier, x: ArrayLike, *, norm: float) -> Float[Array, ""]:
    """A radius around one input within which the predicted class is proved not to change.

    It is the least of `(z_y - z_j) / (L ‖w_y - w_j‖)` over the other classes `j`, where `z` are the
    logits, `w` the head's rows and `L` the bound on the layers before it. A tie has radius 0.

    Args:
        model: A classifier whose blocks take Euler steps.
        x: One input. Use `jax.vmap` for many; `L` is then computed once.
        norm: `2`, or `jnp.inf`, for which the radius is smaller by `√(x.size)`.
    """
    if not isinstance(model, Classifier):
        raise TypeError(f"certified_radius takes a Classifier, got {type(model).__name__}.")
    if norm not in (2, math.inf):
        raise ValueError(f"norm must be 2 or inf, got {norm!r}.")
    if model._bound_is_for_exact_flow:
        raise ValueError(
            "A block uses a solver other than Euler's. Its proof is for the exact flow and not for "
            "the steps that run, so no radius can be certified. Use solver=diffrax.Euler()."
        )
    with jax.default_matmul_precision("highest"):
        features = model.features(x)
        logits = model.head @ features + model.head_bias
    is_rival, lead, spread = _leads(model, logits, jnp.argmax(logits))
    # A lead that rounding in the head could have made counts as a tie.
    size = jnp.max(
        jnp.linalg.norm(model.head, axis=1) * length(features) + jnp.abs(model.head_bias)
    )
    lead = lead - rounding(model.head) * size
    radius = jnp.min(jnp.where(is_rival, lead / spread, jnp.inf)) / model._feature_bound()
    radius = jnp.where(radius > 0, radius * (1 - rounding(model.head)), 0)
    return radius if norm == 2 else radius / math.sqrt(model.input_mean.size)


def margin_loss(
    model: Classifier,
    x: ArrayLike,
    label: Int[ArrayLike, ""],
    *,
    margin: float = 0.5,
    temperature: float = 4.0,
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
    """
    is_rival, lead, spread = _leads(model, model(x), label)
    scores = jnp.where(is_rival, temperature * (margin - lead / spread), 0)
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.asarray(label))
