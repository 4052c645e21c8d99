"""`NeuralODE`: the block `x' = -leak·x + σ(Ax + b)`."""

import math
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import optimistix as optx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._balls import CertifiedBalls
from .._checks import as_count, as_number, as_positive, check_precision, check_square
from .._constraint import Contraction, NoInteriorError, balls_of
from .._control_flow import error_if
from .._log_norm import least_growth
from .._nodes.abstract import matrix_of
from .._nodes.contractive import Contractive
from .._runge_kutta import method_rate
from .._spectral.matrices import add_diagonal, norm
from .._spectral.rounding import epsilon, rounding, tiny
from .._status import Status, proof_status, raise_on_failure
from .activations import AbstractActivation, SmoothLeakyReLU, check_activation
from .adaptive_steps import DEFAULT_TOLERANCE, MAX_ADAPTIVE_STEPS, controlled
from .block import AbstractBlock, check_shapes, exp_bound, norm_bound, one_matrix
from .fixed_steps import (
    MAX_DIFFRAX_STEPS,
    MAX_STEPS,
    METHODS,
    FieldError,
    FixedSteps,
    UnitSteps,
    between_steps,
    known_times,
    steps_to_reach,
)

_START_CERTIFICATE = 1.3  # t·h. A small ball would keep the flow almost linear.
_START_FILL = 0.9  # of the ball's radius


@jax.jit
def inside_a_large_ball(
    rotation: Array, balls: CertifiedBalls, step: float
) -> tuple[Array, Array, Status]:
    least = jnp.where(balls.max_growth < 0, -balls.max_growth / (balls.alpha**2 * balls.m), 0)
    t = jnp.maximum(_START_CERTIFICATE / step, 2 * least)
    t = jnp.where(balls.h > 0, jnp.minimum(t, balls.widest_certificate(rotation)), t)
    matrix = add_diagonal(_START_FILL * balls.radius(t) * rotation, -balls.centre_slope * t)
    t = jnp.full(len(matrix), t)
    # The fill leaves room for rounding, so this only asks whether the dtype can hold the ball.
    return matrix, t, proof_status(balls.proves(matrix, t, margins=0.0))


def check_steps_and_leak(block: Any, max_steps: int) -> None:
    check_activation(block.activation)
    as_positive(block.t1, "t1"), as_count(block.num_steps, "num_steps", max_steps)
    if as_number(block.leak, "leak") < 0:
        raise ValueError(f"leak must not be negative, got {block.leak}.")


def constraint_of(block: Any, step: float | None, method: str) -> Contraction:
    """What a block with an activation, a leak and a `delta` needs of its weight."""
    slope = block.activation.min_slope
    try:
        return Contraction(
            min_slope=slope, euler_step=step, delta=block.delta, leak=block.leak, method=method
        )
    except NoInteriorError as error:
        remedy = "Raise delta, leak or num_steps, or use an activation with a larger min_slope."
        raise NoInteriorError(error.fact, remedy) from None


def _initial_weight(
    width: int, constraint: Contraction, step: float, key: PRNGKeyArray
) -> Contractive:
    """A random rotation about the centre of a large ball."""
    rotation = jax.random.orthogonal(key, width)
    matrix, t, status = inside_a_large_ball(rotation, balls_of(constraint, rotation.dtype), step)
    return Contractive(raise_on_failure(matrix, status), t, constraint)


