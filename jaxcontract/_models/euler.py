"""Fixed Euler steps. They use diffrax's solver without `diffeqsolve`, which doubles their cost."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
from jaxtyping import Array

Field = Callable[[Any, Array, Any], Array]

_MAX_UNROLL = 16  # beyond this, compile time grows and run time does not fall


def euler_steps(
    field: Field, state: Array, step: float, num_steps: int, args: Any = None
) -> tuple[Array, Array]:
    """The last state, and all the states after the first, for an autonomous field."""
    term, solver = diffrax.ODETerm(field), diffrax.Euler()

    def advance(state: Array, _: None) -> tuple[Array, Array]:
        # Every step is from 0 to h, so that its length is exactly the one in the proof.
        state = solver.step(term, 0.0, step, state, args, None, False)[0]
        return state, state

    return jax.lax.scan(advance, state, length=num_steps, unroll=min(num_steps, _MAX_UNROLL))
