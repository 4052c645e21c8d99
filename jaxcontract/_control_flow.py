"""Loops and branches that also work inside `jax.shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

_Tree = TypeVar("_Tree")


def vary_together(tree: _Tree) -> _Tree:
    """Inside `shard_map`, let every leaf vary over each mesh axis that any of them varies over."""
    axes_of = lambda leaf: jax.typeof(leaf).manual_axis_type.varying
    axes = sorted({axis for leaf in jax.tree.leaves(tree) for axis in axes_of(leaf)}, key=str)
    missing = lambda leaf: tuple(axis for axis in axes if axis not in axes_of(leaf))
    cast = lambda leaf: jax.lax.pcast(leaf, missing(leaf), to="varying")
    return jax.tree.map(cast, tree) if axes else tree


def error_if(value: _Tree, condition: Any, error: Any) -> _Tree:
    """`eqx.error_if`, with a message or a status. In `shard_map` it can pass on only a constant."""

    def check(tree: Any) -> Any:
        if isinstance(error, str):
            return eqx.error_if(tree, condition, error)
        return error.error_if(tree, condition)

    if not jax.sharding.get_abstract_mesh().manual_axes:
        return check(value)
    return optax.tree.where(check(jnp.bool_(True)), value, optax.tree.zeros_like(value))


def while_loop(
    is_running: Callable[[_Tree], Array], advance: Callable[[_Tree], _Tree], state: _Tree
) -> _Tree:
    """`lax.while_loop`. Whatever mesh axis the body varies over, some leaf of `state` must too."""
    body = lambda old: vary_together((old, advance(old)))[1]
    return jax.lax.while_loop(is_running, body, vary_together(state))


class _Counted(NamedTuple):
    state: Any
    step: Array


def bounded_loop(
    advance: Callable[[_Tree, Array], _Tree],
    state: _Tree,
    max_steps: ArrayLike,
    until: Callable[[_Tree], Array] = lambda _: jnp.bool_(False),
) -> _Tree:
    """Repeat `state = advance(state, step)` for step 0, 1, ..., or just `until(state)`."""
    is_running = lambda loop: (loop.step < max_steps) & ~until(loop.state)
    count = lambda loop: _Counted(advance(loop.state, loop.step), loop.step + 1)
    return while_loop(is_running, count, _Counted(state, jnp.int32(0))).state


@jax.custom_batching.custom_vmap
def _anywhere_in_batch(condition: Array) -> Array:
    return condition


_anywhere_in_batch.def_vmap(lambda _, __, batch: (_anywhere_in_batch(jnp.any(batch)), False))


def rarely(condition: ArrayLike, branch: Callable[[_Tree], _Tree], value: _Tree) -> _Tree:
    """`branch(value) if condition else value`. Unlike `lax.cond`, it still skips under `vmap`."""
    condition, value = vary_together((jnp.asarray(condition), value))
    take, skip = lambda: vary_together((value, branch(value)))[1], lambda: value
    each = lambda: jax.lax.cond(condition, take, skip)
    return jax.lax.cond(_anywhere_in_batch(condition), each, skip)


class _Bisection(NamedTuple):
    best: Any
    failing: Array
    passing: Array
    is_over: Array


def least_proved(
    attempt: Callable[[Array], Any], fallback: _Tree, smallest: Array, bisections: int
) -> _Tree:
    """`attempt(x)` for about the least `x` in [0, 1] at which it is `.proved`, or else `fallback`.

    It tries 0, then 1, and then bisects the logarithm of `x`, down to that of `smallest`.
    """

    def bisect(old: _Bisection, step: Array) -> _Bisection:
        middle = jnp.where(step < 2, 0, (old.failing + old.passing) / 2)
        trial = attempt(jnp.where(step == 0, 0, jnp.exp(middle)))
        passed = old._replace(best=trial, passing=middle, is_over=step == 0)
        failed = old._replace(failing=jnp.where(step < 2, old.failing, middle), is_over=step == 1)
        return optax.tree.where(trial.proved, passed, failed)

    start = _Bisection(fallback, jnp.log(smallest), jnp.zeros_like(smallest), jnp.bool_(False))
    return bounded_loop(bisect, start, 2 + bisections, until=lambda search: search.is_over).best
