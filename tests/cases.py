"""Constraints and loops that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcontract as jc


def constraint(m, h, delta=0.0, leak=0.0):
    return jc.Contraction(min_slope=m, euler_step=h, delta=delta, leak=leak)


FLOW, EULER = constraint(0.1, None, -0.2), constraint(0.1, 0.1, -0.2)
CONSTRAINTS = [
    FLOW,
    constraint(0.1, None),
    constraint(0.0, None, -0.2, leak=1.0),
    constraint(0.01, None, -0.2),
    constraint(0.5, None, 0.3),
    constraint(0.99, None, -0.2),
    constraint(1.0, None, -0.2),
    EULER,
    constraint(0.1, 0.1),
    constraint(0.0, 0.1, -0.2, leak=1.0),
    constraint(0.01, 0.1, -0.1),
    constraint(0.99, 0.1, -0.2),
    constraint(1.0, 0.1, 0.5),
    constraint(0.1, 0.5, -0.2, leak=2.0),  # h·leak = 1
    constraint(0.1, 0.5, -0.2, leak=3.0),
]
SELECT = {"where": lambda p: p["A"], "layout": "A@x"}
RUNTIME_ERRORS = (RuntimeError, ValueError)  # what an error inside jit arrives as


def approx(expected, **tolerances):
    """`pytest.approx`, which does not take JAX scalars."""
    return pytest.approx(
        float(expected), **{key: float(value) for key, value in tolerances.items()}
    )


def name(c):
    return f"m={c.min_slope},h={c.euler_step},δ={c.delta},leak={c.leak}"


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_spectrum(values):
    basis = np.linalg.qr(gaussian(len(values), len(values)).astype(float))[0]
    return (basis * values) @ basis.T


def node(c=EULER, n=6, seed=0, batch=()):
    """A weight on the boundary of the set."""
    result = jc.project(3 * gaussian(*batch, n, n, seed=seed), c, stacked=True)
    return jc.Contractive(result.matrix, result.certificate, c, stacked=True)


def pushes(params, steps, seed=0):
    """A gradient for each step: a steady outward push, with noise."""
    rng = np.random.default_rng(seed)
    draw = lambda p: (rng.normal(size=p.shape) + rng.normal(size=(steps, *p.shape))).astype(p.dtype)
    return jax.tree.map(lambda p: jnp.asarray(draw(p)), params)


def scan(optimizer, params, state, grads):
    """The last parameters and state, and the parameters after every step."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (params, state), grads)


def run(optimizer, params, steps=40):
    (_, state), history = scan(optimizer, params, optimizer.init(params), pushes(params, steps))
    return history, state
