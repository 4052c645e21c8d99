"""`MLPField`: a contractive MLP vector field for diffrax."""

import dataclasses
import itertools
import math
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._batching import over_leading_axes
from .._checks import as_count, as_number, check_precision
from .._control_flow import error_if
from .._networks.bounds import GainReport, report_on
from .._networks.constraint import MLPContraction
from .._networks.inequality import Certificate
from .._networks.system import MAX_UNITS, Units, Weights, check_weights
from .._nodes.network import ContractiveNetwork, parts_of
from .._verify import Verdict
from .activations import AbstractActivation, Tanh, check_activation
from .adaptive_steps import DEFAULT_TOLERANCE, controlled
from .block import AbstractPart, one_matrix, rounded_up
from .couplings import Couplings
from .fixed_steps import (
    MAX_STEPS,
    SOLVERS,
    FixedSteps,
    between_steps,
    known_times,
    steps_to_reach,
    times_for_steps,
)
from .scaling import per_channel
from .survey import check_parts

_START_DECAY = 0.5
_START_SHARE = 0.2  # of the linear term's room, for each end of the MLP


def proved_start(
    linear: Array, room: float, widths: tuple[int, ...], key: PRNGKeyArray
) -> tuple[Weights, Certificate]:
    """Orthogonal layers, the last so small that it fits in the `room` that `linear` leaves."""
    (size, wide), keys = linear.shape, jax.random.split(key, len(widths) + 1)
    shapes = itertools.pairwise((wide, *widths, size))
    first, *deeper, last = (
        jax.random.orthogonal(key, rows, m=cols)
        for key, (cols, rows) in zip(keys, shapes, strict=True)
    )
    stretch, share = max(widths[0] / wide, 1) ** 0.5, _START_SHARE * room**0.5
    scales = share / stretch / 2.0 ** np.arange(len(widths))
    weights = Weights((stretch * first, *deeper, float(share * scales[-1]) * last), linear)
    scales = jnp.asarray(np.repeat(scales, widths), linear.dtype)
    return weights, Certificate(jnp.eye(size), scales, jnp.asarray(room, linear.dtype))


def _levels(size: int, goal: Any, mean: Any, scale: Any) -> list:
    if goal is not None and mean is not None:
        raise ValueError("The goal is the centre of the state, so give no mean with it.")
    named = {"goal": goal, "mean": mean, "scale": scale}.items()
    return [x if x is None else per_channel(x, size, name, name == "scale") for name, x in named]


