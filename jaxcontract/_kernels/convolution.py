"""`Convolution`: how a kernel is applied, and the frequencies whose matrices bound it."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from .._checks import MAX_SIZE, as_count, check_layout

Taps = Float[Array, "taps rows cols"]

_PADDINGS = ("SAME", "VALID", "CIRCULAR")
_GRID_PER_TAP = 20  # a long axis gets so many frequencies for each tap beside the middle one
_MAX_VALUES = 2**30  # in the matrices of all frequencies


def _phases_along(taps: int, period: int) -> Complex[np.ndarray, "frequencies taps"]:
    """`exp(iωk)` for a circular convolution of this period, or a bound for every period.

    A nonnegative kernel `F` of low degree interpolates: the matrix at any frequency is an average
    of those on a coarse grid, once tap `k` is divided by `F`'s Fourier coefficient `k`.
    """
    offsets = np.arange(taps) - (taps - 1) // 2
    count, weights = max(_GRID_PER_TAP * offsets[-1], 1), np.ones(taps)
    if period > count:
        # The Fejér-Korovkin kernel, whose first coefficient is the largest possible.
        root = np.sin(np.linspace(0, np.pi, count - offsets[-1] + 2)[1:-1])
        coefficients = np.correlate(root, root, "full")[len(root) - 1 :]
        weights = coefficients[0] / coefficients[np.abs(offsets)]
    count = min(count, period)
    return weights * np.exp(2j * np.pi * (np.outer(np.arange(count), offsets) % count) / count)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The fields are those of `Kernel`, and the `layout` of `keep_contractive`."""

    layout: str
    input_size: tuple[int, ...]
    padding: str = "SAME"
    stride: Any = 1

    def __post_init__(self) -> None:
        check_layout(self.layout)
        counts = lambda name: tuple(
            as_count(n, name) for n in np.ravel(getattr(self, name)).tolist()
        )
        size, stride = counts("input_size"), counts("stride")
        if len(size) not in (1, 2) or len(stride) not in (1, len(size)):
            raise ValueError(
                "input_size must be (length,) or (height, width), without the channels, and stride "
                f"one number or one for each. Got {size} and {stride}."
            )
        object.__setattr__(self, "input_size", size)
        object.__setattr__(self, "stride", stride * (len(size) // len(stride)))
        if self.padding not in _PADDINGS:
            raise ValueError(
                f"padding must be 'SAME' or 'VALID', for zeros, or 'CIRCULAR'. {self.padding!r} is "
                "not covered: a padding that repeats pixels can amplify more."
            )
        if self.is_circular and any(np.mod(size, self.stride)):
            raise ValueError(f"With circular padding, stride {stride} must divide the size {size}.")

    @property
    def is_circular(self) -> bool:
        return self.padding == "CIRCULAR"

    @property
    def rank(self) -> int:
        """The number of axes of one kernel."""
        return len(self.input_size) + 2

    def _in_order(self, kernel: Any) -> Any:
        """One kernel with the axes (*space, out, in)."""
        if kernel.ndim != self.rank:
            raise ValueError(
                f"A kernel has shape {kernel.shape}, not that of one kernel for inputs of size "
                f"{self.input_size}. For a stack of models, use jax.vmap or jax.lax.scan."
            )
        return kernel.mT if self.layout == "x@A" else jnp.moveaxis(kernel, (0, 1), (-2, -1))

    def sizes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
        """A kernel's extent in space, and its channels out and in."""
        shape = shape[-self.rank :]
        if self.layout == "x@A":
            return shape[:-2], shape[-1], shape[-2]
        return shape[2:], shape[0], shape[1]

    def check(self, shape: tuple[int, ...], name: str, stacked: bool) -> None:
        if len(shape) < self.rank or (len(shape) > self.rank and not stacked) or 0 in shape:
            raise ValueError(
                f"{name} has shape {shape}, but a kernel for inputs of size {self.input_size} has "
                f"{self.rank} axes. If the leading ones are separate layers, pass stacked=True."
            )
        extent, rows, cols = self.sizes(shape)
        if any(taps > 2 * n + 1 for taps, n in zip(extent, self.input_size, strict=True)):
            raise ValueError(
                f"With layout={self.layout!r}, {name} has {extent} taps, far more than its input "
                "has pixels. Equinox's kernels are 'A@x', and Flax's are 'x@A'."
            )
        count = math.prod(min(n + k, _GRID_PER_TAP * k) for n, k in self._coarse(extent)) / 2
        cols *= math.prod(map(min, extent, self.stride))
        if (
            count * max(rows * cols, math.prod(extent)) > _MAX_VALUES
            or min(rows, cols) > MAX_SIZE / 2
        ):
            raise ValueError(
                f"{name} has shape {shape}. Its frequencies' matrices would be past the limit of "
                f"{_MAX_VALUES:,} values together, or of {MAX_SIZE // 2} rows."
            )

    def check_field(self, shape: tuple[int, ...], name: str) -> None:
        """For `σ(K∗x + b)`, each output must lie on its input."""
        extent, rows, cols = self.sizes(shape)
        if rows != cols or not all(np.mod(extent, 2)):
            raise ValueError(
                f"A contraction needs as many channels out as in, and an odd number of taps. With "
                f"layout={self.layout!r}, {name} has {rows} out, {cols} in and {extent} taps."
            )
        if self.padding == "VALID" or max(self.stride) > 1:
            raise ValueError("A contraction needs stride 1, and 'SAME' or 'CIRCULAR' padding.")

    def check_describes(self, layer: Any, is_field: bool) -> None:
        """Refuse a layer of Equinox's that does something else."""
        if not isinstance(layer, eqx.nn.Conv) or max(*layer.dilation, layer.groups) > 1:
            raise ValueError("Dilated, grouped and transposed convolutions are not covered.")
        found = "A@x", layer.stride, layer.padding_mode
        if found != (self.layout, self.stride, "CIRCULAR" if self.is_circular else "ZEROS"):
            raise ValueError(
                f"The layer has the layout, stride and padding {found}, but {self} was stated. "
                "Only zero and circular padding are covered."
            )
        pads: Any = layer.padding
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(self.input_size, layer.kernel_size, self.stride, pads)
        for taps, pad in zip(layer.kernel_size, pads, strict=True):
            if is_field and tuple(pad) != (taps // 2,) * 2:
                raise ValueError(f"A contraction needs padding='SAME', and the layer has {pads}.")
            if self.is_circular and sum(pad) >= taps:
                raise ValueError(
                    f"A circular padding of {pads} repeats outputs: it is not covered."
                )

    def _coarse(self, extent: tuple[int, ...]) -> list[tuple[int, int]]:
        """For each axis, the pixels and the taps, counted in strides."""
        axes = zip(self.input_size, extent, self.stride, strict=True)
        # Zero padding is a corner of a circular convolution whose taps cannot reach around.
        return [(-(-(n + (k - 1) * (not self.is_circular)) // s), -(-k // s)) for n, k, s in axes]

    def taps(self, kernel: Array) -> Taps:
        """The same operator with stride 1, on an input whose pixels are patches of one stride."""
        kernel = self._in_order(kernel)
        for axis, stride in enumerate(self.stride):
            kernel = jnp.moveaxis(kernel, axis, -1)
            width = min(stride, kernel.shape[-1])
            kernel = jnp.pad(kernel, [(0, 0)] * (self.rank - 1) + [(0, -kernel.shape[-1] % width)])
            kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:-1], -1, width), -2, axis)
            kernel = kernel.reshape(*kernel.shape[:-2], -1)
        return kernel.reshape(-1, *kernel.shape[-2:])

    def kernel(self, taps: Taps, like: Array) -> Array:
        """The inverse of `taps`."""
        return jax.linear_transpose(self.taps, like)(taps)[0]

    def _grids(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        return [_phases_along(taps, size) for size, taps in self._coarse(self.sizes(shape)[0])]

    def phases(self, shape: tuple[int, ...]) -> Complex[np.ndarray, "frequencies taps"]:
        """Each row, times the taps, is one matrix. No input is amplified more than by the worst."""
        first, *rest = self._grids(shape)
        # The other half are the conjugates of these.
        return functools.reduce(np.kron, rest, first[: len(first) // 2 + 1])

    def frequency(self, shape: tuple[int, ...], row: int) -> np.ndarray:
        """That of a row of `phases`, in radians for each stride along each axis."""
        counts = [len(grid) for grid in self._grids(shape)]
        return 2 * np.pi * np.array(np.unravel_index(row, counts)) / counts

    @property
    def channel_axis(self) -> int:
        """Of one input."""
        return -1 if self.layout == "x@A" else 0

    def __call__(self, kernel: Array, x: Any) -> Array:
        """Convolve one input, which is refused unless the frequencies cover it."""
        kernel, x = self._in_order(kernel), jnp.asarray(x)
        given, x = x.shape, jnp.moveaxis(x, self.channel_axis, -1)
        if x.ndim != self.rank - 1 or x.shape[-1] != kernel.shape[-1]:
            raise ValueError(
                f"The kernel takes one input of size {self.input_size} with {kernel.shape[-1]} "
                f"channels on axis {self.channel_axis}, got {given}. For a batch, use jax.vmap."
            )
        spare = np.subtract(self.input_size, x.shape[:-1])
        if any(spare != 0 if self.is_circular else spare < 0):
            raise ValueError(
                f"The proof is for inputs of size {self.input_size}"
                f"{'' if self.is_circular else ' or smaller'}, and this one is {x.shape[:-1]}."
            )
        if self.is_circular:
            x = jnp.pad(x, [*(((k - 1) // 2, k // 2) for k in kernel.shape[:-2]), (0, 0)], "wrap")
        dtype, space = jnp.result_type(x, kernel), "HW"[: self.rank - 2]
        y = jax.lax.conv_general_dilated(
            x[None].astype(dtype), kernel.mT.astype(dtype), self.stride,
            "VALID" if self.is_circular else self.padding,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        )  # fmt: skip
        return jnp.moveaxis(y[0], -1, self.channel_axis)
