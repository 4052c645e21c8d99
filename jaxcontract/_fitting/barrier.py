"""The constraint as a term of the loss: `-log det(-K)`, over the weights and their certificate.

Projecting after each step stalls where the constraint binds. A barrier lets Newton's method see
the boundary, and every iterate is proved.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .._networks.constraint import MAX_OVERSHOOT, MLPContraction
from .._networks.inequality import Certificate, Frame, Inequality
from .._networks.search import Network
from .._networks.system import System, Units


class Proof(NamedTuple):
    """A certificate in coordinates that are valid for any numbers. The metric is triangular."""

    log_diagonal: Any
    shear: Any
    log_scales: Any

    @classmethod
    def of(cls, metric: np.ndarray, scales: np.ndarray) -> "Proof":
        upper = np.linalg.cholesky(metric.T @ metric).T
        diagonal = np.diag(upper)
        shear = (upper / diagonal[:, None])[np.triu_indices(len(upper), 1)]
        return cls(np.log(diagonal), shear, np.log(scales))

    def certificate(self) -> Certificate:
        size = len(self.log_diagonal)
        unit = jnp.eye(size).at[np.triu_indices(size, 1)].set(self.shear)
        return Certificate(jnp.exp(self.log_diagonal)[:, None] * unit, jnp.exp(self.log_scales), 1)


class Barrier(eqx.Module):
    """For a model with a `system()`, in which one sample, or its own time scale, is the unit."""

    delta: np.ndarray
    euler_step: float | None = eqx.field(static=True)
    cap: Units | None = eqx.field(static=True, default=None)  # the gain is at most 1 in these

    def _system(self, model: Any, xp: Any) -> System:
        system = model.system(xp)
        return system.closed() if self.cap is None else system.in_units(self.cap, xp)

    def _slack(self, model: Any, proof: Proof) -> jax.Array:
        growth = jnp.expm1(2 * self.delta) if self.euler_step else 2 * self.delta
        inequality = Inequality(self.euler_step or 0.0, 0.0, growth)
        frame = Frame.of(proof.certificate(), jnp)
        return -inequality.matrix(self._system(model, jnp), frame, jnp)

    @jax.jit
    def value(self, model: Any, proof: Proof) -> jax.Array:
        """NaN outside the set."""
        return -2 * jnp.sum(jnp.log(jnp.diag(jnp.linalg.cholesky(self._slack(model, proof)))))

    @jax.jit
    def linearised(self, model: Any, proof: Proof) -> tuple[jax.Array, jax.Array]:
        """The gradient, and a `J` for which `JᵀJ` is the Gauss-Newton Hessian."""
        flat, unravel = ravel_pytree((model, proof))
        whiten = jnp.linalg.inv(jnp.linalg.cholesky(self._slack(model, proof)))
        changes = jax.jacfwd(lambda v: whiten @ self._slack(*unravel(v)) @ whiten.T)(flat)
        rows, cols = np.triu_indices(len(whiten))
        return -jnp.trace(changes), changes[rows, cols] * np.sqrt(2 - (rows == cols))[:, None]

    def entered(self, model: Any) -> tuple[Any, Proof] | None:
        """With a certificate, if the search finds one. For a gain, the outputs may shrink."""
        constraint = MLPContraction(
            euler_step=self.euler_step, delta=float(self.delta), max_overshoot=MAX_OVERSHOOT
        )
        system, growth = self._system(model, np), float(constraint.growth(np.float64))
        network = Network(system, (len(system.arguments),), constraint)
        bound, excess = network.least_growth(enough=2 * growth), 1.0
        if not bound.level < growth:
            return None
        if self.cap is not None:
            bound = network.least_squared_gain(growth, bound.certificate)
            excess = max(1.01 * bound.level, 1) ** 0.5
            model = dataclasses.replace(model, outputs=model.outputs / excess)
        if not np.isfinite(excess):
            return None
        proof = Proof.of(bound.certificate.metric / excess, bound.certificate.scales / excess)
        # The search gives a unit that nothing reads a tiny scale, under which it could never wake.
        is_idle = ~system.rates[:, system.size : system.closed_size].any(axis=0)
        is_inside = lambda proof: np.isfinite(self.value(model, proof))
        raised = lambda by: proof._replace(log_scales=proof.log_scales + by * is_idle)
        most = next((by for by in np.arange(30, -0.1, -0.25) if is_inside(raised(by))), None)
        return None if most is None else (model, raised(max(most - 0.5, 0)))
