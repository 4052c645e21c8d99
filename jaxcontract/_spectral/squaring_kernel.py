"""`squarings` as one Pallas kernel for Hopper GPUs, on which a launch costs more than a product.

One block keeps `Y` in its registers. The tensor cores multiply float16, so `Y` is split into a high
and a low half, which together keep 22 bits. An entry too large for float16 makes the result NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from .gpu import KERNEL_SIZE

_SHAPE = (KERNEL_SIZE, KERNEL_SIZE)


def _kernel(start: Any, pairs: Any, result: Any, high: Any, low: Any) -> None:
    def multiply(total: Any) -> Array:
        for left, right in ((high, low), (low, high), (high, high)):
            plgpu.wgmma(total, left, right.transpose((1, 0)))
        return total[...]

    def square(index: Array, y: Array) -> Array:
        factor, shift = pairs[index, 0], pairs[index, 1]
        rounded = y.astype(high.dtype)
        high[...], low[...] = rounded, (y - rounded.astype(y.dtype)).astype(low.dtype)
        plgpu.commit_smem()
        y = factor * pl.run_scoped(multiply, plgpu.ACC(_SHAPE, y.dtype))
        rows, columns = (jax.lax.broadcasted_iota(jnp.int32, _SHAPE, axis) for axis in (0, 1))
        return jnp.where(rows == columns, y + shift, y)

    load: Any = plgpu.load  # its signature is another in jax 0.10, which never gets here
    y = load(start, layout=plgpu.Layout.WGMMA, optimized=False)
    result[...] = jax.lax.fori_loop(jnp.int32(0), jnp.int32(pairs.shape[0]), square, y)


def squarings(y: Float[Array, "n n"], pairs: Float[Array, "steps 2"]) -> Float[Array, "n n"]:
    for_tensor_cores = (plgpu.TilingTransform((8, KERNEL_SIZE)), plgpu.SwizzleTransform(128))
    half = plgpu.SMEM(_SHAPE, jnp.float16, transforms=for_tensor_cores)
    kernel = plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(_SHAPE, y.dtype),
        scratch_types=(half, half),
        kernel_name="squarings",
    )
    return kernel(jnp.pad(y, (0, KERNEL_SIZE - len(y))), pairs)[: len(y), : len(y)]
