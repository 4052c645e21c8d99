"""Blocks on the patches of an image. Patches do not overlap, so one small matrix bounds all."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks import as_count
from .._nodes.abstract import matrix_of
from .._nodes.norm_capped import NormCapped
from .._spectral.matrices import norm
from .activations import AbstractActivation, ReLU
from .block import AbstractBlock
from .chain import Affine
from .potential_ode import PotentialODE, orthonormal_start

Image = Float[Array, "height width channels"]


def _as_image(block: Any, x: Any, values_in_patch: int) -> Image:
    x, channels = jnp.asarray(x), values_in_patch // block.patch**2
    if x.ndim != 3 or x.shape[2] != channels:
        raise ValueError(
            f"{type(block).__name__} takes one image of shape (height, width, {channels}), got "
            f"{x.shape}. For a batch, use jax.vmap."
        )
    return x


def _as_patches(x: Image, patch: int) -> Image:
    """An image whose pixels are the patches of `x`."""
    rows, cols, channels = x.shape[0] // patch, x.shape[1] // patch, x.shape[2]
    tiles = x.reshape(rows, patch, cols, patch * channels).swapaxes(1, 2)
    return tiles.reshape(rows, cols, patch * patch * channels)


def _from_patches(x: Image, patch: int) -> Image:
    rows, cols, size = x.shape
    tiles = x.reshape(rows, cols, patch, size // patch).swapaxes(1, 2)
    return tiles.reshape(rows * patch, cols * patch, size // patch**2)


def _on_each(function: Any, x: Image) -> Array:
    values = jax.vmap(function)(x.reshape(-1, x.shape[2]))
    return values.reshape(*x.shape[:2], *values.shape[1:])


def _rounding_error(block: AbstractBlock, patches: Image, reach: Array) -> Float[Array, ""]:
    return norm(_on_each(lambda patch: block.rounding_error(patch, reach), patches))


class Downsample(AbstractBlock):
    """An orthonormal map from each patch to one pixel, with a bias.

    It takes an image of shape `(height, width, channels)`, and pads it with zeros to whole patches.

    Example:
        >>> block = jc.Downsample(3, 24, patch=4, key=jax.random.key(0))
        >>> block(jnp.ones((32, 30, 3))).shape
        (8, 8, 24)
    """

    weight: NormCapped
    bias: Float[Array, " out_channels"]
    patch: int = eqx.field(static=True)

    def __init__(self, in_channels: int, out_channels: int, *, key: PRNGKeyArray, patch: int = 2):
        """Start from a random map.

        Args:
            in_channels: Those of the input.
            out_channels: Those of the output. With fewer than a patch has values, the map learns
                which to keep.
            key: The random key for the weight.
            patch: The side of a patch. With 1 it only changes the channels.
        """
        self.patch, rows = as_count(patch, "patch"), as_count(out_channels, "out_channels")
        cols = as_count(in_channels, "in_channels") * self.patch**2
        self.weight = NormCapped(orthonormal_start(key, rows, cols, 1.0), 1.0, orthonormal=True)
        self.bias = jnp.zeros(rows)

    def __check_init__(self) -> None:
        _check_patch(self.patch, self._map.weight.shape[-1])

    @property
    def _map(self) -> Affine:
        return Affine(matrix_of(self.weight), self.bias)

    def _patches(self, x: Any) -> Image:
        x = _as_image(self, x, self._map.weight.shape[-1])
        margins = [(extra // 2, extra - extra // 2) for extra in (-n % self.patch for n in x.shape)]
        return _as_patches(jnp.pad(x, [*margins[:2], (0, 0)]), self.patch)

    def __call__(self, x: Any, *, key: Any = None) -> Image:
        return _on_each(self._map, self._patches(x))

    def nodes(self) -> dict:
        return {"weight": self.weight if isinstance(self.weight, NormCapped) else None}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return self._map.lipschitz(exact_flow)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        return _rounding_error(self._map, self._patches(x), reach)


class PatchODE(AbstractBlock):
    """One step of a `PotentialODE` on each patch of an image: a non-expansive convolution.

    It takes an image of shape `(height, width, channels)`. Pixels outside whole patches pass as
    they are, so alternate `shift=0` and `shift=1` to let all neighbours meet.

    Attributes:
        block: The `PotentialODE` that the patches share.

    Example:
        >>> block = jc.PatchODE(8, shift=1, key=jax.random.key(0))
        >>> print(block(jnp.ones((7, 7, 8))).shape, f"{jc.lipschitz_bound(block):.3f}")
        (7, 7, 8) 1.000
    """

    block: PotentialODE
    patch: int = eqx.field(static=True)
    shift: int = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        *,
        key: PRNGKeyArray,
        patch: int = 2,
        shift: int = 0,
        hidden: int | None = None,
        activation: AbstractActivation = ReLU(),  # noqa: B008  (immutable)
        start_bias: float = 0.0,
    ):
        """Start from a random orthonormal weight.

        Args:
            channels: Those of the image.
            key: The random key for the weight.
            patch: The side of a patch.
            shift: How far down and to the right the first patch starts.
            hidden: As in `PotentialODE`; by default half the values in a patch.
            activation: As in `PotentialODE`.
            start_bias: As in `PotentialODE`.
        """
        self.patch, self.shift = as_count(patch, "patch"), shift
        width = as_count(channels, "channels") * self.patch**2
        self.block = PotentialODE(
            width, key=key, hidden=max(width // 2, 1) if hidden is None else hidden,
            activation=activation, t1=2.0, num_steps=1, start_bias=start_bias,
        )  # fmt: skip

    def __check_init__(self) -> None:
        if not isinstance(self.block, PotentialODE) or self.block.num_steps != 1:
            raise TypeError("A PatchODE holds a PotentialODE that takes one step.")
        _check_patch(self.patch, self.block.width)
        if not isinstance(self.shift, int) or not 0 <= self.shift < self.patch:
            raise ValueError(f"shift must be from 0 to {self.patch - 1}, got {self.shift!r}.")

    def _covered(self, x: Image) -> tuple[slice, ...]:
        return tuple(slice(self.shift, n - (n - self.shift) % self.patch) for n in x.shape[:2])

    def __call__(self, x: Any, *, key: Any = None) -> Image:
        x = _as_image(self, x, self.block.width)
        covered = self._covered(x)
        step = lambda patch: self.block.step * self.block.vector_field(0.0, patch)
        change = _from_patches(_on_each(step, _as_patches(x[covered], self.patch)), self.patch)
        # Writing the patches back into the image would take half as long again.
        rims = [(part.start, n - part.stop) for part, n in zip(covered, x.shape, strict=False)]
        return x + jnp.pad(change, [*rims, (0, 0)])

    def nodes(self) -> dict:
        return {}

    def lipschitz(self, exact_flow: bool) -> Float[Array, ""]:
        return jnp.maximum(self.block.lipschitz(exact_flow), 1)

    def rounding_error(self, x: Array, reach: Array) -> Float[Array, ""]:
        return _rounding_error(self.block, _as_patches(x[self._covered(x)], self.patch), reach)


def _check_patch(patch: int, width: int) -> None:
    if width % as_count(patch, "patch") ** 2:
        raise ValueError(f"A weight with {width} columns fits no patch of {patch} × {patch}.")
