"""`DrivenODE`: a contractive state-space model with inputs and outputs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._batching import over_leading_axes
from .._checks import as_count, as_number, as_positive, check_precision
from .._control_flow import vary_together
from .._networks.bounds import GainReport, report_on
from .._networks.constraint import MLPContraction
from .._networks.system import System, Units
from .._nodes.abstract import Options
from .._nodes.network import ContractiveNetwork, parts_of
from .._spectral.rounding import epsilon
from .._verify import Verdict
from .activations import AbstractActivation, Tanh
from .block import AbstractBlock, check_shapes, one_matrix
from .fixed_steps import between_steps, steps_to_reach, times_for_steps
from .mlp_field import MLPField, proved_start
from .operating_point import estimated_state, linearized
from .scaling import as_array, per_channel, standardised
from .survey import check_parts

_DEFAULT_LEAK = 0.1  # per sample
_DEFAULT_DELTA = -0.02  # of the leak
_FASTEST_START = 8.0  # the highest frequency of the modes at the start, in leaks
_LEAST_GAIN = 1e-6  # in units of the signals' scales
_ON_TIME = 0.01  # of a sample: a stamp that is this late still counts for it
_COARSEST = 0.01  # the spacing of floats near a signal's mean, over its scale
_TOO_COARSE = (
    "The {0} varies too little beside {0}_mean for float32 to hold it. {1}; or subtract the mean "
    "from the data, or enable jax_enable_x64."
)


class Matrices(NamedTuple):
    """A model as plain matrices, scaling included. `J` is strictly lower triangular."""

    F: Array
    G: Array
    B: Array
    c: Array
    H: Array
    J: Array
    U: Array
    b: Array
    C: Array
    E: Array
    D: Array
    d: Array


def gain_units(gain: float, input_scale: Any, output_scale: Any, substeps: int = 1) -> Units:
    """The factors on standardised signals under which this gain becomes 1."""
    unit = max(input_scale)
    if gain < (least := _LEAST_GAIN * max(output_scale) / unit):
        raise ValueError(f"gain={gain:g} is unreachable. At these scales the least is {least:g}.")
    # Substep by substep, each sample counts as an input that many times.
    factor = math.sqrt(substeps) / (gain * unit)
    inputs = tuple(float(scale / unit) for scale in input_scale)
    return Units(inputs, tuple(float(scale * factor) for scale in output_scale))


class DrivenODE(AbstractBlock):
    """`x' = Fx + Gz + Bu + c` and `y = Cx + Ez + Du + d`, with `z = σ(Hx + Jz + Uu + b)`.

    Each input sample is held while `field`, an `MLPField`, takes `substeps` Euler steps. Inside it,
    time and state are in units of `1/leak`, which keeps the weights near 1 whatever the caller's
    units; every method converts back.

    Example:
        >>> model = jc.DrivenODE(1, 1, width=8, sample_time=4.0, key=jax.random.key(0))
        >>> model.simulate(jnp.ones((100, 1))).shape
        (100, 1)
        >>> bool(model.report().rate < 0)
        True
    """

    field: MLPField
    output_bias: Float[Array, " outputs"]
    start: Float[Array, " width"]
    substeps: int = eqx.field(static=True)
    gain: float | None = eqx.field(static=True)
    sample_time: float = eqx.field(static=True)
    input_mean: tuple[float, ...] = eqx.field(static=True)
    input_scale: tuple[float, ...] = eqx.field(static=True)
    output_mean: tuple[float, ...] = eqx.field(static=True)
    output_scale: tuple[float, ...] = eqx.field(static=True)
    input_names: tuple[str, ...] = eqx.field(static=True, default=())
    output_names: tuple[str, ...] = eqx.field(static=True, default=())

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        width: int = 16,
        hidden: int = 16,
        depth: int = 1,
        sample_time: float = 1.0,
        substeps: int = 1,
        leak: float | None = None,
        delta: float | str | None = "auto",
        activation: AbstractActivation = Tanh(),  # noqa: B008  (immutable)
        metric: bool = True,
        gain: float | None = None,
        input_mean: ArrayLike = 0.0,
        input_scale: ArrayLike = 1.0,
        output_mean: ArrayLike = 0.0,
        output_scale: ArrayLike = 1.0,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
    ):
        """Build a model that is admissible from the start.

        Args:
            in_size: The number of input channels.
            out_size: The number of output channels.
            key: The random key for the weights.
            width: The size of the state.
            hidden: The number of units in each hidden layer.
            depth: The number of hidden layers.
            sample_time: The time between samples, in the unit that `leak` and `delta` use.
            substeps: The number of Euler steps in one sample.
            leak: The decay at the start, which sets the time scale. By default `0.1 / sample_time`.
            delta: The rate, or `None` for no constraint. The default is `-0.02 · leak`.
            activation: σ.
            metric: Whether to learn the metric, with an overshoot of up to 100, or stay Euclidean.
            gain: A bound on `‖Δy‖₂ / ‖Δu‖₂`, in the caller's units, which training keeps.
            input_mean: Subtracted from each input channel. Like the next three, it is not trained.
            input_scale: What each input channel is then divided by.
            output_mean: The level of each output channel.
            output_scale: The size of each output channel.
            input_names: The columns that `jaxcontract predict` reads.
            output_names: The columns that it writes.
        """
        in_size, out_size = as_count(in_size, "in_size"), as_count(out_size, "out_size")
        self.sample_time = as_positive(sample_time, "sample_time")
        leak = _DEFAULT_LEAK / self.sample_time if leak is None else as_positive(leak, "leak")
        self.substeps = as_count(substeps, "substeps")
        self.gain = None if gain is None else as_number(gain, "gain")
        step = leak * self.sample_time / self.substeps
        if delta is not None:
            delta = _DEFAULT_DELTA if delta == "auto" else as_number(delta, "delta") / leak
            # For an error in the caller's units.
            MLPContraction(euler_step=step / leak, delta=delta * leak)
        self.input_mean = per_channel(input_mean, in_size, "input_mean", positive=False)
        self.input_scale = per_channel(input_scale, in_size, "input_scale", positive=True)
        self.output_mean = per_channel(output_mean, out_size, "output_mean", positive=False)
        self.output_scale = per_channel(output_scale, out_size, "output_scale", positive=True)
        self.input_names, self.output_names = tuple(input_names), tuple(output_names)
        self.output_bias, self.start = jnp.zeros(out_size), jnp.zeros(as_count(width, "width"))
        field_key, start_key = jax.random.split(key)
        field = MLPField(
            width, width=as_count(hidden, "hidden"), depth=depth, in_size=in_size, delta=delta,
            euler_step=step, activation=activation, max_overshoot=100 if metric else 1,
            key=field_key,
        )  # fmt: skip
        network = _resonant_start(field, out_size, start_key)
        if (cap := self._cap(delta)) is not None:
            network = _under_the_cap(network, cap)
        self.field = eqx.tree_at(lambda field: field.network, field, network)

    def __check_init__(self) -> None:
        as_positive(self.sample_time, "sample_time"), as_count(self.substeps, "substeps")
        field = self.field
        is_euler = isinstance(field, MLPField) and field.euler_step and field.method == "euler"
        if not is_euler or field.goal is not None or not field.weights.has_output:
            raise TypeError(
                "A DrivenODE's field must take Euler steps, and have outputs and no goal."
            )
        *stack, outputs, _ = field.weights.output.shape
        check_shapes(self, tuple(stack), start=(field.size,), output_bias=(outputs,))
        for side, size in (("input", field.in_size), ("output", outputs)):
            for name in (f"{side}_mean", f"{side}_scale"):
                per_channel(getattr(self, name), size, name, positive=name.endswith("scale"))
            names = getattr(self, f"{side}_names")
            if len(names) not in (0, size) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"{side}_names must be {size} strings, got {names}.")
        if getattr(field.network, "cap", None) != self._cap(field.delta):
            raise ValueError(f"This field was not built to keep gain={self.gain} in these units.")

    def _cap(self, delta: float | None) -> Units | None:
        if self.gain is None:
            return None
        if delta is None or delta > 0:
            raise ValueError("No gain is reachable unless the model contracts: set delta <= 0.")
        return gain_units(self.gain, self.input_scale, self.output_scale, self.substeps)

    @property
    def leak(self) -> float:
        """The unit of rates inside the model, in the caller's units."""
        return (self.field.euler_step or 0) * self.substeps / self.sample_time

    def _as_it_runs(self, verdict: Verdict) -> Verdict:
        lower = math.nextafter(verdict.lower * self.leak, -math.inf)
        upper = math.nextafter(verdict.upper * self.leak, math.inf)
        return dataclasses.replace(verdict, lower=lower, upper=upper)

    @property
    def initial_state(self) -> Float[Array, " width"]:
        """The learnt state at the first sample."""
        return self.start / self.leak

    @property
    def metric(self) -> Float[Array, "width width"]:
        """The `S` that training found: `‖S Δx‖` is the distance that contracts."""
        own = parts_of(self.field.network)[1]
        return jnp.eye(len(self.start), dtype=self.start.dtype) if own is None else own.metric

    def _run(self, inputs: Array, state: Array) -> tuple[Array, Array]:
        """One record, in standardised units."""
        state, inputs, field = vary_together((state, inputs, self.field))
        steps = field.fixed_steps(self.substeps)
        last, states = jax.lax.scan(lambda x, u: (steps(x, u)[0], x), state, inputs)
        joined = jnp.concatenate([states, inputs], axis=1)
        joined = jnp.concatenate([joined, jax.vmap(field.hidden)(joined)], axis=1)
        outputs = joined @ field.weights.output.T + self.output_bias[None]
        return outputs, jnp.concatenate([states, last[None]]) / self.leak

    @eqx.filter_jit
    def _run_each(self, inputs: Array, state: Array) -> tuple[Array, Array]:
        state = jnp.broadcast_to(state, (*inputs.shape[:-2], state.shape[-1]))
        return over_leading_axes(self._run, inputs.ndim - 2)(inputs, state)

    def _is_too_coarse(self, mean: tuple[float, ...], spread: tuple[float, ...], like: Any) -> bool:
        """Whether JAX's floats would round away a signal that sits so far from zero."""
        roundoff = float(jnp.finfo(jnp.result_type(like, self.start, jnp.float32)).eps)
        return bool(np.any(roundoff * np.abs(mean) > _COARSEST * np.array(spread)))

    def _positions(self, ts: ArrayLike, length: int) -> np.ndarray:
        """Time stamps, counted in samples from the first."""
        if len(times := times_for_steps(ts)) != length:
            raise ValueError(f"ts has {len(times)} times, but there are {length} samples.")
        return (times - times[0]) / self.sample_time

    def _simulate(self, inputs: Any, initial_state: Any, ts: Any) -> tuple[Array, Array]:
        dtype, width, channels = self.start.dtype, self.field.size, self.field.in_size
        inputs, state = as_array(inputs), self.start
        if initial_state is not None:
            state = jnp.asarray(initial_state, dtype) * self.leak
        if inputs.ndim < 2 or inputs.shape[-1] != channels:
            raise ValueError(
                f"inputs must have shape (samples, {channels}) or (batch, samples, {channels}), "
                f"got {inputs.shape}. For one channel, pass u[:, None]."
            )
        if state.shape not in ((width,), (*inputs.shape[:-2], width)):
            raise ValueError(
                f"initial_state must have shape ({width},), or one row for each record."
            )
        scaling = self.input_mean, self.input_scale
        if isinstance(inputs, jax.Array) and self._is_too_coarse(*scaling, inputs):
            raise ValueError(_TOO_COARSE.format("input", "Pass NumPy float64, outside jit"))
        inputs = standardised(inputs, *scaling, dtype)
        if ts is None:
            return self._run_each(inputs, state)
        positions = self._positions(ts, inputs.shape[-2])
        grid = np.arange(steps_to_reach(positions) + 1)
        held = np.searchsorted(positions, grid + _ON_TIME, side="right") - 1
        at_stamps = over_leading_axes(
            lambda values: between_steps(values, jnp.asarray(positions, dtype)), inputs.ndim - 2
        )
        outputs, states = self._run_each(inputs[..., held, :], state)
        return at_stamps(outputs), at_stamps(states)

    def simulate(
        self,
        inputs: Float[ArrayLike, "*batch samples inputs"],
        initial_state: ArrayLike | None = None,
        *,
        ts: Float[ArrayLike, " samples"] | None = None,
    ) -> Float[Array, "*batch samples outputs"]:
        """The output record. `y[k]` is read at the time of `u[k]`, which is then held for a sample.

        Args:
            inputs: One record or a batch of them.
            initial_state: One state, or one for each record. By default the learnt one.
            ts: The samples' own times. The model still steps by `sample_time`, on the latest input,
                and its outputs are interpolated at these times.
        """
        outputs: Any = self._simulate(inputs, initial_state, ts)[0]
        scaling, dtype = (self.output_mean, self.output_scale), jnp.result_type(outputs, "float32")
        if self._is_too_coarse(*scaling, outputs):
            if isinstance(outputs, jax.core.Tracer):
                raise ValueError(_TOO_COARSE.format("output", "Outside jit it is NumPy float64"))
            outputs, dtype = np.asarray(outputs), np.dtype(np.float64)
        mean, spread = (np.array(values, dtype, ndmin=outputs.ndim) for values in scaling)
        return outputs * spread + mean

    def states(
        self,
        inputs: Float[ArrayLike, "*batch samples inputs"],
        initial_state: ArrayLike | None = None,
        *,
        ts: Float[ArrayLike, " samples"] | None = None,
    ) -> Float[Array, "*batch samples+1 width"]:
        """The state at each sample and, without `ts`, the one from which a next record starts."""
        return self._simulate(inputs, initial_state, ts)[1]

    def estimate_state(
        self,
        inputs: Float[ArrayLike, "samples inputs"],
        outputs: Float[ArrayLike, "samples outputs"],
    ) -> Float[Array, " width"]:
        """The initial state that best explains a record's first samples, on the host."""
        return jnp.asarray(estimated_state(self, inputs, outputs), self.start.dtype)

    def linearize(self, u: ArrayLike | None = None) -> "scipy.signal.StateSpace":
        """The discrete model of small changes, at rest under `u`, or under `input_mean`."""
        return linearized(self, self.input_mean if u is None else u)

    def matrices(self) -> Matrices:
        """The plain matrices, in the caller's units."""
        field, constant = self.field, lambda values: jnp.asarray(values, self.start.dtype)
        system = System.of(field.weights, 0, jnp).in_units(self._units, jnp)
        levels = constant(self.output_scale) * self.output_bias + constant(self.output_mean)
        biases: Any = field.offset, jnp.concatenate(field.biases), levels
        parts = []
        for rows, bias in zip(system, biases, strict=True):
            x, z, u = jnp.split(rows, [system.size, system.closed_size], axis=1)
            parts += [x * self.leak, z, u, bias - u @ constant(self.input_mean)]
        return Matrices(*parts)

    @property
    def _units(self) -> Units:
        return Units(self.input_scale, self.output_scale)

    @eqx.filter_jit
    def report(self) -> GainReport:
        """The best rate and gain that the weights prove as they are, by a search on the host."""
        check_parts(self)
        weights, own = parts_of(self.field.network)
        check_precision(one_matrix(weights.linear), "The model's weight")
        report = report_on(weights, own, self.field.constraint, self._units, self.substeps)
        rate = report.rate * self.leak
        return report._replace(rate=rate * (1 + 2 * epsilon(rate) * jnp.sign(rate)))

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        """`simulate`."""
        return self.simulate(x)

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return self.report().gain


