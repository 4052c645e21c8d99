"""`PotentialODE`: a gradient field, which needs only a norm cap to be non-expansive."""

import math
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks import as_count, as_number, as_positive
from .._nodes.abstract import matrix_of
from .._nodes.norm_capped import NormCapped
from .._spectral.matrices import norm
from .._spectral.rounding import rounding
from .activations import AbstractActivation, ReLU, check_activation
from .block import AbstractBlock, check_shapes, norm_bound, one_matrix, rounded_up
from .fixed_steps import MAX_STEPS, FieldError, FixedSteps


def orthonormal_start(key: PRNGKeyArray, rows: int, cols: int, max_norm: float) -> Array:
    """A random matrix whose singular values are all just under `max_norm`."""
    frame = jax.random.orthogonal(key, rows, m=cols)
    return frame * (max_norm * (1 - 2 * rounding(frame)))


class PotentialODE(AbstractBlock):
    """Euler steps on `x' = -Wᵀσ(Wx + b)`, which descend a convex potential.

    A step of length `h` is non-expansive whenever `h ‖W‖₂² ≤ 2`, so `W` is a `NormCapped` weight.
    It need not be square, and blocks stack, so this field gives the largest certified radii.

    Attributes:
        weight: `W`.
        bias: `b`.

    Example:
        >>> block = jc.PotentialODE(8, key=jax.random.key(0))
        >>> print(f"{jc.lipschitz_bound(block):.3f}")
        1.000
    """

    weight: NormCapped
    bias: Float[Array, " hidden"]
    activation: AbstractActivation = eqx.field(static=True)
    t1: float = eqx.field(static=True)
    num_steps: int = eqx.field(static=True)

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        hidden: int | None = None,
        activation: AbstractActivation = ReLU(),  # noqa: B008  (immutable)
        t1: float = 6.0,
        num_steps: int = 3,
        orthonormal: bool = True,
        start_bias: float = 0.0,
    ):
        """Start from a random orthonormal `W`.

        Args:
            width: The size of the state.
            key: The random key for `W`.
            hidden: The number of rows of `W`; `width` by default.
            activation: σ.
            t1: The end time. The defaults give `h = 2` and `‖W‖₂ ≤ 1`.
            num_steps: The number of equal steps.
            orthonormal: Whether `W` keeps all its singular values at the cap.
            start_bias: The first value of each entry of `b`. A negative one starts the block
                near the identity, from where a deep chain learns faster.
        """
        width = as_count(width, "width")
        hidden = width if hidden is None else as_count(hidden, "hidden")
        self.activation = activation
        self.t1, self.num_steps = as_positive(t1, "t1"), as_count(num_steps, "num_steps")
        cap = self._cap
        self.weight = NormCapped(orthonormal_start(key, hidden, width, cap), cap, orthonormal)
        self.bias = jnp.zeros(hidden) + as_number(start_bias, "start_bias")

    def __check_init__(self) -> None:
        check_activation(self.activation)
        as_positive(self.t1, "t1"), as_count(self.num_steps, "num_steps", MAX_STEPS)
        check_shapes(self, (), bias=matrix_of(self.weight).shape[:-1])

    @property
    def width(self) -> int:
        """The size of the state."""
        return matrix_of(self.weight).shape[-1]

    @property
    def step(self) -> float:
        """The length of one step."""
        return self.t1 / self.num_steps

    @property
    def _cap(self) -> float:
        return math.sqrt(2 / self.step)

    @property
    def _steps(self) -> FixedSteps:
        return FixedSteps(self.vector_field, diffrax.Euler(), self.step, self.num_steps)

    def _units(self, x: Array) -> Float[Array, " hidden"]:
        z = x @ one_matrix(matrix_of(self.weight)).T
        if type(self.activation) is ReLU:
            # In this form no compiler can start the product's sums from b, and round b with them.
            return jnp.where(z <= -self.bias, 0, z + self.bias)
        return self.activation(z + self.bias)

    def vector_field(self, t: Any, x: Float[Array, " n"], args: None = None) -> Float[Array, " n"]:
        """`-Wᵀσ(Wx + b)`, in the form that `diffrax.ODETerm` takes."""
        return -self._units(x) @ matrix_of(self.weight)

    def __call__(self, x: Any, *, key: Any = None) -> Float[Array, " n"]:
        """The state at `t1`."""
        return self._steps(jnp.asarray(x))[0]

    def nodes(self) -> dict:
        node = self.weight if isinstance(self.weight, NormCapped) else None
        if node is not None and node.max_norm > self._cap:
            node = NormCapped(node.matrix, self._cap, node.orthonormal, stacked=True)
        return {"weight": node}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        # A step's Jacobian is symmetric, with eigenvalues in [1 - h‖W‖², 1].
        reach = rounded_up(self.step * norm_bound(matrix_of(self.weight)) ** 2)
        return rounded_up(jnp.maximum(reach - 1, 1) ** self.num_steps)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        matrix = matrix_of(self.weight)
        size, states = norm_bound(matrix), jnp.concatenate([x[None], self._steps(x)[1][:-1]])
        # Each product errs in proportion to what it sums: a state with any b, and then the units.
        first, second = rounding(matrix[:1]), rounding(matrix[:, :1])
        bias = 0 if type(self.activation) is ReLU else self.activation.offset(self.bias)
        units = jnp.max(jax.vmap(lambda x: norm(self._units(x)) - size * norm(x))(states))
        offset = size * (first * bias + second * units) / (first + second)
        error = FieldError(first + second, size**2, offset)
        return self._steps.rounding_error(x, reach, self.lipschitz(False), error)
