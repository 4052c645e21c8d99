"""Lipschitz bounds that are computed from the weights, never read from a declared δ."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks import check_precision
from .._spectral.matrices import gram, largest_eigenvalue
from .._spectral.rounding import epsilon, rounding, tiny


class AbstractModel(eqx.Module):
    """A model whose sensitivity to its input can be bounded."""

    @abc.abstractmethod
    def _lipschitz_bound(self) -> Float[Array, ""]:
        """See `lipschitz_bound`."""

    @property
    def _bound_is_for_exact_flow(self) -> bool:
        """Whether the bound is for an ODE that the model only approximates."""
        return False


def rounded_up(value: Array) -> Array:
    """Covers the few roundings of a short formula, and turns NaN into the trivial bound."""
    return jnp.where(jnp.isnan(value), jnp.inf, value * (1 + 8 * epsilon(value)))


def norm_bound(matrix: Float[Array, "rows cols"]) -> Float[Array, ""]:
    """An upper bound on the spectral norm."""
    check_precision(matrix, "A weight")
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix))) + tiny(matrix)
    square = largest_eigenvalue(gram(matrix / unit)) * (1 + rounding(matrix))
    return rounded_up(unit * jnp.sqrt(square + tiny(matrix) ** 0.5))


@eqx.filter_jit
def lipschitz_bound(model: AbstractModel) -> Float[Array, ""]:
    """A proved `L` with `‖model(x) - model(y)‖₂ ≤ L ‖x - y‖₂`. It is differentiable.

    It is computed from the weights and certificates as they are, so after any edit it is loose at
    worst, never wrong. For a `NeuralODE` with a solver other than Euler's it bounds the exact
    flow, not that solver's approximation. For a `DrivenODE` it is the gain from input to output.

    Example:
        >>> block = jc.NeuralODE(8, delta=-0.5, key=jax.random.key(0))
        >>> bool(jc.lipschitz_bound(block) <= jnp.exp(-0.5))
        True
    """
    if not isinstance(model, AbstractModel):
        raise TypeError(
            "lipschitz_bound takes a NeuralODE, PotentialODE, DrivenODE or Classifier, got "
            f"{type(model).__name__}. For a matrix of your own model, use verify."
        )
    return model._lipschitz_bound()
