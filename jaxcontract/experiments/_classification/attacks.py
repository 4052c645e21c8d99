"""Gradient attacks on one input. Use `jax.vmap` for a batch."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._checks import as_count
from ..._spectral.matrices import norm as length
from ..._spectral.rounding import tiny

Model = Callable[[Array], Float[Array, " classes"]]
Range = tuple[float, float] | None


def _rivalry(model: Model, x: Array, label: ArrayLike) -> tuple[Array, Array]:
    """The log-odds against the label, and whether the model is fooled.

    Cross-entropy is an increasing function of it, so their gradients point the same way. But the
    gradient of cross-entropy underflows on a confident model, which would pass for robustness.
    """
    logits = model(x)
    is_label = jnp.arange(len(logits), dtype=jnp.int32) == jnp.asarray(label, jnp.int32)
    odds = jax.nn.logsumexp(jnp.where(is_label, -jnp.inf, logits)) - logits[label]
    return odds, ~is_label[jnp.argmax(logits)]


def _steepest(gradient: Array, norm: float) -> Array:
    if norm not in (2, math.inf):
        raise ValueError(f"norm must be 2 or inf, got {norm!r}.")
    return gradient / (length(gradient) + tiny(gradient)) if norm == 2 else jnp.sign(gradient)


def _checked(x: Array, size: Array, input_range: Range) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be floating-point, such as pixels / 255, but it is {x.dtype}.")
    x = eqx.error_if(x, ~(size >= 0), "The attack's size must not be negative.")
    if input_range is None:
        return x
    # Clipping such an input would move it further than the attack may.
    is_outside = jnp.any((x < input_range[0]) | (x > input_range[1]))
    return eqx.error_if(
        x, is_outside, f"x lies outside input_range={input_range}. Pass its range, or None."
    )


def _confined(point: Array, x: Array, size: Array, norm: float, input_range: Range) -> Array:
    change = point - x
    if norm == 2:
        change = optax.projections.projection_l2_ball(change, size + 2 * tiny(x) ** 0.5)
    else:
        change = optax.projections.projection_linf_ball(change, size)
    return x + change if input_range is None else jnp.clip(x + change, *input_range)


@eqx.filter_jit
def _fgsm(
    model: Model, x: Array, label: Array, size: Array, norm: float, input_range: Range
) -> Array:
    x = _checked(x, size, input_range)
    gradient, _ = jax.grad(_rivalry, argnums=1, has_aux=True)(model, x, label)
    return _confined(x + size * _steepest(gradient, norm), x, size, norm, input_range)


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
    return _fgsm(model, jnp.asarray(x), jnp.asarray(label), jnp.asarray(size), norm, input_range)


@eqx.filter_jit
def _pgd(
    model: Model,
    x: Array,
    label: Array,
    size: Array,
    key: Array,
    norm: float,
    input_range: Range,
    counts: tuple[int, int],
) -> Array:
    x, (num_steps, restarts) = _checked(x, size, input_range), counts

    def step(carry: tuple, stride: Array) -> tuple[tuple, None]:
        point, best = carry
        (odds, fooled), gradient = jax.value_and_grad(_rivalry, 1, has_aux=True)(
            model, point, label
        )
        is_better = jnp.where(fooled == best[2], odds > best[1], fooled)
        if input_range is not None:  # an ℓ₂ step should not be spent on entries that cannot move
            gradient = jnp.where(
                jnp.where(gradient > 0, point < input_range[1], point > input_range[0]), gradient, 0
            )
        moved = _confined(point + stride * _steepest(gradient, norm), x, size, norm, input_range)
        return (moved, optax.tree.where(is_better, (point, odds, fooled), best)), None

    # Strides fall from the whole size to 0, and the last pass only scores the last point.
    strides = size * jnp.linspace(1, 0, num_steps + 1, dtype=x.dtype) ** 2

    def restart(best: tuple, index: Array) -> tuple[tuple, None]:
        noise = jax.random.uniform(jax.random.fold_in(key, index), x.shape, x.dtype, -1, 1)
        noise = _steepest(noise, norm) if norm == 2 else noise
        start = _confined(x + jnp.where(index == 0, 0, size * noise), x, size, norm, input_range)
        return jax.lax.scan(step, (start, best), strides)[0][1], None

    worst = (x, jnp.array(-jnp.inf, jax.eval_shape(model, x).dtype), jnp.bool_(False))
    return jax.lax.scan(restart, worst, jnp.arange(restarts))[0][0]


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
    return _pgd(
        model, jnp.asarray(x), jnp.asarray(label), jnp.asarray(size), key, norm, input_range, counts
    )
