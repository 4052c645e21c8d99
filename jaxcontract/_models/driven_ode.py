"""`DrivenODE`: a contractive state-space model with inputs and outputs."""

import math
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._batching import over_leading_axes
from .._checks import as_count, as_number, as_positive
from .._constraint import Contraction, NoInteriorError
from .._control_flow import vary_together
from .._nodes.abstract import matrix_of
from .._nodes.contractive import Contractive
from .._project import project
from .._spectral.matrices import scale
from .._spectral.rounding import epsilon
from .activations import AbstractActivation, Tanh, check_activation
from .block import AbstractBlock, check_shapes, norm_bound, rounded_up
from .fixed_steps import FixedSteps
from .neural_ode import NeuralODE
from .scaling import as_array, per_channel, standardised
from .survey import check_parts

_DEFAULT_LEAK = 0.1  # per sample
_DEFAULT_DELTA = -0.02  # of the leak
_COARSEST = 0.01  # the spacing of floats near a signal's mean, over its scale
_TOO_COARSE = (
    "The {0} varies too little beside {0}_mean for float32 to hold it. {1}; or subtract the mean "
    "from the data, or enable jax_enable_x64."
)


class GainReport(NamedTuple):
    """What the weights of a `DrivenODE` prove, in the caller's units.

    Attributes:
        rate: Under one input, two states obey `‖Δx(t)‖ ≤ overshoot · exp(rate · t) ‖Δx(0)‖`.
        overshoot: The condition number of the learnt metric; 1 without one.
        gain: From one state, two input records obey `‖Δy‖₂ ≤ gain · ‖Δu‖₂`, over any length. It is
            infinite unless the rate is negative.
    """

    rate: Float[Array, ""]
    overshoot: Float[Array, ""]
    gain: Float[Array, ""]


class Matrices(NamedTuple):
    """A model as plain `x' = -leak·x + σ(Ax + Uu + b)`, `y = Cx + Du + d`, scaling included."""

    A: Array
    U: Array
    b: Array
    C: Array
    D: Array
    d: Array


