"""Records cut to one length. Each piece gets a start state of its own, so none needs a washout."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

FOLDS = 7


class Segments(NamedTuple):
    """Arrays over `(segment, sample, channel)`, in standardised units."""

    inputs: np.ndarray
    targets: np.ndarray
    scored: np.ndarray  # false for padding, and where a target is missing or held out
    continues: np.ndarray  # for each segment, whether the one before leads into it

    @classmethod
    def cut(cls, inputs: list[np.ndarray], targets: list[np.ndarray], longest: int) -> "Segments":
        lengths = np.array([len(record) for record in inputs])
        # Twice the mean length bounds the padding, however unequal the records are.
        pieces = -(-lengths.max() // min(longest, 2 * int(lengths.mean())))
        length = -(-lengths.max() // pieces)

        def stacked(records: list[np.ndarray], fill: float) -> np.ndarray:
            pad = lambda x: np.pad(x, ((0, -len(x) % length), (0, 0)), constant_values=fill)
            return np.concatenate([pad(x) for x in records]).reshape(
                -1, length, records[0].shape[1]
            )

        padded = stacked(targets, np.nan)
        continues = np.concatenate([np.arange(0, total, length) > 0 for total in lengths])
        return cls(stacked(inputs, 0), np.nan_to_num(padded), ~np.isnan(padded), continues)

    def take(self, index: Any) -> "Segments":
        return Segments(*(array[index] for array in self))

    def only(self, mask: np.ndarray) -> "Segments":
        return self._replace(scored=self.scored & mask)

    def fold(self, number: int, rounds: int = 1) -> np.ndarray:
        """A mask for blocks of targets. Each segment's first sets its state, and is in no fold."""
        rank = np.cumsum(self.scored, axis=1)
        block = (rank - 1) * (1 + FOLDS * rounds) // np.maximum(rank[:, -1:], 1)
        return (block > 0) & ((block - 1) % FOLDS == number)

    def working_set(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        """The segments on which a model is chosen, so that only its last steps see them all."""
        count = max(samples // self.inputs.shape[1], 4)
        return np.sort(rng.permutation(np.flatnonzero(self.scored.any((1, 2))))[:count])

    def residual(self, outputs: np.ndarray) -> np.ndarray:
        return np.where(self.scored, self.targets - outputs, 0)

    def squares(self, outputs: np.ndarray) -> np.ndarray:
        """The sum of the squared errors, for each channel."""
        return np.sum(self.residual(outputs) ** 2, axis=(0, 1))

    def independent_samples(self, outputs: np.ndarray) -> float:
        """How many the residual is worth. A smooth one is soon fitted by chance."""
        _, length, channels = self.targets.shape
        memory = autocorrelation(self.residual(outputs).reshape(-1, channels))[: length // 8 + 1]
        return self.scored.sum() / (2 * np.sum(memory**2) - 1)


def autocorrelation(signal: np.ndarray) -> np.ndarray:
    """By lag, pooled over the channels."""
    products: Any = sum(scipy.signal.correlate(x, x)[len(x) - 1 :] for x in np.nan_to_num(signal).T)
    return products / products[0] if products[0] else np.ones(1)


@jax.jit
def simulate(model: Any, states: Any, inputs: Any) -> tuple[Any, Any]:
    """The last states and the outputs, for a model with `step(x, u) -> (next x, y)`."""
    return jax.vmap(lambda x, u: jax.lax.scan(lambda x, u: model.step(x, u), x, u))(states, inputs)


def outputs_of(model: Any, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return np.asarray(simulate(model, states, inputs)[1])


def chained(model: Any, states: np.ndarray, data: Segments) -> np.ndarray:
    """The start states with which each record is one unbroken simulation."""
    states = states.copy()
    for i in np.flatnonzero(data.continues):
        states[i] = np.asarray(simulate(model, states[i - 1 : i], data.inputs[i - 1 : i])[0])[0]
    return states