class MLPField(AbstractPart):
    """The field `x' = Fx + Bu + MLP(x, u)`, kept contractive in a learnt metric.

    Call it as `field(t, x, u)`, which is what `diffrax.ODETerm` does with `args=u`. The input is an
    array, or a diffrax path such as `LinearInterpolation`.

    Example:
        >>> field = jc.MLPField(2, delta=-0.1, euler_step=None, goal=0.0, key=jax.random.key(0))
        >>> field.trajectory(jnp.ones(2), jnp.linspace(0, 5, 6)).shape
        (6, 2)
        >>> bool(field.report().rate <= -0.1)
        True
    """

    network: ContractiveNetwork | Weights
    biases: tuple[Float[Array, " width"], ...]
    offset: Float[Array, " n"] | None  # the last layer's bias, unless a goal fixes it
    couplings: Couplings | None
    activation: AbstractActivation = eqx.field(static=True)
    euler_step: float | None = eqx.field(static=True)
    method: str = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)
    max_overshoot: float = eqx.field(static=True)
    goal: tuple[float, ...] | None = eqx.field(static=True)
    mean: tuple[float, ...] | None = eqx.field(static=True, default=None)
    scale: tuple[float, ...] | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        size: int,
        *,
        key: PRNGKeyArray,
        euler_step: float | None,
        width: int = 32,
        depth: int = 2,
        delta: float | None = -0.02,
        in_size: int = 0,
        activation: AbstractActivation = Tanh(),  # noqa: B008  (immutable)
        max_overshoot: float = 100.0,
        goal: ArrayLike | None = None,
        couplings: int = 0,
        method: str = "euler",
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ):
        """Start as a plain decay, with a small MLP.

        Args:
            size: The size of the state.
            key: The random key for the weights.
            euler_step: `h` if fixed steps will integrate it, `None` for the exact flow.
            width: The number of units in each hidden layer.
            depth: The number of hidden layers.
            delta: The rate in `‖Δx(t)‖ ≤ overshoot · exp(δt) ‖Δx(0)‖`, or `None` for no constraint.
            in_size: The size of the input `u`.
            activation: What follows each hidden layer.
            max_overshoot: The cap on the metric's condition number. 1 is the Euclidean norm.
            goal: The state at which the field is exactly zero, when the input is.
            couplings: The number of layers in a learnt change of coordinates, for the exact flow
                only. Their Lipschitz bounds multiply the overshoot, beyond `max_overshoot`.
            method: `"euler"`, `"heun"` or `"rk4"`: the steps of size `h` that will run.
            mean: The level of each state, if there is no goal. For the exact flow only.
            scale: The size of each state, likewise. The largest over the smallest multiplies the
                overshoot, which is in the caller's units.
        """
        size, wide = (
            as_count(size, "size", MAX_UNITS),
            size + (in_size and as_count(in_size, "in_size")),
        )
        widths = (as_count(width, "width", MAX_UNITS),) * as_count(
            depth, "depth", MAX_UNITS // width
        )
        self.activation, self.method = activation, method
        self.euler_step = None if euler_step is None else as_number(euler_step, "euler_step")
        self.delta = None if delta is None else as_number(delta, "delta")
        self.max_overshoot = as_number(max_overshoot, "max_overshoot")
        self.goal, self.mean, self.scale = _levels(size, goal, mean, scale)
        network_key, bias_key, couplings_key = jax.random.split(key, 3)
        growth, h = min(float(self.constraint.growth(np.float64)), 0), self.euler_step or 0
        decay = min(max(_START_DECAY, -growth), 1 / h if h else math.inf)
        room = decay * (2 - h * decay) + growth
        weights, proof = proved_start(-decay * jnp.eye(size, wide), room, widths, network_key)
        self.network = (
            weights if delta is None else ContractiveNetwork(weights, proof, self.constraint)
        )
        self.biases = tuple(0.3 * jax.random.normal(bias_key, (depth, width)))
        self.offset = jnp.zeros(size) if goal is None else None
        count = couplings and as_count(couplings, "couplings", 1000)
        self.couplings = Couplings.identity(size, count, couplings_key) if count else None

    def __check_init__(self) -> None:
        check_weights(weights := self.weights)
        stack, size = weights.layers[0].shape[:-2], self.size
        if not weights.has_linear or weights.linear.shape[-1] != size + self.in_size:
            raise ValueError("An MLPField needs a linear term, on its state and its input.")
        found = [np.shape(bias) for bias in (*self.biases, self.offset) if bias is not None]
        needed = [(*stack, rows) for rows in weights.widths + (size,) * (self.goal is None)]
        if found != needed:
            raise ValueError(f"MLPField's biases have shapes {found}, but need {needed}.")
        _levels(size, self.goal, self.mean, self.scale)
        if (self.mean or self.scale) and self.euler_step is not None:
            raise ValueError("mean and scale need euler_step=None. Or scale the data instead.")
        if self.couplings is not None and (size < 2 or self.couplings.inner.shape[-1] != size):
            raise ValueError("couplings need a state of at least 2 entries, and must fit it.")
        if self.couplings is not None and self.constraint.euler_step is not None:
            raise ValueError(
                "couplings need euler_step=None: a fixed step is no longer one after a change of "
                "coordinates, so its proof would not hold."
            )

    @property
    def weights(self) -> Weights:
        """`layers`, of which the first takes `[x; u]`, and `linear`, which is `[F B]`."""
        return parts_of(self.network)[0]

    @property
    def size(self) -> int:
        """The size of the state."""
        return self.weights.size

    @property
    def in_size(self) -> int:
        """The size of the input."""
        return self.weights.in_size

    @property
    def constraint(self) -> MLPContraction:
        """What follows from its activation and its steps."""
        check_activation(self.activation)
        return MLPContraction(
            euler_step=self.euler_step, delta=self.delta or 0.0, max_overshoot=self.max_overshoot,
            min_slope=self.activation.min_slope, method=self.method,
        )  # fmt: skip

    @property
    def is_exact_flow(self) -> bool:
        return self.euler_step is None

    def nodes(self) -> dict:
        if self.delta is None or not isinstance(self.network, ContractiveNetwork):
            return {"network": None}
        return {"network": dataclasses.replace(self.network, constraint=self.constraint)}

    def hidden(self, joined: Array) -> Float[Array, " width"]:
        """The last hidden layer, from `[x; u]`."""
        for layer, bias in zip(self.weights.layers[:-1], self.biases, strict=True):
            joined = self.activation(joined @ one_matrix(layer).T + bias)
            joined = joined if self.goal is None else joined - self.activation(bias)
        return joined

    def _input(self, t: Any, u: Any, dtype: Any) -> Float[Array, " in_size"]:
        u = u.evaluate(t) if isinstance(u, diffrax.AbstractPath) else u
        u = jnp.zeros(0, dtype) if u is None else jnp.atleast_1d(jnp.asarray(u, dtype))
        if u.shape != (self.in_size,):
            raise ValueError(
                f"The field has in_size={self.in_size}, but was given {u.size} inputs. Pass them "
                "as diffeqsolve's args: an array, or a diffrax interpolation."
            )
        return u

    def _inner_rate(self, t: Any, y: Array, u: Any) -> Array:
        """In the coordinates in which it contracts."""
        joined = jnp.concatenate([y, self._input(t, u, y.dtype)])
        rate = joined @ self.weights.linear.T + self.hidden(joined) @ self.weights.layers[-1].T
        return rate if self.offset is None else rate + self.offset

    def _state(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        if x.shape != (self.size,):
            raise ValueError(
                f"The field takes one state of shape ({self.size},), got {x.shape}. For a batch, "
                "use jax.vmap."
            )
        return x.astype(jnp.result_type(x, self.weights.dtype))

    def _to_inner(self, x: Array) -> Array:
        if centre := self.goal or self.mean:
            x = x - jnp.asarray(centre, x.dtype)
        x = x if self.scale is None else x / jnp.asarray(self.scale, x.dtype)
        return x if self.couplings is None else self.couplings.forward(x)

    def _from_inner(self, y: Array) -> Array:
        y = y if self.couplings is None else self.couplings.inverse(y)
        y = y if self.scale is None else y * jnp.asarray(self.scale, y.dtype)
        centre = self.goal or self.mean
        return y + jnp.asarray(centre, y.dtype) if centre else y

    def __call__(self, t: Any, x: Float[ArrayLike, " n"], u: Any = None) -> Float[Array, " n"]:
        """The rate of the state."""
        x = self._state(x)
        y = self._to_inner(x)
        rate = jax.jvp(self._from_inner, (y,), (self._inner_rate(t, y, u),))[1]
        if self.goal is None:
            return rate
        # A compiler may round the two sides of σ(0 + b) - σ(b) differently.
        is_at_rest = (
            jnp.all(x == jnp.asarray(self.goal, x.dtype)) & ~self._input(t, u, x.dtype).any()
        )
        return rate - jax.lax.stop_gradient(jnp.where(is_at_rest, rate, 0))

    def fixed_steps(self, count: int, start: Any = 0.0) -> FixedSteps:
        """The steps that it is proved for."""
        return FixedSteps(self, SOLVERS[self.method], self.euler_step or 0.0, count, start)

    @eqx.filter_jit
    def _stepped(self, x: Array, start: Array, positions: Array, u: Any, count: int) -> Array:
        steps = self.fixed_steps(count, start)
        states = jnp.concatenate([x[None], steps(x, u)[1]])
        return between_steps(states, positions, (self.delta or 0) * steps.step)

    @eqx.filter_jit
    def _solved(self, x: Array, start: Array, times: Array, u: Any) -> Array:
        times = error_if(times, ~jnp.all(jnp.diff(times) >= 0), "ts must increase.")
        # The linear term, with the units all off and all on, shows how stiff the field is.
        linear, layers = self.weights.linear, self.weights.layers
        rates = jnp.concatenate([linear, linear + jnp.linalg.multi_dot(layers[::-1])])
        solver, controller = controlled(diffrax.Tsit5(), DEFAULT_TOLERANCE, rates, 0)
        term = diffrax.ODETerm(lambda t, y, args: args[0]._inner_rate(args[1] + t, y, args[2]))
        ys = diffrax.diffeqsolve(
            term, solver, times[0], times[-1], None, self._to_inner(x), (self, start, u),
            saveat=diffrax.SaveAt(ts=times), stepsize_controller=controller, max_steps=MAX_STEPS,
        ).ys  # fmt: skip
        return jax.vmap(self._from_inner)(ys)

    def trajectory(
        self, x: Float[ArrayLike, " n"], ts: Float[ArrayLike, " k"], u: Any = None
    ) -> Float[Array, "k n"]:
        """The states at increasing times `ts`, from `x` at `ts[0]`.

        With an `euler_step` it takes the steps that are proved, and `ts` cannot be traced.
        Otherwise it solves to a tolerance of 1e-5.
        """
        x, known = self._state(x), known_times(ts)
        times: Any = jnp.asarray(ts) if known is None else known
        start, elapsed = (jnp.asarray(part, x.dtype) for part in (times[0], times - times[0]))
        if self.euler_step is None:
            return self._solved(x, start, elapsed, u)
        positions = (times_for_steps(ts) - times[0]) / self.euler_step
        return self._stepped(
            x, start, jnp.asarray(positions, x.dtype), u, steps_to_reach(positions)
        )

    def distortion(self) -> tuple[Array, Array]:
        """Bounds on how much a distance stretches into its own coordinates, and out of them."""
        one, scale = jnp.ones((), self.weights.dtype), self.scale or (1.0,)
        if self.couplings is None and self.scale is None:
            return one, one
        stretch = one if self.couplings is None else self.couplings.lipschitz()
        return rounded_up(stretch / min(scale)), rounded_up(stretch * max(scale))

    def _as_it_runs(self, verdict: Verdict) -> Verdict:
        stretch = over_leading_axes(
            lambda field: math.prod(field.distortion()), self.weights.linear.ndim - 2
        )
        return dataclasses.replace(
            verdict, overshoot=verdict.overshoot * float(np.max(stretch(self)))
        )

    @eqx.filter_jit
    def report(self) -> GainReport:
        """The best rate and gain that the weights prove as they are, by a search on the host.

        The gain is from `u` to `x`, for the exact flow or for Euler's steps.
        """
        check_parts(self)
        weights, own = parts_of(self.network)
        check_precision(one_matrix(weights.linear), "The field's weight")
        columns = self.size + self.in_size + weights.widths[-1]
        weights = dataclasses.replace(
            weights, output=jnp.eye(self.size, columns, dtype=weights.dtype)
        )
        units = Units((1.0,) * self.in_size, (1.0,) * self.size)
        rate, overshoot, gain = report_on(weights, own, self.constraint, units)
        if self.couplings is None and self.scale is None:
            return GainReport(rate, overshoot, gain)
        into, out = self.distortion()
        return GainReport(rate, rounded_up(overshoot * into * out), rounded_up(gain * out))