def _resonant_start(field: MLPField, out_size: int, key: PRNGKeyArray) -> Any:
    """A bank of damped modes over a range of frequencies, for training to tune."""
    size, h, keys = field.size, field.euler_step or 0.0, jax.random.split(key, 3)
    growth = min(float(field.constraint.growth(np.float64)), 0)
    radius = min(math.exp(-h), 1 + h * growth)
    angles = min(_FASTEST_START * h, 2) * np.linspace(0, 1, (size + 1) // 2 + 1)[:-1] ** 2
    modes = [radius * scipy.linalg.expm([[0, angle], [-angle, 0]]) for angle in angles]
    step = scipy.linalg.block_diag(*modes[::-1])[:size, :size]
    into = jax.random.normal(keys[0], (size, field.in_size)) / math.sqrt(field.in_size)
    linear = jnp.concatenate([jnp.asarray((step - np.eye(size)) / h, into.dtype), into], axis=1)
    room = (1 - radius**2) / h + growth
    weights, proof = proved_start(linear, room, field.weights.widths, keys[1])
    output = jax.random.normal(keys[2], (out_size, size)) / size
    output = jnp.pad(output, ((0, 0), (0, field.in_size + weights.widths[-1])))
    weights = dataclasses.replace(weights, output=output)
    return weights if field.delta is None else ContractiveNetwork(weights, proof, field.constraint)


def _under_the_cap(network: ContractiveNetwork, cap: Units) -> ContractiveNetwork:
    """Shrink the output to half the gain that is allowed, and find a certificate for that."""
    weights = network.weights
    gain = report_on(weights, None, network.constraint, cap).gain
    weights = dataclasses.replace(weights, output=weights.output * jnp.minimum(0.5 / gain, 1))
    return dataclasses.replace(network, weights=weights, cap=cap).project(Options("full", None))
