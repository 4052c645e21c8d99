"""`AbstractBlock`: a function that bounds its own Lipschitz constant."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import FinalIfConcrete
from .._nodes.abstract import AbstractNode
from .._spectral.matrices import gram, largest_eigenvalue
from .._spectral.rounding import epsilon, rounding, tiny
from .._verify import Verdict


class AbstractPart(FinalIfConcrete):
    """Whatever holds constrained weights, and knows which constraints its use of them needs."""

    def _as_it_runs(self, verdict: Verdict) -> Verdict:
        """The verdict on one of its nodes, in the caller's time and coordinates."""
        return verdict

    @property
    def is_exact_flow(self) -> bool:
        """Whether its proof is for an ODE that it only approximates."""
        return False

    @abc.abstractmethod
    def nodes(self) -> dict[str, AbstractNode | None]:
        """By field, each weight that needs a constraint; not those of the blocks that it holds.

        The value is the weight's node, with the constraint that follows from how the block uses
        it, or `None` for a weight that is left free.
        """


class AbstractBlock(AbstractPart):
    """A map from one array to another. Subclass it for a new kind of layer.

    `verify_params`, `lipschitz_bound` and `certified_radius` run a block's `__check_init__` again
    before they trust it, since `eqx.tree_at` does not. Check its shapes there.
    """

    @abc.abstractmethod
    def __call__(self, x: Any, *, key: Any = None) -> Array:
        """The output for one input. `key` is for `eqx.nn.Sequential`."""

    @abc.abstractmethod
    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        """An upper bound in ℓ₂, from the weights as they are. Pass `exact_flow` on to blocks."""

    def rounding_error(self, x: Array, reach: Float[Array, ""]) -> Float[Array, ""]:
        """A bound in ℓ₂ on the error of a call, for every input within `reach` of `x`."""
        raise TypeError(
            f"A radius needs rounding_error, which {type(self).__name__} does not have."
        )


def rounded_up(value: Array) -> Array:
    """Covers the few roundings and the underflow of a short formula. NaN bounds nothing."""
    return jnp.where(jnp.isnan(value), jnp.inf, value * (1 + 8 * epsilon(value)) + tiny(value))


def exp_bound(exponent: Array) -> Array:
    """An upper bound on the exponential of a product that was rounded."""
    return rounded_up(jnp.exp(exponent * (1 + 2 * epsilon(exponent) * jnp.sign(exponent))))


def one_matrix(matrix: Array) -> Float[Array, "rows cols"]:
    if matrix.ndim != 2:
        raise ValueError(
            f"A weight has shape {matrix.shape}, not that of one matrix. For a stack of models, "
            "use jax.vmap or jax.lax.scan."
        )
    return matrix


def norm_bound(matrix: Float[Array, "rows cols"]) -> Float[Array, ""]:
    """An upper bound on the spectral norm."""
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(one_matrix(matrix)))) + tiny(matrix)
    square = largest_eigenvalue(gram(matrix / unit)) * (1 + rounding(matrix))
    return rounded_up(unit * jnp.sqrt(square + tiny(matrix) ** 0.5) + matrix.size * tiny(matrix))


def check_shapes(owner: Any, stack: tuple[int, ...], **expected: tuple[int, ...]) -> None:
    """An array of another shape could broadcast, and so void a bound."""
    for name, shape in expected.items():
        value = getattr(owner, name)
        if (found := np.shape(getattr(value, "matrix", value))) != (*stack, *shape):
            raise ValueError(
                f"{type(owner).__name__}.{name} has shape {found}, but the other weights call for "
                f"{(*stack, *shape)}."
            )
