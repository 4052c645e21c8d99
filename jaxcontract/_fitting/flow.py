"""An `MLPField` as a model for least squares: its input is the time to the next sample."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._models.couplings import Couplings
from .._models.fixed_steps import RK4, one_step
from .._models.mlp_field import MLPField
from .._networks.system import System, Weights

_LINEAR_PRIOR = 0.01
_GENTLE = 0.4  # couplings that start sharper fold the state, and the fit sticks


class Flow(eqx.Module):
    """Its state is in the field's own coordinates, and the field is unconstrained."""

    field: MLPField

    @classmethod
    def linear(cls, matrix: np.ndarray, offset: np.ndarray | None) -> "Flow":
        """Without an offset, zero is the goal. Its one unit is dead, and no gradient wakes it."""
        size, goal = len(matrix), 0.0 if offset is None else None
        field = MLPField(
            size, width=1, depth=1, delta=None, euler_step=None, goal=goal, key=jax.random.key(0)
        )
        weights = Weights((np.zeros((1, size)), np.zeros((size, 1))), matrix)
        return cls(field).with_parts(network=weights, biases=(np.zeros(1),), offset=offset)

    def with_parts(self, **parts: Any) -> "Flow":
        places = lambda flow: [getattr(flow.field, name) for name in parts]
        return eqx.tree_at(places, self, list(parts.values()), is_leaf=lambda x: x is None)

    def with_linear(self, matrix: np.ndarray) -> "Flow":
        return self.with_parts(network=dataclasses.replace(self.field.weights, linear=matrix))

    def with_units(self, count: int, rng: np.random.Generator) -> "Flow":
        """Random units, which nothing reads yet, in place of the dead one."""
        size = self.field.size
        layers = rng.normal(size=(count, size)) / size**0.5, np.zeros((size, count))
        weights = Weights(layers, self.field.weights.linear)
        return self.with_parts(network=weights, biases=(rng.normal(size=count),))

    def with_couplings(self, count: int, rng: np.random.Generator) -> "Flow":
        couplings = Couplings.identity(self.field.size, count, jax.random.key(rng.integers(2**31)))
        gentle = dataclasses.replace(couplings, inner=_GENTLE * couplings.inner)
        return self.with_parts(couplings=jax.tree.map(np.asarray, gentle))

    def step(self, y: jax.Array, duration: jax.Array) -> tuple[jax.Array, jax.Array]:
        after = one_step(RK4(), self.field._inner_rate, 0.0, y, duration[0], None)
        return after, self.field._from_inner(y)

    @jax.jit
    def states_at(self, points: Any) -> jax.Array:
        return jax.vmap(self.field._to_inner)(jnp.asarray(points))

    def prior(self) -> "Flow":
        ones, weak = jax.tree.map(np.ones_like, self), lambda x: _LINEAR_PRIOR * x
        return eqx.tree_at(lambda f: f.field.network.linear, ones, replace_fn=weak)

    def system(self, xp: Any) -> System:
        return System.of(self.field.weights, 0.0, xp)
