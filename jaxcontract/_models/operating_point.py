"""A driven model's state from measurements, and its linear model at rest. Both run on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy  # which loads `signal`, a slow import, on first use

from .scaling import per_channel

_ROUNDS = 3
_SETTLING = 2000  # samples, to start the search for the equilibrium near it


def estimated_state(model: Any, inputs: Any, outputs: Any) -> np.ndarray:
    """The most likely one, if the states are about 1 in the model's own units."""
    inputs, outputs = np.asarray(inputs, np.float64), np.asarray(outputs, np.float64)
    if inputs.ndim != 2 or outputs.shape != (len(inputs), len(model.output_scale)):
        raise ValueError(
            f"inputs and outputs must have shapes (samples, {model.field.in_size}) and (samples, "
            f"{len(model.output_scale)}), got {inputs.shape} and {outputs.shape}."
        )
    known = ~np.isnan(outputs)
    if not (known.any() and np.isfinite(inputs).all() and np.isfinite(outputs[known]).all()):
        raise ValueError("The inputs must be finite, and so must some of the outputs.")
    with jax.enable_x64(True):
        wide, scale = optax.tree.cast(model, jnp.float64), np.array([model.output_scale])

        def residual(state: jax.Array, noise: float) -> jax.Array:
            errors = (wide.simulate(inputs, state / model.leak) - outputs) / scale
            return jnp.concatenate([errors[known], noise * state])

        value, slope = jax.jit(residual), jax.jit(jax.jacfwd(residual))
        state, noise = np.zeros(model.field.size), 0.1
        for _ in range(_ROUNDS):  # each gives a better guess at the noise
            found = scipy.optimize.least_squares(value, state, slope, args=(noise,), method="lm")
            state, noise = found.x, float(np.sqrt(np.mean(found.fun[: known.sum()] ** 2)))
    return state / model.leak


def linearized(model: Any, level: Any) -> "scipy.signal.StateSpace":
    level = np.array(per_channel(level, model.field.in_size, "u", positive=False))
    with jax.enable_x64(True):
        wide = optax.tree.cast(model, jnp.float64)
        step = lambda x, u: (wide.states(u[None], x)[1], wide.simulate(u[None], x)[0])
        slopes = jax.jit(jax.jacfwd(step, (0, 1)))
        near = np.asarray(wide.states(np.tile(level, (_SETTLING, 1)))[-1])
        drift = lambda x: (step(x, level)[0] - x, slopes(x, level)[0][0] - np.eye(len(x)))
        rest = scipy.optimize.root(drift, near, jac=True)
        if not np.linalg.norm(rest.fun) <= 1e-9 * (np.linalg.norm(rest.x) + 1 / model.leak):
            raise ValueError(f"No equilibrium was found under the constant input {level}.")
        (a, b), (c, d) = jax.tree.map(np.asarray, slopes(rest.x, level))
    return scipy.signal.StateSpace(a, b, c, d, dt=model.sample_time)
