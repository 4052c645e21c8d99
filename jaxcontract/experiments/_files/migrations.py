"""From each old format to the next: for a class's tag, a function that rewrites its fields."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._batching import over_leading_axes
from ..._models.adaptive_steps import DEFAULT_TOLERANCE
from ..._models.mlp_field import MLPField
from ..._networks.bounds import find_certificate
from ..._networks.constraint import MAX_OVERSHOOT
from ..._networks.system import Weights
from ..._nodes.abstract import matrix_of
from ..._nodes.contractive import Contractive
from ..._nodes.network import ContractiveNetwork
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


def _driven_ode_1(fields: Fields) -> Fields:
    """`x' = -x + σ(Ax + Uu + b)` is the field with `F = -I` and `G = I`."""
    block, log_metric = fields.pop("block"), fields.pop("log_metric")
    matrix, into, cap = matrix_of(block.weight), fields.pop("input_weight"), 1.0
    if log_metric is not None:
        metric = jnp.exp(log_metric)
        matrix = (1 / metric)[..., :, None] * matrix * metric[..., None, :]
        cap = float(np.clip(2 * np.exp(np.ptp(log_metric, axis=-1)).max(), 100, MAX_OVERSHOOT))
    identity = jnp.broadcast_to(jnp.eye(block.width, dtype=matrix.dtype), matrix.shape)
    join = lambda *parts: jnp.concatenate(parts, axis=-1)
    reads = fields.pop("output_weight")
    output = join(reads, fields.pop("feedthrough"), jnp.zeros_like(reads))
    network: Any = Weights((join(matrix, into), identity), join(-identity, 0 * into), output)
    field = MLPField(
        block.width, width=block.width, depth=1, in_size=into.shape[-1], euler_step=block.step,
        delta=block.delta, activation=block.activation, max_overshoot=cap, key=jax.random.key(0),
    )  # fmt: skip
    if block.delta is not None:
        find = lambda weights: find_certificate(weights, field.constraint, None)
        certificate = over_leading_axes(find, matrix.ndim - 2)(network)
        network = ContractiveNetwork(network, certificate, field.constraint)
    arrays = network, (block.bias,), jnp.zeros_like(block.bias)
    field = eqx.tree_at(lambda field: (field.network, field.biases, field.offset), field, arrays)
    return fields | {"field": field, "substeps": block.num_steps, "gain": None}


MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "NeuralODE": _neural_ode_1,
        "PotentialODE": _potential_ode_1,
        "Classifier": _classifier_1,
        "DrivenODE": _driven_ode_1,
    },
}
