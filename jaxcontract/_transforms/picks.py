"""What `where` can pick, and the temporary node that each pick becomes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._constraint import Contraction
from .._kernels.convolution import Convolution
from .._models.activations import Activation
from .._networks.constraint import MLPContraction
from .._networks.system import Weights, chain_fault
from .._nodes.capped_kernel import CappedKernel
from .._nodes.contractive import PickedMatrix
from .._nodes.contractive_kernel import PickedKernel
from .._nodes.network import ContractiveNetwork
from .._nodes.norm_capped import NormCap, NormCapped

_ABSENT = ()  # not `None`, which is what a frozen weight looks like


@dataclasses.dataclass(frozen=True)
class Marker:
    """Stands in for a leaf while `where` runs. Positions agree where key paths may not (NNX)."""

    index: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(frozen=True)
class Layers:
    """What `where` returns for an `MLPContraction`: the weights of `x' = linear·x + MLP(x)`.

    Attributes:
        weights: The layers' matrices in the order that they are applied, without the biases; or an
            `eqx.nn.MLP`, whose activations are then checked too.
        linear: The square matrix of the linear term, if there is one. It cannot be frozen.
        in_size: If the first layer takes `concatenate([x, u])`, the size of `u`, time included.

    Example:
        >>> layer = lambda seed, *shape: jax.random.normal(jax.random.key(seed), shape)
        >>> params = {"weights": [layer(0, 8, 2), layer(1, 2, 8)], "F": layer(2, 2, 2)}
        >>> constraint = jc.MLPContraction(euler_step=None, delta=-0.02)
        >>> select = dict(where=lambda p: jc.Layers(p["weights"], linear=p["F"]), layout="A@x")
        >>> params = jc.project_params(params, constraint, **select)
        >>> jc.verify_params(params, constraint, **select).status
        'proved'
    """

    weights: Any
    linear: Any = _ABSENT
    in_size: int = 0


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What `where` returns for a convolution, under a `NormCap` or a `Contraction`.

    With `layout="A@x"` its axes are Equinox's, `(out, in, *space)`, and with `"x@A"` Flax's,
    `(*space, in, out)`. Dilation, groups and transposed convolutions are not covered.

    Attributes:
        weight: The kernel, or its `eqx.nn.Conv`.
        input_size: `(length,)` or `(height, width)`. Zero padding covers smaller inputs too.
        padding: `"SAME"` or `"VALID"` for zeros, or `"CIRCULAR"`.
        stride: One number, or one for each axis.

    Example:
        >>> where = lambda p: jc.Kernel(p["kernel"], input_size=(16, 16), stride=2)
        >>> select = dict(where=where, layout="x@A")
        >>> params = jc.project_params({"kernel": jnp.ones((3, 3, 2, 4))}, jc.NormCap(1), **select)
        >>> jc.verify_params(params, jc.NormCap(1), **select).status
        'proved'
    """

    weight: Any
    input_size: tuple[int, ...]
    padding: str = "SAME"
    stride: int | tuple[int, ...] = 1


def _marker(picked: Any) -> Marker:
    """Flax NNX wraps each array."""
    is_layer = type(picked) is eqx.nn.Linear or isinstance(picked, eqx.nn.Conv)
    found = jax.tree.leaves(picked.weight if is_layer else picked)
    if not found:
        raise ValueError("where found nothing: its result is empty, frozen or masked out.")
    if len(found) > 1 or not isinstance(found[0], Marker):
        raise ValueError(
            "where must return leaves of the parameters that it is given, one matrix at a time."
        )
    return found[0]


class Pick(NamedTuple):
    """The positions of one node's arrays among the leaves, in the order of the node's own."""

    indices: tuple[int, ...]
    constraint: Any
    is_transposed: bool
    has_linear: bool = False
    convolution: Convolution | None = None

    def oriented(self, array: Any) -> Any:
        return array.mT if self.is_transposed and eqx.is_array(array) else array

    def node(self, leaves: list) -> Any:
        arrays = [self.oriented(leaves[index]) for index in self.indices]
        if not any(map(eqx.is_array, arrays)):
            return None  # frozen or masked out
        if isinstance(self.constraint, Contraction):
            fields: dict[str, Any] = dict(certificate=None, constraint=self.constraint)
            if self.convolution is None:
                return PickedMatrix(matrix=arrays[0], **fields)
            return PickedKernel(kernel=arrays[0], convolution=self.convolution, **fields)
        if isinstance(self.constraint, NormCap):
            if self.convolution is None:
                return NormCapped(arrays[0], self.constraint.max_norm, stacked=True)
            how = dataclasses.asdict(self.convolution)
            return CappedKernel(arrays[0], self.constraint.max_norm, **how, stacked=True)
        if not all(map(eqx.is_array, arrays)):
            raise ValueError("Some of the Layers are frozen or masked out. Treat them all alike.")
        linear = arrays.pop() if self.has_linear else {}
        return ContractiveNetwork(Weights(tuple(arrays), linear), {}, self.constraint)


