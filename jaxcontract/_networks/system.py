"""A network's weights, and the same as one block matrix. `xp` is NumPy or `jax.numpy`."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._checks import check_matrix

MAX_UNITS = 4096  # states and hidden units together


class Weights(eqx.Module):
    """`x' = linear·[x; u] + MLP([x; u])` and `y = output·[x; u; last hidden layer]`.

    A part that is absent is `{}`, since `None` marks one that is frozen.
    """

    layers: tuple[Any, ...]
    linear: Any = eqx.field(default_factory=dict)  # may lack the columns for `u`
    output: Any = eqx.field(default_factory=dict)

    @property
    def has_linear(self) -> bool:
        return not isinstance(self.linear, dict)

    @property
    def has_output(self) -> bool:
        return not isinstance(self.output, dict)

    @property
    def dtype(self) -> Any:
        return self.layers[0].dtype

    @property
    def size(self) -> int:
        return self.layers[-1].shape[-2]

    @property
    def in_size(self) -> int:
        return self.layers[0].shape[-1] - self.size

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(layer.shape[-2] for layer in self.layers[:-1])


@dataclasses.dataclass(frozen=True)
class Units:
    """Factors on each input and on each output."""

    inputs: tuple[float, ...]
    outputs: tuple[float, ...]


def chain_fault(shapes: list[tuple[int, ...]], in_size: int) -> str | None:
    """Why layers with these shapes, applied as `A @ x`, do not map `[x; u]` to a rate of `x`."""
    for number, (given, taken) in enumerate(itertools.pairwise(shapes)):
        if given[-2] != taken[-1]:
            return f"layer {number} gives {given[-2]} values and the next takes {taken[-1]}"
    if shapes[0][-1] != shapes[-1][-2] + in_size:
        return (
            f"the first layer takes {shapes[0][-1]} values and the last gives {shapes[-1][-2]}, "
            f"with in_size={in_size}"
        )
    return None


def check_weights(weights: Weights) -> None:
    shapes = [layer.shape for layer in weights.layers]
    if len(shapes) < 2:
        raise ValueError("An MLP needs at least two layers. For σ(Ax + b), use Contraction.")
    for shape in shapes:
        check_matrix(shape, "A layer")
    if fault := chain_fault(shapes, max(weights.in_size, 0)):
        raise ValueError(f"The layers do not chain: {fault}.")
    stack, size, wide = shapes[0][:-2], weights.size, shapes[0][-1]
    if any(shape[:-2] != stack for shape in shapes):
        raise ValueError(f"The layers have different leading axes: {shapes}.")
    linear, output = weights.linear, weights.output
    if weights.has_linear and linear.shape not in ((*stack, size, size), (*stack, size, wide)):
        raise ValueError(f"linear has shape {linear.shape}, but the state has {size} entries.")
    if weights.has_output and output.shape[-1] != wide + weights.widths[-1]:
        raise ValueError(f"output has shape {output.shape}, which does not fit the layers.")
    if len({leaf.dtype for leaf in jax.tree.leaves(weights)}) > 1:
        raise TypeError("The weights of one field must all have the same dtype.")
    if (units := size + sum(weights.widths)) > MAX_UNITS:
        raise ValueError(f"The field has {units:,} states and units; the limit is {MAX_UNITS:,}.")


class System(NamedTuple):
    """Three block rows over the columns `[x; z; u]`, where `z` is all the hidden units."""

    rates: Any  # [F G B]
    arguments: Any  # [H J U], with J strictly lower triangular
    outputs: Any  # [C E D]

    @classmethod
    def of(cls, weights: Weights, leak: float, xp: Any) -> "System":
        size, (first, *deeper) = weights.size, weights.layers
        starts = [size, *(size + np.cumsum(weights.widths)).tolist()]
        end = starts[-1] + weights.in_size
        placed = lambda part, start: xp.pad(part, ((0, 0), (start, end - start - part.shape[1])))
        split = lambda part: placed(part[:, :size], 0) + placed(part[:, size:], starts[-1])
        *arguments, rates = split(first), *map(placed, deeper, starts)
        rates = rates - leak * xp.eye(size, end, dtype=first.dtype)
        rates = rates if not weights.has_linear else rates + split(weights.linear)
        outputs, wide = rates[:0], first.shape[1]
        if weights.has_output:
            outputs = split(weights.output[:, :wide]) + placed(weights.output[:, wide:], starts[-2])
        return cls(rates, xp.concatenate(arguments), outputs)

    @property
    def size(self) -> int:
        return len(self.rates)

    @property
    def closed_size(self) -> int:
        """The number of columns before those of `u`."""
        return self.size + len(self.arguments)

    def closed(self) -> "System":
        """Without its inputs and outputs."""
        rates, arguments, outputs = (rows[:, : self.closed_size] for rows in self)
        return System(rates, arguments, outputs[:0])

    def in_units(self, units: Units, xp: Any) -> "System":
        """The system from `units.inputs * u` to `units.outputs * y`."""
        inputs, outputs = (
            xp.asarray(factors, self.rates.dtype) for factors in dataclasses.astuple(units)
        )
        columns = xp.concatenate([xp.ones(self.closed_size, inputs.dtype), 1 / inputs])
        scaled = self._replace(outputs=outputs[:, None] * self.outputs)
        return System(*(rows * columns[None] for rows in scaled))

    def unrolled(self, step: float, count: int, xp: Any) -> "System":
        """One Euler step of it is `count` steps of length `step` of this one, with `u` held."""
        size, units, closed = self.size, len(self.arguments), self.closed_size
        every = xp.eye(self.rates.shape[1] + (count - 1) * units, dtype=self.rates.dtype)
        total, arguments, columns = 0 * every[:size], [], []
        for start in range(size, size + count * units, units):
            own, held = every[start : start + units], every[closed + (count - 1) * units :]
            columns.append(xp.concatenate([every[:size] + step * total, own, held]))
            arguments.append(self.arguments @ columns[-1])
            total = total + self.rates @ columns[-1]
        return System(total / count, xp.concatenate(arguments), self.outputs @ columns[0])
