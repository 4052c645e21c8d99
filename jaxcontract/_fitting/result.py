"""What a fit returns, and what it shows meanwhile."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
from tqdm import tqdm

from .._networks.host import small_linear_algebra
from .._transforms.params import project_params, verify_params
from .workers import in_float64_on_the_cpu

Model = TypeVar("Model")
_BINDS = 2.0  # less is within the luck of a short record
_NEGLIGIBLE = 2e-3  # of the signals' spread


@dataclasses.dataclass(frozen=True)
class Fit(Generic[Model]):
    """A proved model, and what the proof cost. Print it for a summary.

    Each error is a root mean square on held-out data, with an entry for each channel, in its units.

    Attributes:
        model: The model, which `verify_params` has proved.
        error: Its error. On a short record, that of the cross-validated models that taught it.
        linear_error: The error of the best linear model.
        free_error: The error of the same model, trained on without the constraint.
        spread: The standard deviation of each channel.
        names: Each channel's name.
    """

    model: Model
    error: np.ndarray
    linear_error: np.ndarray
    free_error: np.ndarray
    spread: np.ndarray
    names: tuple[str, ...]

    def _share(self, error: np.ndarray) -> float:
        return float(np.sqrt(np.mean((error / self.spread) ** 2)))

    @property
    def binds(self) -> bool:
        """Whether the constraint more than doubles the error."""
        return self._share(self.error) > max(_BINDS * self._share(self.free_error), _NEGLIGIBLE)

    def __str__(self) -> str:
        rows = {
            "proved": self.error,
            "without the constraint": self.free_error,
            "linear": self.linear_error,
            "the signal's spread": self.spread,
        }
        widths = [max(len(name), 9) for name in self.names]
        line = lambda title, cells: (
            f"{title:<22}"
            + "".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths, strict=True))
        )
        lines = [line("held-out RMS error", self.names)]
        lines += [line(title, [f"{x:.3g}" for x in row]) for title, row in rows.items()]
        if not self.binds:
            return "\n".join([*lines, "The constraint costs little or nothing here."])
        factor = self._share(self.error) / self._share(self.free_error)
        return "\n".join([
            *lines,
            f"The constraint binds: it makes the error {factor:.2g} times as large. These data do",
            "not contract in a way that this model can prove. It is the best proved one found.",
        ])  # fmt: skip


def with_proof(model: Model) -> Model:
    """Rounding may have undone the fit's certificate. Weights move only if no other proves them."""
    if not (verdicts := verify_params(model := project_params(model))):
        raise RuntimeError(f"The fitted model could not be proved:\n{verdicts}")
    return model


@contextlib.contextmanager
def fitting(progress: bool) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that counts a step of a stage, with its error in standardised units."""
    layout = "{elapsed}, step {n}: {desc}"
    bar = tqdm(bar_format=layout, delay=2, mininterval=1, leave=False, disable=not progress)

    def show(stage: str, error: float) -> None:
        bar.set_description_str(f"{stage}; error {100 * error:.3g} %", refresh=False)
        bar.update()

    with bar, small_linear_algebra(), in_float64_on_the_cpu():
        yield show