def _network_pick(layers: Layers, constraint: MLPContraction, layout: str) -> Pick:
    weights = layers.weights.layers if type(layers.weights) is eqx.nn.MLP else layers.weights
    if not isinstance(weights, Sequence) or len(weights) < 2:
        raise ValueError(
            "Layers needs a list of at least two matrices, in the order that they are applied, or "
            "an eqx.nn.MLP. For σ(Ax + b), use Contraction."
        )
    markers = [_marker(weight) for weight in weights]
    if any(marker.ndim < 2 for marker in markers):
        raise ValueError("Layers takes only the matrices. Leave the biases out: they are free.")
    as_stored = [marker.shape[-2:] for marker in markers]
    shapes = {"A@x": as_stored, "x@A": [shape[::-1] for shape in as_stored]}
    if fault := chain_fault(shapes.pop(layout), layers.in_size):
        ((other, flipped),) = shapes.items()
        hint = "" if chain_fault(flipped, layers.in_size) else f" They do with layout={other!r}."
        raise ValueError(f"The layers do not chain with layout={layout!r}: {fault}.{hint}")
    has_linear = layers.linear is not _ABSENT
    markers += [_marker(layers.linear)] if has_linear else []
    indices = tuple(marker.index for marker in markers)
    return Pick(indices, constraint, layout == "x@A", has_linear)


def _single_pick(part: Any, constraint: Any, layout: str) -> Pick:
    if not isinstance(part, Kernel):
        return Pick((_marker(part).index,), constraint, layout == "x@A")
    convolution = Convolution(layout, part.input_size, part.padding, part.stride)
    return Pick((_marker(part.weight).index,), constraint, False, convolution=convolution)


def picks_in(result: Any, constraint: Any, layout: str) -> list[Pick]:
    """From what `where` returned for a tree of markers."""
    parts, is_network = jax.tree.leaves(result), isinstance(constraint, MLPContraction)
    if any(isinstance(part, Layers) != is_network for part in parts):
        raise TypeError(
            "For an MLPContraction, where must return jaxcontract.Layers(...), and for a "
            "Contraction or a NormCap, matrices or Kernels."
        )
    pick_of = _network_pick if is_network else _single_pick
    picks = [pick_of(part, constraint, layout) for part in parts or [_marker(None)]]
    picks = picks if is_network else list(dict.fromkeys(picks))
    indices = [index for pick in picks for index in pick.indices]
    if len(set(indices)) < len(indices):
        raise ValueError("where picked one weight twice. Layers and Kernels cannot share weights.")
    return picks


def check_equinox_mlps(marked: Any, leaves: list, picks: list[Pick]) -> None:
    """An `eqx.nn.MLP` shows its activations, unless they were filtered out."""
    is_mlp = lambda part: isinstance(part, eqx.nn.MLP)
    for mlp in filter(is_mlp, jax.tree.leaves(marked, is_leaf=is_mlp)):
        own = tuple(getattr(layer.weight, "index", None) for layer in mlp.layers)
        for pick in picks:
            if not isinstance(pick.constraint, MLPContraction) or not set(own) & set(pick.indices):
                continue
            if own != pick.indices[: len(pick.indices) - pick.has_linear] or pick.is_transposed:
                raise ValueError("Pass Layers the whole eqx.nn.MLP, with layout='A@x'.")
            inner, final = (
                leaves[part.index] if isinstance(part, Marker) else part
                for part in (mlp.activation, mlp.final_activation)
            )
            _check_activations(inner, final, pick.constraint.min_slope)


def check_equinox_convolutions(marked: Any, picks: list[Pick]) -> None:
    """An `eqx.nn.Conv` shows how its kernel is applied, so hold the caller's word against it."""
    stated = {pick.indices[0]: pick for pick in picks}
    is_layer = lambda part: isinstance(part, eqx.nn.Conv | eqx.nn.ConvTranspose)
    for layer in filter(is_layer, jax.tree.leaves(marked, is_leaf=is_layer)):
        if (pick := stated.get(getattr(layer.weight, "index", -1))) is None:
            continue
        if pick.convolution is None:
            raise ValueError("where picked the weight of a convolution. Wrap it in a Kernel.")
        pick.convolution.check_describes(layer, isinstance(pick.constraint, Contraction))


def _check_activations(inner: Any, final: Any, min_slope: float) -> None:
    # A module with parameters of its own, such as PReLU, holds markers here and cannot be called.
    is_known = lambda part: callable(part) and jax.tree.leaves(part) in ([], [part])
    if is_known(inner):
        Activation(inner, min_slope)
    probe = np.array([-1e3, -1.0, 0.5, 1e3], np.float32)
    with jax.ensure_compile_time_eval():
        if is_known(final) and not np.array_equal(final(probe), probe):
            raise ValueError(
                "The MLP has a final_activation, but the proof needs a linear last layer."
            )
