"""A `DrivenODE` of depth 1 as three bare matrices, which can grow while it is fitted."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._networks.system import System

SHARPNESS = 4.0  # of the softplus, so that it bends within the spread of a standardised signal
_LINEAR_PRIOR = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plant:
    """`x⁺ = x + pace·rates·v` and `y = outputs·v`, for `v = [x; u; 1; σ(arguments·[x; u; 1])]`."""

    rates: Any
    arguments: Any
    outputs: Any
    pace: Any  # not trained

    @classmethod
    def static(cls, in_size: int, out_size: int) -> "Plant":
        nothing = np.zeros((0, in_size + 1))
        return cls(nothing, nothing, np.zeros((out_size, in_size + 1)), np.array(1.0))

    @property
    def size(self) -> int:
        return len(self.rates)

    @property
    def width(self) -> int:
        """The number of columns before those of the units."""
        return self.arguments.shape[1]

    def step(self, x: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        joined = jnp.concatenate([x, u, jnp.ones(1)])
        units = (jax.nn.softplus(SHARPNESS * self.arguments @ joined) - np.log(2)) / SHARPNESS
        joined = jnp.concatenate([joined, units])
        return x + jax.lax.stop_gradient(self.pace) * (self.rates @ joined), self.outputs @ joined

    def prior(self) -> "Plant":
        columns = np.where(np.arange(self.rates.shape[1]) < self.width, _LINEAR_PRIOR, 1)
        rates, outputs = (np.broadcast_to(columns, x.shape) for x in (self.rates, self.outputs))
        return Plant(rates, np.ones_like(self.arguments), outputs, np.array(0.0))

    def system(self, xp: Any) -> System:
        """With one sample as the unit of time."""
        size, width, units = self.size, self.width, len(self.arguments)
        pace = self.pace if xp is np else jax.lax.stop_gradient(self.pace)
        rows = pace * self.rates, xp.pad(self.arguments, ((0, 0), (0, units))), self.outputs
        order = np.r_[:size, width : width + units, size : width - 1]
        return System(*(part[:, order] for part in rows))

    @property
    def radius(self) -> float:
        """Of the poles of its linear part."""
        step = np.eye(self.size) + self.pace * self.rates[:, : self.size]
        return float(np.abs(np.linalg.eigvals(step)).max())

    def with_states(self, own: np.ndarray, into: np.ndarray, out: Any = 0.0) -> "Plant":
        """More states, `ξ⁺ = own·ξ + into·[x; u]`, which add `out·ξ` to the outputs."""
        size, count = self.size, len(own)
        widened = lambda rows: np.insert(rows, [size] * count, 0, axis=1)
        rates = np.zeros((count, self.rates.shape[1]))
        rates[:, : self.width - 1] = into
        rates, outputs = widened(rates), widened(self.outputs)
        rates[:, size : size + count], outputs[:, size : size + count] = own - np.eye(count), out
        rates = np.concatenate([widened(self.rates), rates / self.pace])
        return Plant(rates, widened(self.arguments), outputs, self.pace)

    def grown(self, size: int, units: int, rng: np.random.Generator) -> "Plant":
        """The same map, with random states and units that nothing reads yet."""
        draw = lambda rows, cols: rng.normal(size=(rows, cols)) / np.sqrt(cols)
        count, rate = size - self.size, min(self.pace, 0.7)
        plant = self.with_states((1 - rate) * np.eye(count), rate * draw(count, self.width - 1))
        count = units - len(self.arguments)
        new = np.concatenate([draw(count, plant.width - 1), 0.7 * draw(count, 1)], axis=1)
        rates, outputs = (np.pad(x, ((0, 0), (0, count))) for x in (plant.rates, plant.outputs))
        return Plant(rates, np.concatenate([plant.arguments, new]), outputs, self.pace)

    def slowed_at_most(self, radius: float) -> "Plant":
        """A linear plant with its poles drawn in to this radius, if they are beyond it."""
        factor, rates = min(radius / max(self.radius, 1e-300), 1), self.rates.copy()
        rates[:, : self.size] *= factor
        rates[:, : self.size] -= (1 - factor) / self.pace * np.eye(self.size)
        return dataclasses.replace(self, rates=rates)

    def in_coordinates(self, basis: np.ndarray, origin: np.ndarray) -> "Plant":
        """For the state `ξ` with `x = basis·ξ + origin`. Its pace makes the rates about 1."""
        size, width, change = self.size, self.width, np.eye(self.rates.shape[1])
        change[:size, :size], change[:size, width - 1] = basis, origin
        rates = self.pace * np.linalg.solve(basis, self.rates @ change)
        pace = np.array(min(np.linalg.norm(rates[:, :size]) / size**0.5, 1.0))
        return Plant(
            rates / pace, self.arguments @ change[:width, :width], self.outputs @ change, pace
        )
