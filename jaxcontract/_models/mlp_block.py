"""`MLPBlock`: the flow of an `MLPField` as a layer."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import as_count, as_positive
from .._networks.bounds import own_rate
from .._nodes.network import parts_of
from .._spectral.matrices import norm
from .._spectral.rounding import rounding
from .block import AbstractBlock, exp_bound, norm_bound, one_matrix, rounded_up
from .fixed_steps import MAX_STEPS, FieldError, FixedSteps
from .mlp_field import MLPField


class MLPBlock(AbstractBlock):
    """The state at `t1`, for a chain or a `Classifier`. Its bound is `overshoot · exp(rate · t1)`.

    It takes the field's own steps, so the overshoot is all that can amplify: for large certified
    radii, give the field `max_overshoot=1`.

    Example:
        >>> field = jc.MLPField(4, euler_step=0.1, max_overshoot=1, key=jax.random.key(0))
        >>> bool(jc.lipschitz_bound(jc.MLPBlock(field)) < 1)
        True
    """

    field: MLPField
    t1: float = eqx.field(default=1.0, static=True, converter=lambda t1: as_positive(t1, "t1"))

    def __check_init__(self) -> None:
        if not isinstance(self.field, MLPField) or self.field.in_size:
            raise TypeError("An MLPBlock needs an MLPField with no inputs.")
        if (step := self.field.euler_step) is not None:
            if not math.isclose(self._steps.num_steps * step, self.t1, rel_tol=1e-9):
                raise ValueError(f"t1={self.t1:g} is not a whole number of steps of {step:g}.")
            as_count(self._steps.num_steps, "The number of steps", MAX_STEPS)

    @property
    def width(self) -> int:
        """The size of the state."""
        return self.field.size

    @property
    def _steps(self) -> FixedSteps:
        return self.field.fixed_steps(round(self.t1 / (self.field.euler_step or math.inf)))

    def __call__(self, x: Any, *, key: Any = None) -> Float[Array, " n"]:
        if self.field.is_exact_flow:
            return self.field.trajectory(x, np.array([0, self.t1]))[-1]
        return self._steps(jnp.asarray(x))[0]

    def nodes(self) -> dict:
        return {}

    def _bounds(self) -> tuple[Array, Array]:
        """The overshoot, and the decay over the whole time."""
        one_matrix(self.field.weights.linear)
        rate, overshoot = own_rate(*parts_of(self.field.network), self.field.constraint)
        duration = self.t1 if self.field.is_exact_flow else self._steps.num_steps * self._steps.step
        return overshoot * math.prod(self.field.distortion()), exp_bound(rate * duration)

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        if self.field.is_exact_flow and not exact_flow:
            raise ValueError(
                "A field's proof is for the exact flow, and not for the steps of its solver. Give "
                "it an euler_step. lipschitz_bound(model, exact_flow=True) bounds the exact flow."
            )
        overshoot, decay = self._bounds()
        return rounded_up(overshoot * decay)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        field, (overshoot, decay) = self.field, self._bounds()
        goal, linear = float(np.linalg.norm(field.goal or 0)), norm_bound(field.weights.linear)
        # With a goal, each activation is taken twice.
        added = [2 * field.activation.offset(bias) for bias in field.biases]
        added.append(linear * goal + (0 if field.offset is None else norm(field.offset)))
        gain, offset, relative = jnp.asarray(1.0), jnp.asarray(goal), 0.0
        for layer, constant in zip(field.weights.layers, added, strict=True):
            size = norm_bound(layer)
            gain, offset, relative = (
                size * gain,
                size * offset + constant,
                relative + 2 * rounding(layer),
            )
        error = FieldError(relative, linear + gain, offset)
        return self._steps.rounding_error(x, reach, overshoot * jnp.maximum(decay, 1), error)
