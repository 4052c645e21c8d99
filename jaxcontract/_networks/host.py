"""Call NumPy code in float64, also from inside `jit`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks for it)
import threadpoolctl

LARGEST_ENTRY = 1e30
_THREADS = threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def small_linear_algebra() -> Iterator[None]:
    # NumPy and SciPy each bring BLAS threads, which spin against each other 50 times over.
    with _THREADS.limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        yield


def in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def _to_bits(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ravel().view(np.uint32), tree)


def _from_bits(bits: Any, like: Any) -> Any:
    return jax.tree.map(lambda leaf, to: leaf.view(to.dtype).reshape(to.shape), bits, like)


def on_host(function: Callable, like: Any, *arguments: Any) -> Any:
    """The result has the shapes and dtypes of `like`. For wild arguments it is all infinite."""
    arguments = jax.lax.stop_gradient(arguments)
    describe = lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    given, wanted = jax.tree.map(describe, (arguments, like))

    def call(bits: Any) -> Any:
        with small_linear_algebra():
            values = in_float64(_from_bits(jax.tree.map(np.asarray, bits), given))
            is_tame = all(np.all(np.abs(leaf) < LARGEST_ENTRY) for leaf in jax.tree.leaves(values))
            unbounded = lambda: jax.tree.map(lambda to: np.full(to.shape, np.inf), wanted)
            result = function(*values) if is_tame else unbounded()
            return _to_bits(jax.tree.map(lambda x, to: np.asarray(x, to.dtype), result, wanted))

    # Numbers cross as bits: the callback's thread does not see a `with jax.enable_x64()`, and JAX
    # would round float64 there.
    bits, shapes = _to_bits(arguments), jax.eval_shape(_to_bits, wanted)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bits)):
        return _from_bits(jax.pure_callback(call, shapes, bits, vmap_method="sequential"), wanted)
    return jax.tree.map(jnp.asarray, _from_bits(call(bits), wanted))