class NeuralODE(AbstractBlock):
    """The flow of `x' = -leak·x + σ(Ax + b)` from time 0 to `t1`, with `A` kept admissible.

    The constraint is derived from the activation, the step, the solver and the leak. Fixed steps of
    `diffrax.Euler()`, `diffrax.Heun()` and `jaxcontract.RK4()` are proved as they run. With any
    other solver, or a `tolerance`, the proof is for the exact flow, which the solver approximates.

    Attributes:
        weight: `A`, as a `Contractive` node, or as a plain array if `delta` is `None`.
        bias: `b`.

    Example:
        >>> block = jc.NeuralODE(2, delta=-1.0, key=jax.random.key(0))
        >>> x, y = jnp.array([1.0, 0.0]), jnp.array([0.0, 0.0])
        >>> bool(jnp.linalg.norm(block(x) - block(y)) <= jnp.exp(-1.0))
        True
    """

    weight: Contractive | Float[Array, "n n"]
    bias: Float[Array, " n"]
    activation: AbstractActivation = eqx.field(static=True)
    t1: float = eqx.field(static=True)
    num_steps: int = eqx.field(static=True)
    leak: float = eqx.field(static=True)
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    tolerance: float | None = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)
    adjoint: diffrax.AbstractAdjoint | None = eqx.field(static=True, default=None)
    exact_flow: bool = eqx.field(static=True, default=False)  # even for steps that could be proved

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        delta: float | None = 0.0,
        activation: AbstractActivation = SmoothLeakyReLU(0.1),  # noqa: B008  (immutable)
        t1: float = 1.0,
        num_steps: int = 10,
        solver: diffrax.AbstractSolver = diffrax.Euler(),  # noqa: B008  (immutable)
        leak: float = 0.0,
        tolerance: float | None = None,
        adjoint: diffrax.AbstractAdjoint | None = None,
    ):
        """Start inside a large ball of admissible matrices.

        Args:
            width: The size of the state.
            key: The random key for `A`.
            delta: The rate in `‖Δx(t)‖ ≤ exp(δt) ‖Δx(0)‖`, or `None` for no constraint.
            activation: σ.
            t1: The end time.
            num_steps: The number of equal steps.
            solver: Any diffrax solver.
            leak: The linear decay. `ReLU()` and `Tanh()` need one.
            tolerance: Choose the steps to meet this tolerance. A solver that cannot be proved
                always does, by default to 1e-5.
            adjoint: How diffrax differentiates the solve. By default fixed steps are a plain
                `scan`, and adaptive ones use `DirectAdjoint()`; both have every derivative.
        """
        check_square((as_count(width, "width"),) * 2, "The weight")
        self.activation, self.solver, self.adjoint = activation, solver, adjoint
        self.t1, self.num_steps = as_positive(t1, "t1"), as_count(num_steps, "num_steps")
        self.leak, self.exact_flow = as_number(leak, "leak"), False
        self.delta = None if delta is None else as_number(delta, "delta")
        if tolerance is None and type(solver) not in METHODS:
            tolerance = DEFAULT_TOLERANCE
        self.tolerance = None if tolerance is None else as_positive(tolerance, "tolerance")
        self._check_settings()
        if delta is None:
            self.weight = jax.random.normal(key, (width, width)) / math.sqrt(width)
        else:
            self.weight = _initial_weight(width, constraint_of(self, *self._method), self.step, key)
        self.bias = jnp.zeros(width)

    def _check_settings(self) -> None:
        check_steps_and_leak(self, MAX_STEPS if self.adjoint is None else MAX_DIFFRAX_STEPS)
        if not isinstance(self.solver, diffrax.AbstractSolver):
            raise TypeError(f"solver must be a diffrax solver such as Heun(), got {self.solver!r}.")
        if not isinstance(self.adjoint, diffrax.AbstractAdjoint | None):
            raise TypeError(f"adjoint must be a diffrax adjoint or None, got {self.adjoint!r}.")
        if self.tolerance is not None:
            as_positive(self.tolerance, "tolerance")
        if type(self.solver) is diffrax.Euler and self.is_exact_flow:
            raise ValueError(
                "Euler's method takes fixed steps. For a tolerance, pass solver=Tsit5()."
            )

    def __check_init__(self) -> None:
        self._check_settings()
        check_square(matrix_of(self.weight).shape, "weight")
        check_shapes(self, (), bias=matrix_of(self.weight).shape[:-1])

    @property
    def width(self) -> int:
        """The size of the state."""
        return self.bias.shape[-1]

    @property
    def step(self) -> float:
        """The length of one step."""
        return self.t1 / self.num_steps

    @property
    def is_exact_flow(self) -> bool:
        return self.exact_flow or self.tolerance is not None or type(self.solver) not in METHODS

    @property
    def _method(self) -> tuple[float | None, str]:
        """The `euler_step` and the `method` of its constraint."""
        return (None, "euler") if self.is_exact_flow else (self.step, METHODS[type(self.solver)])

    @property
    def _steps(self) -> FixedSteps:
        return FixedSteps(self.vector_field, self.solver, self.step, self.num_steps)

    def nodes(self) -> dict:
        node = self.weight
        if self.delta is None or not isinstance(node, Contractive):
            return {"weight": None}
        if node.constraint != (constraint := constraint_of(self, *self._method)):
            node = Contractive(node.matrix, node.certificate, constraint, stacked=True)
        return {"weight": node}

    def vector_field(self, t: Any, x: Float[Array, " n"], drive: Array | None = None) -> Array:
        """`-leak·x + σ(Ax + b + drive)`, in the form that `diffrax.ODETerm` takes."""
        z = x @ one_matrix(matrix_of(self.weight)).T + self.bias
        rate = self.activation(z if drive is None else z + drive)
        return rate - self.leak * x if self.leak else rate

    def _as_state(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        if x.shape != self.bias.shape:
            raise ValueError(
                f"The block takes one state of shape {self.bias.shape}, got {x.shape}. For a "
                "batch, use jax.vmap."
            )
        return x.astype(jnp.result_type(x, self.bias))

    def _diffeqsolve(self, x: Array, times: Array | None, count: int) -> Array:
        """The states at `times`, or the last. Time counts steps, so a fixed one is not rounded."""
        dtype = jnp.result_type(x, jnp.float32)  # half precision could meet no tolerance
        solver, controller, max_steps = self.solver, UnitSteps(), count
        if self.tolerance is not None:
            matrix = self.step * matrix_of(self.weight).astype(dtype)
            solver, controller = controlled(solver, self.tolerance, matrix, self.step * self.leak)
            max_steps = MAX_ADAPTIVE_STEPS * math.ceil(count / self.num_steps)
        saveat = diffrax.SaveAt(t1=times is None, ts=None if times is None else times.astype(dtype))
        term = diffrax.ODETerm(lambda t, x, block: block.step * block.vector_field(t, x))
        return diffrax.diffeqsolve(
            term, solver, *jnp.asarray([0, count, 1], dtype), x.astype(dtype), self,
            stepsize_controller=controller, adjoint=self.adjoint or diffrax.DirectAdjoint(),
            saveat=saveat, max_steps=max_steps,
        ).ys.astype(x.dtype)  # fmt: skip

    def __call__(self, x: Any, *, key: Any = None) -> Float[Array, " n"]:
        """The state at `t1`."""
        x = self._as_state(x)
        if self.is_exact_flow or self.adjoint is not None:
            return self._diffeqsolve(x, None, self.num_steps)[0]
        return self._steps(x)[0]

    def trajectory(
        self, x: Float[ArrayLike, " n"], ts: Float[ArrayLike, " k"]
    ) -> Float[Array, "k n"]:
        """The states at increasing times `ts`, from `x` at time 0. Traced ones must end by `t1`.

        Fixed steps are joined by lines, travelled at the pace that keeps the bound `exp(δt)`.
        """
        x, known, count = self._as_state(x), known_times(ts), self.num_steps
        times, last = jnp.asarray(ts, jnp.result_type(x, jnp.float32)), self.t1
        if known is not None:
            count, last = max(count, steps_to_reach(known / self.step)), math.inf
        message = f"ts must not be negative, and traced ones must lie in [0, t1] = [0, {self.t1}]."
        times = error_if(times, ~jnp.all((times >= 0) & (times <= last)), message)
        times = jnp.minimum(times / self.step, count)
        if self.is_exact_flow:
            return self._diffeqsolve(x, times, count)
        if self.adjoint is None:
            states = jnp.concatenate([x[None], self._steps._replace(num_steps=count)(x)[1]])
        else:
            as_count(count, "The number of steps to the last time", MAX_DIFFRAX_STEPS)
            states = self._diffeqsolve(x, jnp.arange(count + 1), count)
        return between_steps(states, times, (self.delta or 0) * self.step)

    @eqx.filter_jit
    def equilibrium(self, drive: Float[Array, " n"] | None = None) -> Float[Array, " n"]:
        """The one steady state of a block with `delta < 0`, with implicit gradients.

        Args:
            drive: An input that is added to the bias.
        """
        message = (
            "Only a block with delta < 0, and weights that prove it, has one sure steady state."
        )
        if self.delta is None or self.delta >= 0:
            raise ValueError(message)
        dtype = jnp.result_type(self.bias, jnp.float32)
        block, start = optax.tree.cast(self, dtype), jnp.zeros(self.width, dtype)
        start = error_if(start, ~(jax.lax.stop_gradient(block).proved_rate() < 0), message)
        # In this unit the tolerance is relative to the drive, as rounding errors are.
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(block.vector_field(None, start, drive))))
        unit, tolerance = unit + tiny(start) ** 0.5, epsilon(start) ** 0.6
        # The Jacobian is never singular, so a descent on the residual cannot stall short of zero.
        root: optx.Solution = optx.root_find(
            lambda x, args: args[0].vector_field(None, args[2] * x, args[1]) / args[2],
            optx.LevenbergMarquardt(tolerance, tolerance, norm=norm),
            start,
            (block, drive, unit),
            max_steps=1024,
        )
        return (unit * root.value).astype(self.bias.dtype)

    def proved_rate(self) -> Float[Array, ""]:
        """The δ that the weight proves as it is: for the exact flow, if `is_exact_flow`."""
        matrix, (step, method) = one_matrix(matrix_of(self.weight)), self._method
        check_precision(matrix, "The block's weight")
        balls = CertifiedBalls.make(
            self.activation.min_slope, step or 0, self.leak, 0, matrix.dtype
        )
        if isinstance(self.weight, Contractive):
            growth = balls.proved_growth(matrix, self.weight.certificate.astype(matrix.dtype))
        else:
            growth, _ = least_growth(matrix, balls)
        return method_rate(method, balls.rate(growth), self.step, jnp)

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        if self.is_exact_flow and not exact_flow:
            raise ValueError(
                f"A block's proof is for the exact flow, and not for the steps of its solver, "
                f"{type(self.solver).__name__}. Use fixed steps of diffrax.Euler(), Heun() or "
                "jaxcontract.RK4(). lipschitz_bound(model, exact_flow=True) bounds the exact flow."
            )
        return exp_bound(self.proved_rate() * self.t1)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        matrix, offset = matrix_of(self.weight), self.activation.offset(self.bias)
        error = FieldError(rounding(matrix), norm_bound(matrix) + self.leak, offset)
        return self._steps.rounding_error(self._as_state(x), reach, self.lipschitz(False), error)
