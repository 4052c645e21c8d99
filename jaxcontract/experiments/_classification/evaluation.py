"""Accuracy under attack, and the accuracy that is proved, on a test set."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._models.classifier import Classifier
from ..._models.survey import blocks_in
from .._datasets.arrays import as_unit, is_in_unit_range
from .._datasets.dataset import Dataset
from .attacks import fgsm, pgd
from .prediction import BATCH, certified_class
from .units import in_common_units, matched, scales_each_feature

SIZES = (0.0, 0.01, 0.02, 0.03, 0.04, 0.05, 0.06)  # the talk's, in the ∞-norm
RADII = (36 / 255, 108 / 255, 1.0, 1.58)  # the customary ones, in the 2-norm


def _over_test_set(
    function: Callable[..., Array], model: Classifier, data: Dataset, *args: Any
) -> np.ndarray:
    data = matched(model, data)
    model, inputs = in_common_units(model, data.test_inputs)
    return np.asarray(
        _map(function, model, jnp.asarray(inputs), jnp.asarray(data.test_labels), args)
    )


@eqx.filter_jit
def _map(
    function: Callable[..., Array], model: Classifier, inputs: Array, labels: Array, args: tuple
) -> Array:
    of_example = lambda example: function(model, as_unit(example[0]), example[1], *args)
    return jax.lax.map(of_example, (inputs, labels), batch_size=BATCH)


def _survives(
    model: Classifier, x: Array, label: Array, attack: Callable, size: Array, how: dict
) -> Array:
    attacked = attack(model, x, label, size, **how)
    return (jnp.argmax(model(attacked)) == label) & (jnp.argmax(model(x)) == label)


def _correct_radius(model: Classifier, x: Array, label: Array) -> Array:
    predicted, radius = certified_class(model, x)
    return jnp.where(predicted == label, radius, 0)


def attacked_accuracy(
    model: Classifier,
    data: Dataset,
    attack: Callable,
    sizes: Sequence[float] = SIZES,
    *,
    norm: float = math.inf,
) -> list[float]:
    """For each size, the percentage of the test set that is right before and after the attack.

    `attack` is `fgsm` or `pgd`. Size 0 gives the clean accuracy. Sizes and radii are in the unit
    that `predict` names.
    """
    how: dict[str, Any] = {"norm": norm}
    if scales_each_feature(model) or not is_in_unit_range(data.test_inputs):
        how["input_range"] = None
    survivors = (
        _over_test_set(_survives, model, data, attack if size else fgsm, jnp.asarray(size), how)
        for size in sizes
    )
    return [100 * float(np.mean(survives)) for survives in survivors]


def certified_accuracy(
    model: Classifier, data: Dataset, radii: Sequence[float] = RADII
) -> list[float]:
    """For each ℓ₂ radius, the percentage of the test set that is right, and proved to stay so."""
    proved = _over_test_set(_correct_radius, model, data)
    return [100 * float(np.mean(proved > radius)) for radius in radii]


def evaluate(model: Classifier, data: Dataset) -> dict[str, dict[str, list[float]]]:
    """Accuracies in percent, by norm and then by method, beside the `size` of each attack.

    `certified` is left out for a model that cannot be certified.
    """
    tables = {
        "linf": {
            "size": list(SIZES),
            "fgsm": attacked_accuracy(model, data, fgsm),
            "pgd": attacked_accuracy(model, data, pgd),
        },
        "l2": {"size": list(RADII), "pgd": attacked_accuracy(model, data, pgd, RADII, norm=2)},
    }
    if not any(block.is_exact_flow for _, block in blocks_in(model)):
        root = math.sqrt(model.input_mean.size)
        tables["linf"]["certified"] = certified_accuracy(
            model, data, [size * root for size in SIZES]
        )
        tables["l2"]["certified"] = certified_accuracy(model, data)
    return tables
