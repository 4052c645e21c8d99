"""From each old format to the next: for a class's tag, a function that rewrites its fields."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import numpy as np

from ..._models.adaptive_steps import DEFAULT_TOLERANCE
from ..._nodes.contractive import Contractive
from ..._nodes.norm_capped import NormCapped

Fields = dict[str, Any]


def _neural_ode_1(fields: Fields) -> Fields:
    weight, solver, tolerance = fields["weight"], fields["solver"], fields["tolerance"]
    if tolerance is None and isinstance(solver, diffrax.AbstractImplicitSolver):
        tolerance = DEFAULT_TOLERANCE  # it could not run without one
    return fields | {
        "delta": weight.constraint.delta if isinstance(weight, Contractive) else None,
        "exact_flow": type(solver) is not diffrax.Euler,  # Heun's steps were held to the flow too
        "tolerance": tolerance,
    }


def _potential_ode_1(fields: Fields) -> Fields:
    # A cap that was looser than the step needs opened then, and must still.
    node, needed = fields["weight"], math.sqrt(2 / (fields["t1"] / fields["num_steps"]))
    cap = min(node.max_norm, needed)
    return fields | {"weight": NormCapped(node.matrix, cap, node.orthonormal, stacked=True)}


def _classifier_1(fields: Fields) -> Fields:
    means = np.asarray(fields.pop("input_mean"), np.float64)
    means = means.reshape(-1, means.shape[-1])
    if np.any(means != means[:1]):
        raise ValueError("holds a stack of classifiers whose input_mean differ")
    # The file does not say whether uint8 inputs are pixels, but a mean image in [0, 1] suggests it.
    is_unit = fields["input_scale"] == 1 and 0 <= means.min() < means.max() <= 1
    return fields | {"centre": tuple(means[0].tolist()), "pixels": None if is_unit else False}


MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {"NeuralODE": _neural_ode_1, "PotentialODE": _potential_ode_1, "Classifier": _classifier_1},
}
