"""What `identify` and `predict` share: reading a record, and simulating it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._models.driven_ode import DrivenODE
from ..experiments._files.columns import read_columns


class Record(NamedTuple):
    """Vectors by name."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]

    @classmethod
    def read(
        cls, path: str, inputs: Sequence[str], outputs: Sequence[str], rows: slice, optional: bool
    ) -> "Record":
        names = [*inputs, *outputs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]!r} is named twice among the inputs and outputs")
        found = read_columns(
            path, names, rows, may_lack=outputs, optional=outputs if optional else ()
        )
        # A MATLAB matrix stands for all its columns.
        among = lambda names: {
            key: column
            for key, column in found.items()
            if key in names or (key not in (*inputs, *outputs) and key.rpartition("[")[0] in names)
        }
        return cls(among(inputs), among(outputs))

    @property
    def u(self) -> np.ndarray:
        return np.stack(list(self.inputs.values()), axis=1)

    @property
    def y(self) -> np.ndarray:
        return np.stack(list(self.outputs.values()), axis=1)

    def simulated(self, model: DrivenODE, warm_up: int) -> np.ndarray:
        """From the state that the first outputs show, or without them from the learnt one."""
        u, state = self.u, None
        if warm_up and self.outputs and not np.isnan(self.y[:warm_up]).all():
            state = model.estimate_state(u[:warm_up], self.y[:warm_up])
        return np.asarray(model.simulate(u, state))
