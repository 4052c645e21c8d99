"""`ConvODE`: the block `x' = -leak·x + σ(K∗x + b)`."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._balls import CertifiedBalls
from .._checks import as_count, as_number, as_positive, check_precision
from .._constraint import balls_of
from .._kernels.certificate import proved_growths
from .._kernels.convolution import Convolution
from .._nodes.contractive_kernel import ContractiveKernel
from .._runge_kutta import method_rate
from .._spectral.rounding import rounding
from .._status import raise_on_failure
from .activations import AbstractActivation, SmoothLeakyReLU
from .block import AbstractBlock, check_shapes, exp_bound, norm_bound
from .fixed_steps import MAX_STEPS, METHODS, FieldError, FixedSteps
from .neural_ode import check_steps_and_leak, constraint_of, inside_a_large_ball


class ConvODE(AbstractBlock):
    """Fixed steps on `x' = -leak·x + σ(K∗x + b)`: `NeuralODE`, with a kernel for its matrix.

    It takes one state of shape `(*input_size, channels)`, in one or two dimensions.

    Attributes:
        weight: `K` with the axes `(*space, in, out)`, as a `ContractiveKernel`, or as a plain
            array if `delta` is `None`.
        bias: `b`, one for each channel.

    Example:
        >>> block = jc.ConvODE(4, (8, 8), delta=-0.5, key=jax.random.key(0))
        >>> block(jnp.ones((8, 8, 4))).shape, bool(jc.lipschitz_bound(block) <= jnp.exp(-0.5))
        ((8, 8, 4), True)
    """

    weight: ContractiveKernel | Array
    bias: Float[Array, " channels"]
    convolution: Convolution = eqx.field(static=True)
    activation: AbstractActivation = eqx.field(static=True)
    t1: float = eqx.field(static=True)
    num_steps: int = eqx.field(static=True)
    leak: float = eqx.field(static=True)
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        input_size: tuple[int, ...],
        *,
        key: PRNGKeyArray,
        kernel_size: int = 3,
        padding: str = "SAME",
        delta: float | None = 0.0,
        activation: AbstractActivation = SmoothLeakyReLU(0.1),  # noqa: B008  (immutable)
        t1: float = 1.0,
        num_steps: int = 10,
        solver: diffrax.AbstractSolver = diffrax.Euler(),  # noqa: B008  (immutable)
        leak: float = 0.0,
    ):
        """Start from a middle tap like `NeuralODE`'s weight, and zeros around it.

        Args:
            channels: Those of the state.
            input_size: Its length, or its height and width. With zero padding it may be smaller.
            key: The random key for `K`.
            kernel_size: The taps along each axis, which must be odd.
            padding: `"SAME"` for zeros, or `"CIRCULAR"`.
            delta: The rate in `‖Δx(t)‖ ≤ exp(δt) ‖Δx(0)‖`, or `None` for no constraint.
            activation: σ.
            t1: The end time.
            num_steps: The number of equal steps.
            solver: `diffrax.Euler()`, `diffrax.Heun()` or `jaxcontract.RK4()`.
            leak: The linear decay. `ReLU()` and `Tanh()` need one.
        """
        channels, kernel_size = as_count(channels, "channels"), as_count(kernel_size, "kernel_size")
        self.convolution = Convolution("x@A", input_size, padding)
        self.activation, self.solver, self.leak = activation, solver, as_number(leak, "leak")
        self.t1, self.num_steps = as_positive(t1, "t1"), as_count(num_steps, "num_steps")
        self.delta = None if delta is None else as_number(delta, "delta")
        extent = (kernel_size,) * len(self.convolution.input_size)
        self._check_settings((*extent, channels, channels))
        middle, t = jax.random.orthogonal(key, channels), None
        if delta is not None:
            balls = balls_of(constraint_of(self, *self._method), middle.dtype)
            middle, t, status = inside_a_large_ball(middle, balls, self.step)
            middle = raise_on_failure(middle, status)
        kernel = jnp.pad(middle.T[(None,) * len(extent)], [(k // 2,) * 2 for k in (*extent, 0, 0)])
        self.weight = kernel if t is None else self._node(kernel, t)
        self.bias = jnp.zeros(channels)

    def _check_settings(self, shape: tuple[int, ...]) -> None:
        check_steps_and_leak(self, MAX_STEPS)
        if type(self.solver) not in METHODS:
            raise TypeError(
                f"solver must be Euler(), Heun() or RK4(), got {self.solver!r}. For another, give "
                "diffrax a field with a ContractiveKernel under the flow's condition."
            )
        self.convolution.check(shape, "The kernel", stacked=True)
        self.convolution.check_field(shape, "the kernel")

    def __check_init__(self) -> None:
        shape = self.kernel.shape
        self._check_settings(shape)
        check_shapes(self, shape[: -self.convolution.rank], bias=self.convolution.sizes(shape)[1:2])

    @property
    def kernel(self) -> Array:
        """`K`."""
        return self.weight.kernel if isinstance(self.weight, ContractiveKernel) else self.weight

    @property
    def step(self) -> float:
        """The length of one step."""
        return self.t1 / self.num_steps

    @property
    def _method(self) -> tuple[float, str]:
        return self.step, METHODS[type(self.solver)]

    @property
    def _steps(self) -> FixedSteps:
        return FixedSteps(self.vector_field, self.solver, self.step, self.num_steps)

    def _node(self, kernel: Array, t: Array) -> ContractiveKernel:
        layout, size, padding = (
            getattr(self.convolution, name) for name in ("layout", "input_size", "padding")
        )
        return ContractiveKernel(
            kernel, constraint_of(self, *self._method), layout=layout, input_size=size,
            padding=padding, certificate=t, stacked=True,
        )  # fmt: skip

    def nodes(self) -> dict:
        if self.delta is None or not isinstance(node := self.weight, ContractiveKernel):
            return {"weight": None}
        needed = constraint_of(self, *self._method), self.convolution
        fits = (node.constraint, node.convolution) == needed
        return {"weight": node if fits else self._node(node.kernel, node.certificate)}

    def vector_field(self, t: Any, x: Array, args: None = None) -> Array:
        """`-leak·x + σ(K∗x + b)`, in the form that `diffrax.ODETerm` takes."""
        z = self.convolution(self.kernel, x)
        rate = self.activation(z + jnp.broadcast_to(self.bias, z.shape))
        return rate - self.leak * x if self.leak else rate

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        """The state at `t1`."""
        return self._steps(jnp.asarray(x))[0]

    def _gain(self) -> Float[Array, ""]:
        """A bound on the norm of the convolution, and of any part of its sum."""
        return jnp.sum(jax.lax.map(norm_bound, self.convolution.taps(self.kernel)))

    def proved_rate(self) -> Float[Array, ""]:
        """The δ that the kernel proves as it is."""
        kernel, (step, method) = self.kernel, self._method
        check_precision(kernel, "The block's kernel")
        balls = CertifiedBalls.make(self.activation.min_slope, step, self.leak, 0, kernel.dtype)
        if isinstance(self.weight, ContractiveKernel):
            t = self.weight.certificate.astype(kernel.dtype)
        else:
            t = jnp.full(self.bias.shape, 1 / (balls.c * step))  # where L peaks
        growth = jnp.max(proved_growths(self.convolution, kernel, balls, t))
        return method_rate(method, balls.rate(growth), step, jnp)

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return exp_bound(self.proved_rate() * self.t1)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        summed = self.kernel.reshape(-1, self.kernel.shape[-1])
        offset = self.activation.offset(jnp.broadcast_to(self.bias, x.shape))
        error = FieldError(rounding(summed), self._gain() + self.leak, offset)
        return self._steps.rounding_error(x, reach, self.lipschitz(False), error)
