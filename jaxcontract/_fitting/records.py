"""`fit_records`: a proved `DrivenODE` from input and output records."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._checks import as_count, as_number, as_positive
from .._models.activations import Softplus
from .._models.driven_ode import DrivenODE, gain_units
from .._networks.inequality import Certificate
from .._networks.system import Weights
from .choice import choose
from .growth import MAX_WEIGHTS, Wishes, weights_in
from .plant import SHARPNESS, Plant
from .result import Fit, fitting, with_proof
from .segments import Segments, autocorrelation
from .signals import Signals, check_lengths

_MOST_OVERSHOOT = 90.0  # a `DrivenODE` allows 100


def _segment_length(outputs: list[np.ndarray]) -> int:
    """Many times as long as the outputs stay correlated with their past."""
    memory = np.append(autocorrelation(max(outputs, key=len)[: 2**17]), 0)
    return int(np.clip(32 * np.argmax(memory < 1 / np.e), 1024, 8192))


def _as_driven(plant: Plant, state: np.ndarray, proof: Certificate, **settings: Any) -> DrivenODE:
    metric, scales, size = proof.metric, proof.scales, plant.size
    if np.linalg.cond(metric) > _MOST_OVERSHOOT:  # the state is hidden, so any coordinates will do
        basis = np.linalg.inv(metric) * np.linalg.det(metric) ** (1 / size)
        plant, state = plant.in_coordinates(basis, 0 * state), np.linalg.solve(basis, state)
        metric = metric @ basis
    pace, width = float(plant.pace), plant.width
    model = DrivenODE(
        width - size - 1, len(plant.outputs), width=size, hidden=len(plant.arguments),
        leak=pace / settings["sample_time"], activation=Softplus(), key=jax.random.key(0),
        **settings,
    )  # fmt: skip

    def parts(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        direct, bias, units = np.split(rows, [width - 1, width], axis=1)
        return direct, units / SHARPNESS, bias[:, 0] - np.log(2) / SHARPNESS * units.sum(axis=1)

    (linear, last, offset), (*output, level) = parts(plant.rates), parts(plant.outputs)
    first, _, bias = parts(SHARPNESS * plant.arguments)
    weights = Weights((first, last), linear, np.concatenate(output, axis=1))
    # The model's unit of time is 1/pace samples, and its inequality is divided by the step.
    certificate = Certificate(metric * pace**0.5, scales / SHARPNESS, np.array(1.0))
    values = weights, certificate, (bias,), offset, level, state
    places = lambda model: (
        model.field.network.weights, model.field.network.certificate, model.field.biases,
        model.field.offset, model.output_bias, model.start,
    )  # fmt: skip
    return eqx.tree_at(places, model, jax.tree.map(lambda x: jnp.asarray(x, float), values))


def fit_records(
    u: Any,
    y: Any,
    *,
    sample_time: float,
    order: int | None = None,
    hidden: int | None = None,
    delta: float | None = None,
    gain: float | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fit[DrivenODE]:
    """Fit a model that provably forgets its start, so that bounded inputs give bounded outputs.

    Args:
        u: The inputs, in any units: a `(time, channel)` array, a vector for one channel, or a list
            of them for several records.
        y: The outputs, likewise. NaN marks a missing value.
        sample_time: The time between samples.
        order: The number of states. By default held-out data choose it.
        hidden: The number of hidden units, likewise.
        delta: The rate, which is negative, per unit of `sample_time`'s time. By default it is a
            tenth of the slowest linear mode's.
        gain: A bound on `‖Δy‖₂ / ‖Δu‖₂` to keep, in the signals' units.
        input_names: For messages, and for `jaxcontract predict` to find the columns by.
        output_names: Likewise.
        seed: For the random starts.
        progress: Whether a fit that lasts over two seconds shows its stage on `stderr`.
    """
    sample_time = as_positive(sample_time, "sample_time")
    inputs, outputs = Signals.of(u, "u", input_names), Signals.of(y, "y", output_names, True)
    check_lengths(inputs.records, outputs.records, "u and y")
    order = order if order is None else as_count(order, "order")
    hidden = hidden if hidden is None else as_count(hidden, "hidden")
    count = weights_in(order or 4, hidden or 8, len(inputs.names), len(outputs.names))
    as_count(count, "With this order and these hidden units, the number of weights", MAX_WEIGHTS)
    if delta is not None and not -10 < as_number(delta, "delta") * sample_time < 0:
        raise ValueError(f"delta must be negative, and above -10 / sample_time, got {delta}.")
    cap = None if gain is None else gain_units(as_number(gain, "gain"), inputs.scale, outputs.scale)
    wishes = Wishes(order, hidden, delta and delta * sample_time, cap)

    data = Segments.cut(inputs.records, outputs.records, _segment_length(outputs.records))
    with fitting(progress) as show:
        (plant, states, proof, _), rate, squares = choose(
            data, wishes, np.random.default_rng(seed), show
        )
        certificate = jax.tree.map(np.asarray, proof.certificate())
    model = _as_driven(
        plant, states[0], certificate, sample_time=sample_time, delta=delta or rate / sample_time,
        gain=gain, input_mean=inputs.mean, input_scale=inputs.scale, output_mean=outputs.mean,
        output_scale=outputs.scale, input_names=inputs.names, output_names=outputs.names,
    )  # fmt: skip
    error, linear, free = (outputs.scale * np.sqrt(part) for part in squares)
    return Fit(with_proof(model), error, linear, free, outputs.scale, outputs.names)
