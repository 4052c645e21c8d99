"""How a projection ended."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ._control_flow import error_if

_Tree = TypeVar("_Tree")


class Status(eqx.Enumeration):
    """The outcome of a projection. Compare with `==`; `Status[status]` is its message.

    After `successful` and `max_steps_reached` the matrix is admissible. After any other it is NaN.
    """

    successful: Any = ""
    max_steps_reached: Any = (
        "The solver stopped at max_steps. The matrix is admissible, but a nearer one may exist: "
        "raise max_steps."
    )
    nonfinite: Any = "The matrix contains NaN or Inf."
    empty_set: Any = (
        "No matrix is admissible for this delta: the set is empty or has no interior. Raise delta."
    )
    unreachable: Any = (
        "No diagonal perturbation reaches the Euler constraint: the off-diagonal entries are too "
        "large. Use perturbation='full', a smaller euler_step (more steps), or a larger delta; in "
        "training, weight decay or a lower learning rate keeps those entries small."
    )
    precision_exhausted: Any = (
        "Rounding errors are larger than the admissible set, so nothing can be proved in this "
        "dtype. Use float64, rescale the matrix, or raise delta or min_slope."
    )
    changed_after_proof: Any = (
        "The stored weights differ from those that keep_contractive last proved, and they are not "
        "admissible. keep_contractive must be last in optax.chain: after adam, weight decay, ema "
        "and any scaling. If you edited or loaded the weights, pass them through project_params."
    )


def proof_status(proved: Array) -> Status:
    """The status of a matrix that would be admissible in exact arithmetic."""
    return Status.where(proved, Status.successful, Status.precision_exhausted)


def _is_failure(codes: Any) -> Any:
    """For a status's codes, whether they are traced or in NumPy."""
    successful, cut_short = jax.tree.leaves((Status.successful, Status.max_steps_reached))
    return (codes != successful) & (codes != cut_short)


@jax.jit
def has_failed(status: Status) -> Array:
    return _is_failure(*jax.tree.leaves(status))


def raise_on_failure(value: _Tree, status: Status) -> _Tree:
    """Raise now if the status is known, otherwise when `value` is computed."""
    (codes,) = jax.tree.leaves(status)
    if isinstance(codes, jax.core.Tracer):
        return error_if(value, has_failed(status), status)
    # On the host, since another call to the device would cost a fifth of a small projection.
    codes = np.asarray(codes)
    failed = _is_failure(codes)
    if failed.any():
        index = tuple(int(i) for i in np.argwhere(failed)[0])
        message = Status[jax.tree.map(lambda _: np.asarray(codes[index]), status)]  # type: ignore
        raise ValueError(f"At batch index {index}: {message}" if index else message)
    return value
