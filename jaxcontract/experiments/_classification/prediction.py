"""A classifier's answers on new inputs, each with its certified radius."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from ..._models.certify import certified_radius
from ..._models.classifier import Classifier
from .._datasets.arrays import as_unit
from .units import in_common_units, unit_name

BATCH = 250  # small enough to stay in a CPU's cache
_NEAR_UNIT_RANGE = -1, 2  # new data overshoots a range that was fitted to other data


class Prediction(NamedTuple):
    """The result of `predict`.

    Attributes:
        labels: The number of each input's class.
        classes: Its name, or its number as text.
        radii: The ℓ₂ distance within which that class is proved not to change.
        unit: That of the radii. For a model that scales each feature, it is standard deviations,
            and they hold for inputs that are scaled in float64, as NumPy's are.
    """

    labels: np.ndarray
    classes: list[str]
    radii: np.ndarray
    unit: str


@jax.default_matmul_precision("highest")
def certified_class(model: Classifier, x: Array) -> tuple[Array, Array]:
    """A radius is for the class at full precision, from which a GPU's default could differ."""
    return jnp.argmax(model(x)), certified_radius(model, x, norm=2)


@eqx.filter_jit
def _answers(model: Classifier, inputs: Array) -> tuple[Array, Array]:
    return jax.lax.map(lambda x: certified_class(model, as_unit(x)), inputs, batch_size=BATCH)


def _checked(model: Classifier, inputs: np.ndarray) -> np.ndarray:
    if inputs.ndim < 2 or not len(inputs) or inputs[0].size != len(model.centre):
        raise ValueError(
            f"The model takes inputs of {len(model.centre)} values, stacked along a first axis, "
            f"but these have the shape {inputs.shape}."
        )
    if inputs.dtype == np.uint8 and model.pixels:
        return inputs
    if not np.all(is_finite := np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)):
        raise ValueError(f"The input at index {is_finite.argmin()} has a NaN or an Inf.")
    (least, most), low, high = _NEAR_UNIT_RANGE, inputs.min(), inputs.max()
    if model.pixels is not False and (low < least or high > most):
        raise ValueError(
            f"The model was trained on inputs in [0, 1], but these run from {low:g} to {high:g}. "
            "Scale them as in training."
        )
    return inputs if inputs.dtype.kind == "f" else inputs.astype(np.float64)


def predict(model: Classifier, inputs: ArrayLike) -> Prediction:
    """Classify a stack of inputs, and certify each answer.

    Args:
        model: A classifier that `certified_radius` takes.
        inputs: In the units of its training data. A table that has `columns`, such as pandas', is
            matched to the model's `feature_names`.
    """
    if model.feature_names and hasattr(inputs, "columns"):
        inputs = inputs[list(model.feature_names)]  # type: ignore[index,call-overload]
    core, scaled = in_common_units(model, _checked(model, np.asarray(inputs)))
    labels, radii = jax.device_get(_answers(core, jnp.asarray(scaled)))
    names = model.class_names or tuple(map(str, range(len(model.head))))
    return Prediction(labels, [names[label] for label in labels], radii, unit_name(model))
