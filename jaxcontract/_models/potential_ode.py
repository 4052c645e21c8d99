"""`PotentialODE`: a gradient field, which needs only a norm cap to be non-expansive."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks import as_count, as_positive
from .._nodes import NormCapped
from .._spectral.rounding import rounding
from .activations import AbstractActivation, ReLU, check_activation
from .euler import euler_steps
from .lipschitz import AbstractModel, norm_bound, rounded_up


def orthonormal_start(key: PRNGKeyArray, rows: int, cols: int, max_norm: float) -> Array:
    """A random matrix whose singular values are all just under `max_norm`."""
    frame = jax.random.orthogonal(key, rows, m=cols)
    return frame * (max_norm * (1 - 2 * rounding(frame)))


class PotentialODE(AbstractModel):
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
        """
        check_activation(activation)
        width = as_count(width, "width")
        hidden = width if hidden is None else as_count(hidden, "hidden")
        self.activation = activation
        self.t1, self.num_steps = as_positive(t1, "t1"), as_count(num_steps, "num_steps")
        cap = math.sqrt(2 / self.step)
        self.weight = NormCapped(orthonormal_start(key, hidden, width, cap), cap, orthonormal)
        self.bias = jnp.zeros(hidden)

    @property
    def step(self) -> float:
        """The length of one step."""
        return self.t1 / self.num_steps

    def vector_field(self, t: Any, x: Float[Array, " n"], args: None = None) -> Float[Array, " n"]:
        """`-Wᵀσ(Wx + b)`, in the form that `diffrax.ODETerm` takes."""
        return -self.activation(x @ self.weight.matrix.T + self.bias) @ self.weight.matrix

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """The state at `t1`."""
        return euler_steps(self.vector_field, x, self.step, self.num_steps)[0]

    def _lipschitz_bound(self) -> Float[Array, ""]:
        # A step's Jacobian is symmetric, with eigenvalues in [1 - h‖W‖², 1].
        reach = rounded_up(self.step * norm_bound(self.weight.matrix) ** 2)
        return rounded_up(jnp.maximum(reach - 1, 1) ** self.num_steps)
