"""`squarings` as one Pallas kernel for Hopper GPUs, on which a launch costs more than a product.

Each block of a cluster keeps one tile of `Y` in its registers. The tensor cores multiply float16,
so a tile is split into a high and a low half, which together keep 22 bits. An entry too large for
float16 makes the result NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

_TILE = 64
_HIGH, _LOW = pl.ds(0, _TILE), pl.ds(_TILE, _TILE)
_SPLIT_TILE = (2 * _TILE, _TILE)


def _kernel(start: Any, pairs: Any, result: Any, exchange: Any, *scratch: Any) -> None:
    own, fetched, has_arrived, all_published = scratch
    side = start.shape[0] // _TILE
    row, column = (0, 0) if side == 1 else _position(side)
    tile = pl.ds(row * _TILE, _TILE), pl.ds(column * _TILE, _TILE)

    def trade(turn: Array) -> None:
        # Two buffers take turns: no block can be two barriers ahead of one that is still reading.
        plgpu.copy_smem_to_gmem(own, exchange.at[turn, row, column])
        plgpu.wait_smem_to_gmem(0)
        plgpu.barrier_arrive(all_published.at[turn])
        plgpu.barrier_wait(all_published.at[turn])
        for k in range(side):
            for factor, panel in enumerate((row, column)):
                source = exchange.at[turn, panel, k]
                plgpu.copy_gmem_to_smem(source, fetched.at[k, factor], has_arrived.at[k])

    def multiply(total: Any) -> Array:
        for k in range(side):
            left = right = own
            if side > 1:
                plgpu.barrier_wait(has_arrived.at[k])
                left, right = fetched.at[k, 0], fetched.at[k, 1]
            for a, b in ((_LOW, _HIGH), (_HIGH, _LOW), (_HIGH, _HIGH)):
                plgpu.wgmma(total, left.at[a], right.at[b].transpose((1, 0)))
        return total[...]

    def square(index: Array, y: Array) -> Array:
        factor, shift = pairs[index, 0], pairs[index, 1]
        high = y.astype(jnp.float16)
        own[_HIGH], own[_LOW] = high, (y - high.astype(y.dtype)).astype(high.dtype)
        plgpu.commit_smem()
        if side > 1:
            trade(jax.lax.rem(index, jnp.int32(2)))
        y = factor * pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), y.dtype))
        i, j = (jax.lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in (0, 1))
        return jnp.where(i - j == (column - row) * _TILE, y + shift, y)

    load: Any = plgpu.load  # its signature is another in jax 0.10, which never gets here
    y = load(start.at[tile], layout=plgpu.Layout.WGMMA, optimized=False)
    result[tile] = jax.lax.fori_loop(jnp.int32(0), jnp.int32(pairs.shape[0]), square, y)


def _position(side: int) -> tuple[Any, Any]:
    block, count = jax.lax.axis_index("tiles"), jnp.int32(side)
    return jax.lax.div(block, count), jax.lax.rem(block, count)


def squarings(y: Float[Array, "n n"], pairs: Float[Array, "steps 2"]) -> Float[Array, "n n"]:
    n, side = len(y), pl.cdiv(len(y), _TILE)
    for_tensor_cores = (plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(128))
    shared = functools.partial(plgpu.SMEM, dtype=jnp.float16, transforms=for_tensor_cores)
    padded = jnp.pad(y, (0, side * _TILE - n))
    result, _ = plgpu.kernel(
        _kernel,
        out_type=(
            jax.ShapeDtypeStruct(padded.shape, y.dtype),
            jax.ShapeDtypeStruct((2, side, side, *_SPLIT_TILE), jnp.float16),
        ),
        scratch_types=(
            shared(_SPLIT_TILE),
            shared((side, 2, *_SPLIT_TILE)),
            plgpu.Barrier(num_arrivals=2, num_barriers=side),
            plgpu.ClusterBarrier(collective_axes=("tiles",), num_barriers=2),
        ),
        cluster=(side * side,),
        cluster_names=("tiles",),
        kernel_name="squarings",
    )(padded, pairs)
    return result[:n, :n]
