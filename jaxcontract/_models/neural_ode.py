"""`NeuralODE`: the block `x' = -leak·x + σ(Ax + b)`."""

import math
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._balls import CertifiedBalls
from .._log_norm import least_growth
from .._checks import as_count, as_number, as_positive, check_precision, check_square
from .._constraint import Contraction, balls_of
from .._nodes import Contractive, matrix_of
from .._spectral.matrices import add_diagonal, norm
from .._spectral.rounding import epsilon
from .._status import Status, proof_status, raise_on_failure
from .activations import AbstractActivation, SmoothLeakyReLU, check_activation
from .euler import euler_steps
from .lipschitz import AbstractModel, rounded_up

_START_CERTIFICATE = 1.3  # t·h. A small ball would keep the flow almost linear.
_START_FILL = 0.9  # of the ball's radius


@jax.jit
def _inside_a_large_ball(
    rotation: Array, balls: CertifiedBalls, step: float
) -> tuple[Array, Array, Status]:
    least = jnp.where(balls.max_growth < 0, -balls.max_growth / (balls.alpha**2 * balls.m), 0)
    t = jnp.maximum(_START_CERTIFICATE / step, 2 * least)
    t = jnp.where(balls.h > 0, jnp.minimum(t, balls.widest_certificate(rotation)), t)
    matrix = add_diagonal(_START_FILL * balls.radius(t) * rotation, -balls.centre_slope * t)
    t = jnp.full(len(matrix), t)
    # The fill leaves room for rounding, so this only asks whether the dtype can hold the ball.
    return matrix, t, proof_status(balls.proves(matrix, t, margins=0.0))


def _initial_weight(
    width: int, constraint: Contraction, step: float, key: PRNGKeyArray
) -> Contractive:
    """A random rotation about the centre of a large ball."""
    rotation = jax.random.orthogonal(key, width)
    matrix, t, status = _inside_a_large_ball(rotation, balls_of(constraint, rotation.dtype), step)
    return Contractive(raise_on_failure(matrix, status), t, constraint)