class DrivenODE(AbstractBlock):
    """`x' = -leak·x + σ(Ax + Uu(t) + b)`, `y = Cx + Du + d`, with each input sample held.

    `block` is a `NeuralODE` that advances the state by one sample. Inside it, time and state are
    in units of `1/leak`, which keeps the weights near 1 whatever the caller's units; every method
    converts back. With a metric `S`, the block's weight is the admissible `SAS⁻¹`.

    Example:
        >>> model = jc.DrivenODE(1, 1, width=8, sample_time=4.0, key=jax.random.key(0))
        >>> model.simulate(jnp.ones((100, 1))).shape
        (100, 1)
        >>> bool(model.report().rate < 0)
        True
    """

    block: NeuralODE
    input_weight: Float[Array, "width inputs"]
    output_weight: Float[Array, "outputs width"]
    feedthrough: Float[Array, "outputs inputs"]
    output_bias: Float[Array, " outputs"]
    start: Float[Array, " width"]
    log_metric: Float[Array, " width"] | None
    sample_time: float = eqx.field(static=True)
    input_mean: tuple[float, ...] = eqx.field(static=True)
    input_scale: tuple[float, ...] = eqx.field(static=True)
    output_mean: tuple[float, ...] = eqx.field(static=True)
    output_scale: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        width: int = 16,
        sample_time: float = 1.0,
        substeps: int = 1,
        leak: float | None = None,
        delta: float | str | None = "auto",
        activation: AbstractActivation = Tanh(),  # noqa: B008  (immutable)
        metric: bool = False,
        input_mean: ArrayLike = 0.0,
        input_scale: ArrayLike = 1.0,
        output_mean: ArrayLike = 0.0,
        output_scale: ArrayLike = 1.0,
    ):
        """Build a model that is admissible from the start.

        Args:
            in_size: The number of input channels.
            out_size: The number of output channels.
            key: The random key for the weights.
            width: The size of the state.
            sample_time: The time between samples, in the unit that `leak` and `delta` use.
            substeps: The number of Euler steps in one sample.
            leak: The linear decay, which sets the time scale. The default is `0.1 / sample_time`.
            delta: The rate, or `None` for no constraint. The default is `-0.02 · leak`.
            activation: σ.
            metric: Whether to learn a diagonal metric, in which the model contracts.
            input_mean: Subtracted from each input channel. Like the next three, it is not trained.
            input_scale: What each input channel is then divided by.
            output_mean: The level of each output channel.
            output_scale: The size of each output channel.
        """
        in_size, out_size = as_count(in_size, "in_size"), as_count(out_size, "out_size")
        self.sample_time = as_positive(sample_time, "sample_time")
        leak = _DEFAULT_LEAK / self.sample_time if leak is None else as_positive(leak, "leak")
        substeps = as_count(substeps, "substeps")
        if delta is not None:
            delta = _DEFAULT_DELTA if delta == "auto" else as_number(delta, "delta") / leak
            _check_rate(activation, leak, delta * leak, self.sample_time / substeps)
        keys = jax.random.split(key, 4)
        block = NeuralODE(
            width, key=keys[0], delta=delta, activation=activation, leak=1.0,
            t1=leak * self.sample_time, num_steps=substeps,
        )  # fmt: skip
        self.block = eqx.tree_at(lambda b: b.weight, block, _gentle_start(block, keys[1]))
        self.input_weight = jax.random.normal(keys[2], (width, in_size)) / math.sqrt(4 * in_size)
        self.output_weight = jax.random.normal(keys[3], (out_size, width)) / math.sqrt(width)
        self.feedthrough, self.output_bias = jnp.zeros((out_size, in_size)), jnp.zeros(out_size)
        self.start = jnp.zeros(width)
        self.log_metric = jnp.zeros(width) if metric else None
        self.input_mean = per_channel(input_mean, in_size, "input_mean", positive=False)
        self.input_scale = per_channel(input_scale, in_size, "input_scale", positive=True)
        self.output_mean = per_channel(output_mean, out_size, "output_mean", positive=False)
        self.output_scale = per_channel(output_scale, out_size, "output_scale", positive=True)

    def __check_init__(self) -> None:
        as_positive(self.sample_time, "sample_time")
        block, (*stack, outputs, inputs) = self.block, self.feedthrough.shape
        is_euler = isinstance(block, NeuralODE) and type(block.solver) is diffrax.Euler
        if not is_euler or block.leak != 1:
            raise TypeError("A DrivenODE's block must be a NeuralODE with Euler steps and leak=1.")
        width = block.width
        states = dict.fromkeys(["start"] + ["log_metric"] * (self.log_metric is not None), (width,))
        shapes = {"input_weight": (width, inputs), "output_weight": (outputs, width)}
        check_shapes(self, tuple(stack), **shapes, **states, output_bias=(outputs,))
        for side, size in (("input", inputs), ("output", outputs)):
            for name in (f"{side}_mean", f"{side}_scale"):
                per_channel(getattr(self, name), size, name, positive=name.endswith("scale"))

    @property
    def leak(self) -> float:
        """The linear decay, in the caller's units."""
        return self.block.t1 / self.sample_time

    @property
    def initial_state(self) -> Float[Array, " width"]:
        """The learnt state at the first sample."""
        return self.start / self.leak

    @property
    def metric(self) -> Float[Array, " width"]:
        """The diagonal of `S`: `‖S Δx‖` is the distance that contracts."""
        if self.log_metric is None:
            return jnp.ones_like(self.start)
        return jnp.exp(self.log_metric)

    def _constant(self, values: tuple[float, ...]) -> Array:
        return jnp.asarray(values, self.start.dtype)

    def _state_matrix(self) -> Float[Array, "width width"]:
        return scale(matrix_of(self.block.weight), 1 / self.metric, self.metric)

    def _run(self, inputs: Array, state: Array) -> tuple[Array, Array]:
        """One record, in standardised units."""
        block = eqx.tree_at(lambda b: b.weight, self.block, self._state_matrix())
        steps = FixedSteps(block.vector_field, block.solver, block.step, block.num_steps)
        state, drives, _ = vary_together((state, inputs @ self.input_weight.T, block))
        last, states = jax.lax.scan(lambda x, drive: (steps(x, drive)[0], x), state, drives)
        outputs = states @ self.output_weight.T + inputs @ self.feedthrough.T
        return outputs + self.output_bias[None], jnp.concatenate([states, last[None]]) / self.leak

    @eqx.filter_jit
    def _run_each(self, inputs: Array, state: Array) -> tuple[Array, Array]:
        state = jnp.broadcast_to(state, (*inputs.shape[:-2], state.shape[-1]))
        return over_leading_axes(self._run, inputs.ndim - 2)(inputs, state)

    def _is_too_coarse(self, mean: tuple[float, ...], spread: tuple[float, ...], like: Any) -> bool:
        """Whether JAX's floats would round away a signal that sits so far from zero."""
        roundoff = float(jnp.finfo(jnp.result_type(like, self.start, jnp.float32)).eps)
        return bool(np.any(roundoff * np.abs(mean) > _COARSEST * np.array(spread)))

    def _simulate(self, inputs: Any, initial_state: ArrayLike | None) -> tuple[Array, Array]:
        dtype, (width, channels) = self.start.dtype, self.input_weight.shape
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
        return self._run_each(standardised(inputs, *scaling, dtype), state)

    def simulate(
        self,
        inputs: Float[ArrayLike, "*batch samples inputs"],
        initial_state: ArrayLike | None = None,
    ) -> Float[Array, "*batch samples outputs"]:
        """The output record. `y[k]` is read at the time of `u[k]`, which is then held for a sample.

        Args:
            inputs: One record or a batch of them.
            initial_state: One state, or one for each record. By default the learnt one.
        """
        outputs: Any = self._simulate(inputs, initial_state)[0]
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
    ) -> Float[Array, "*batch samples+1 width"]:
        """The state at each sample, and last the one from which a following record would start."""
        return self._simulate(inputs, initial_state)[1]

    def matrices(self) -> Matrices:
        """The plain matrices, in the caller's units."""
        mean, spread = self._constant(self.input_mean), self._constant(self.input_scale)
        size = self._constant(self.output_scale)
        into, through = self.input_weight / spread[None], scale(self.feedthrough, size, 1 / spread)
        return Matrices(
            A=self._state_matrix() * self.leak,
            U=into,
            b=self.block.bias - into @ mean,
            C=size[:, None] * self.output_weight * self.leak,
            D=through,
            d=size * self.output_bias + self._constant(self.output_mean) - through @ mean,
        )

    @eqx.filter_jit
    def report(self) -> GainReport:
        """The rate, overshoot and gain that the weights prove as they are."""
        check_parts(self)
        rate, metric, plain = self.block.proved_rate(), self.metric, self.matrices()
        # In the metric, a step takes ‖Δx‖ to at most ρ‖Δx‖ + h‖SU‖‖Δu‖. Summing the geometric
        # series over substeps and samples gives the ℓ₂ gain h‖SU‖ / (1 - ρ) from input to state.
        h = self.block.step
        decay = -jnp.expm1(rate * h) * (1 - 8 * epsilon(rate))
        into = norm_bound(metric[:, None] * plain.U)
        out = norm_bound(plain.C / metric[None]) / self.leak
        gain = rounded_up(out * into * h / decay + norm_bound(plain.D))
        overshoot = jnp.max(metric) / jnp.min(metric)
        overshoot = overshoot if self.log_metric is None else rounded_up(overshoot)
        rate = rate * self.leak * (1 + 2 * epsilon(rate) * jnp.sign(rate))
        return GainReport(rate, overshoot, jnp.where(decay > 0, gain, jnp.inf))

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        """`simulate`."""
        return self.simulate(x)

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return self.report().gain


def _check_rate(activation: AbstractActivation, leak: float, delta: float, step: float) -> None:
    """In the caller's units, which the block's own check does not know."""
    check_activation(activation)
    try:
        Contraction(min_slope=activation.min_slope, euler_step=step, delta=delta, leak=leak)
    except NoInteriorError as error:
        remedy = "Raise delta, or bring leak · sample_time / substeps closer to 1."
        raise NoInteriorError(error.fact, remedy) from None


def _gentle_start(block: NeuralODE, key: PRNGKeyArray) -> Contractive | Array:
    """A small random weight: the centre of a large ball would forget within a sample or two."""
    width = len(block.bias)
    matrix = 0.5 * jax.random.orthogonal(key, width)
    if not isinstance(block.weight, Contractive):
        return matrix
    nearest = project(matrix, block.weight.constraint)
    return Contractive(nearest.matrix, nearest.certificate, block.weight.constraint)
