"""Gradient attacks on one input. Use `jax.vmap` for a batch."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._checks import as_count
from ..._control_flow import bounded_loop, error_if
from ..._spectral.matrices import norm as length
from ..._spectral.rounding import tiny

Model = Callable[[Array], Float[Array, " classes"]]
Range = tuple[float, float] | None


class _Visit(NamedTuple):
    point: Array
    odds: Float[Array, ""]  # the log-odds against the label
    is_fooled: Bool[Array, ""]


class _Ascent(NamedTuple):
    point: Array
    best: _Visit


def _visit(model: Model, point: Array, label: ArrayLike) -> tuple[Array, _Visit]:
    """The gradient of the log-odds, and what the model says at this point.

    Cross-entropy is an increasing function of them, so the gradients point the same way. But that
    of cross-entropy underflows on a confident model, which would pass for robustness.
    """

    def odds(point: Array) -> tuple[Array, _Visit]:
        logits = model(point)
        is_label = jnp.arange(len(logits), dtype=jnp.int32) == jnp.asarray(label, jnp.int32)
        value = jax.nn.logsumexp(jnp.where(is_label, -jnp.inf, logits)) - logits[label]
        return value, _Visit(point, value, ~is_label[jnp.argmax(logits)])

    return jax.grad(odds, has_aux=True)(point)


class _Region(eqx.Module):
    """Where an attack may go."""

    x: Any = eqx.field(converter=jnp.asarray)
    size: Any = eqx.field(converter=jnp.asarray)
    norm: float = eqx.field(static=True)
    input_range: Range = eqx.field(static=True)

    def checked(self) -> "_Region":
        x, (low, high) = self.x, self.input_range or (-math.inf, math.inf)
        if self.norm not in (2, math.inf):
            raise ValueError(f"norm must be 2 or inf, got {self.norm!r}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"x must be floating-point, such as pixels / 255, but it is {x.dtype}.")
        x = error_if(x, ~(self.size >= 0), "The attack's size must not be negative.")
        # Clipping such an input would move it further than the attack may.
        message = f"x lies outside input_range={self.input_range}. Pass its range, or None."
        return replace(self, x=error_if(x, jnp.any((x < low) | (x > high)), message))

    def step(self, point: Array, direction: Array, stride: Array) -> Array:
        """The steepest step of this length along `direction`, brought back inside."""
        if self.norm == 2:
            change = point - self.x + stride * direction / (length(direction) + tiny(point))
            change = optax.projections.projection_l2_ball(
                change, self.size + 2 * tiny(point) ** 0.5
            )
        else:
            change = point - self.x + stride * jnp.sign(direction)
            change = optax.projections.projection_linf_ball(change, self.size)
        return jnp.clip(self.x + change, *self.input_range or (None, None))


@eqx.filter_jit
def _fgsm(model: Model, region: _Region, label: Array) -> Array:
    region = region.checked()
    return region.step(region.x, _visit(model, region.x, label)[0], region.size)


def fgsm(
    model: Model,
    x: ArrayLike,
    label: Int[ArrayLike, ""],
    size: ArrayLike,
    *,
    norm: float = math.inf,
    input_range: Range = (0.0, 1.0),
) -> Array:
    """One step of length `size` up the cross-entropy: the fast gradient sign method.

    Args:
        model: Any function from one input to its logits.
        x: One input.
        label: Its class.
        size: The largest change, in `norm`.
        norm: `jnp.inf` or `2`.
        input_range: What the result is clipped to, or `None`.
    """
    return _fgsm(model, _Region(x, size, norm, input_range), jnp.asarray(label))


@eqx.filter_jit
def _pgd(
    model: Model, region: _Region, label: Array, key: Array, num_steps: int, restarts: int
) -> Array:
    region = region.checked()
    x, (low, high) = region.x, region.input_range or (-math.inf, math.inf)

    def step(ascent: _Ascent, count: Array) -> _Ascent:
        point, best = ascent
        gradient, new = _visit(model, point, label)
        is_better = jnp.where(new.is_fooled == best.is_fooled, new.odds > best.odds, new.is_fooled)
        # An ℓ₂ step should not be spent on entries that cannot move.
        gradient = jnp.where(jnp.where(gradient > 0, point < high, point > low), gradient, 0)
        # Strides fall from the whole size to 0, and the last pass only scores the last point.
        stride = region.size * (1 - count.astype(x.dtype) / num_steps) ** 2
        return _Ascent(region.step(point, gradient, stride), optax.tree.where(is_better, new, best))

    def restart(best: _Visit, index: Array) -> _Visit:
        noise = jax.random.uniform(jax.random.fold_in(key, index), x.shape, x.dtype, -1, 1)
        stride = jnp.where(index == 0, 0, region.size * (1 if region.norm == 2 else jnp.abs(noise)))
        return bounded_loop(step, _Ascent(region.step(x, noise, stride), best), num_steps + 1).best

    return jax.lax.stop_gradient(bounded_loop(restart, _visit(model, x, label)[1], restarts).point)


def pgd(
    model: Model,
    x: ArrayLike,
    label: Int[ArrayLike, ""],
    size: ArrayLike,
    *,
    key: PRNGKeyArray | None = None,
    norm: float = math.inf,
    num_steps: int = 20,
    restarts: int = 2,
    input_range: Range = (0.0, 1.0),
) -> Array:
    """Projected gradient ascent. It returns the most harmful point that it visits.

    The first run starts at `x` with a full step, so in the ∞-norm it is never weaker than `fgsm`.
    The other runs start at random.

    Args:
        model: Any function from one input to its logits.
        x: One input.
        label: Its class.
        size: The largest change, in `norm`.
        key: The random key for the restarts; a fixed one by default.
        norm: `jnp.inf` or `2`.
        num_steps: The steps in each run.
        restarts: The number of runs.
        input_range: What every point is clipped to, or `None`.
    """
    counts = as_count(num_steps, "num_steps"), as_count(restarts, "restarts")
    key = jax.random.key(0) if key is None else key
    return _pgd(model, _Region(x, size, norm, input_range), jnp.asarray(label), key, *counts)