class NeuralODE(AbstractModel):
    """The flow of `x' = -leak·x + σ(Ax + b)` from time 0 to `t1`, with `A` kept admissible.

    The constraint is derived from the activation, the step and the leak, so it cannot disagree
    with the model. With Euler's method it holds for the steps that run. With another solver it
    holds for the exact flow, which that solver approximates.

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
            tolerance: For a solver other than Euler's: choose the steps to meet this tolerance.
        """
        check_activation(activation)
        if not isinstance(solver, diffrax.AbstractSolver):
            raise TypeError(f"solver must be a diffrax solver such as Tsit5(), got {solver!r}.")
        check_square((as_count(width, "width"),) * 2, "The weight")
        self.activation, self.solver, self.leak = activation, solver, as_number(leak, "leak")
        self.t1, self.num_steps = as_positive(t1, "t1"), as_count(num_steps, "num_steps")
        self.tolerance = None if tolerance is None else as_positive(tolerance, "tolerance")
        if self._is_euler and tolerance is not None:
            raise ValueError(
                "Euler's method takes fixed steps. For a tolerance, pass solver=Tsit5()."
            )
        if delta is None:
            self.weight = jax.random.normal(key, (width, width)) / math.sqrt(width)
        else:
            self.weight = _initial_weight(width, self._constraint(delta), self.step, key)
        self.bias = jnp.zeros(width)

    def __check_init__(self) -> None:
        weight = self.weight
        if isinstance(weight, Contractive) and weight.constraint != self._constraint(
            weight.constraint.delta
        ):
            raise ValueError(f"{weight.constraint} does not describe this block.")

    @property
    def step(self) -> float:
        """The length of one step."""
        return self.t1 / self.num_steps

    @property
    def _is_euler(self) -> bool:
        return type(self.solver) is diffrax.Euler

    @property
    def _bound_is_for_exact_flow(self) -> bool:
        return not self._is_euler

    def _constraint(self, delta: float) -> Contraction:
        return Contraction(
            min_slope=self.activation.min_slope,
            euler_step=self.step if self._is_euler else None,
            delta=delta,
            leak=self.leak,
        )

    def vector_field(self, t: Any, x: Float[Array, " n"], drive: Array | None = None) -> Array:
        """`-leak·x + σ(Ax + b + drive)`, in the form that `diffrax.ODETerm` takes."""
        z = x @ matrix_of(self.weight).T + self.bias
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

    def _solve(self, x: Array, saveat: diffrax.SaveAt) -> Array:
        controller: Any = diffrax.ConstantStepSize()
        max_steps = self.num_steps + 1  # a tight limit makes the backward pass much cheaper
        if self.tolerance is not None:
            controller, max_steps = diffrax.PIDController(self.tolerance, self.tolerance), 4096
        term = diffrax.ODETerm(lambda t, x, block: block.vector_field(t, x))
        t0, t1, step = jnp.asarray([0, self.t1, self.step], x.dtype)
        return diffrax.diffeqsolve(
            term, self.solver, t0, t1, step, x, self,
            saveat=saveat, stepsize_controller=controller, max_steps=max_steps,
        ).ys  # fmt: skip

    def __call__(self, x: Float[ArrayLike, " n"]) -> Float[Array, " n"]:
        """The state at `t1`."""
        x = self._as_state(x)
        if self._is_euler:
            return euler_steps(self.vector_field, x, self.step, self.num_steps)[0]
        return self._solve(x, diffrax.SaveAt(t1=True))[0]

    def trajectory(
        self, x: Float[ArrayLike, " n"], ts: Float[ArrayLike, " k"]
    ) -> Float[Array, "k n"]:
        """The states at increasing times `ts` in `[0, t1]`. Euler steps are joined by lines."""
        x = self._as_state(x)
        times = jnp.asarray(ts, x.dtype)
        if times.ndim != 1:
            raise ValueError(f"ts must be a vector of times, got shape {times.shape}.")
        is_outside = ~jnp.all((times >= 0) & (times <= self.t1))
        times = eqx.error_if(times, is_outside, f"ts must lie in [0, t1] = [0, {self.t1}].")
        if not self._is_euler:
            return self._solve(x, diffrax.SaveAt(ts=times))
        states = euler_steps(self.vector_field, x, self.step, self.num_steps)[1]
        grid = jnp.linspace(0, self.t1, self.num_steps + 1, dtype=x.dtype)
        path = diffrax.LinearInterpolation(grid, jnp.concatenate([x[None], states]))
        return jax.vmap(path.evaluate)(times)

    @eqx.filter_jit
    def equilibrium(self, drive: Float[Array, " n"] | None = None) -> Float[Array, " n"]:
        """The one steady state of a block with `delta < 0`, with implicit gradients.

        Args:
            drive: An input that is added to the bias.
        """
        if not (isinstance(self.weight, Contractive) and self.weight.constraint.delta < 0):
            raise ValueError("Only a block with delta < 0 is sure to have one steady state.")
        tolerance = epsilon(self.bias) ** 0.6
        # The Jacobian is never singular, so a descent on the residual cannot stall short of zero.
        return optx.root_find(
            lambda x, args: args[0].vector_field(None, x, args[1]),
            optx.LevenbergMarquardt(tolerance, tolerance, norm=norm),
            jnp.zeros_like(self.bias),
            (self, drive),
            max_steps=1024,
        ).value

    def _proved_rate(self) -> Float[Array, ""]:
        matrix = matrix_of(self.weight)
        check_precision(matrix, "The block's weight")
        step = self.step if self._is_euler else 0.0
        balls = CertifiedBalls.make(self.activation.min_slope, step, self.leak, 0.0, matrix.dtype)
        if isinstance(self.weight, Contractive):
            return balls.rate(balls.proved_growth(matrix, self.weight.certificate))
        return balls.rate(least_growth(matrix, balls)[0])

    def _lipschitz_bound(self) -> Float[Array, ""]:
        exponent = self._proved_rate() * self.t1
        return rounded_up(jnp.exp(exponent * (1 + 2 * epsilon(exponent) * jnp.sign(exponent))))
