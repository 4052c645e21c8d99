"""Find the constrained weights of a pytree: its nodes, and whatever `where` picks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from .._checks import check_layout, check_precision, check_square, check_stack
from .._constraint import Contraction
from .._networks.constraint import MLPContraction
from .._nodes.abstract import AbstractNode, is_node
from .._nodes.norm_capped import NormCap
from .picks import Marker, Pick, check_equinox_convolutions, check_equinox_mlps, picks_in

Where = Callable[[Any], Any]
Constraint = Contraction | MLPContraction | NormCap
NOTHING_FOUND = (
    "Found no Contractive, NormCapped or other node that is not frozen or masked out. For a plain "
    "array, pass a constraint with where and layout."
)


class Found(NamedTuple):
    """A flattened pytree, in which each node is one leaf and picked arrays have become nodes."""

    leaves: list
    structure: Any
    names: dict[int, str]  # of the nodes that are not frozen, by position
    picks: list[Pick]  # each one's node stands where its first array did


@dataclasses.dataclass(frozen=True)
class Selection:
    constraint: Any = None
    where: Where | None = None
    layout: str | None = None
    stacked: bool = False

    def __post_init__(self) -> None:
        if self.constraint is None and self.where is None and self.layout is None:
            return
        if not isinstance(self.constraint, Constraint):
            raise TypeError(
                "where and layout need a Contraction, an MLPContraction or a NormCap, got "
                f"{self.constraint!r}."
            )
        if not callable(self.where):
            raise TypeError(
                "A constraint needs where, a function that picks its weights from the parameters, "
                "such as where=lambda p: p['A']. The library's own blocks need neither."
            )
        check_layout(self.layout)

    def _picks(self, structure: Any, leaves: list) -> list[Pick]:
        if self.where is None or self.layout is None:
            return []
        markers = [
            leaf if leaf is None else Marker(index, getattr(leaf, "shape", ()))
            for index, leaf in enumerate(leaves)
        ]
        marked = jax.tree.unflatten(structure, markers)
        try:
            result = self.where(marked)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"where found nothing in the parameters ({type(error).__name__}: {error}). It must "
                "return leaves as they are, without computing on them."
            ) from error
        picks = picks_in(result, self.constraint, self.layout)
        check_equinox_mlps(marked, leaves, picks)
        check_equinox_convolutions(marked, picks)
        return picks

    def _check_picked(self, leaf: Any, name: str, pick: Pick) -> None:
        if is_node(leaf):
            raise ValueError(
                f"where picked {name}, which has a constraint of its own. Leave it out."
            )
        if not eqx.is_array(leaf):
            raise TypeError(f"where picked {name}, which is not an array.")
        if pick.convolution is not None:
            return pick.convolution.check(leaf.shape, name, self.stacked)
        check_stack(leaf.shape, name, self.stacked)
        if isinstance(self.constraint, Contraction):
            check_square(leaf.shape, name)

    def find(self, params: PyTree) -> Found:
        paths, structure = jax.tree.flatten_with_path(
            params, is_leaf=lambda leaf: leaf is None or is_node(leaf)
        )
        leaves = [leaf for _, leaf in paths]
        names = ["params" + jax.tree_util.keystr(path) for path, _ in paths]
        picks = self._picks(structure, leaves)
        for pick in picks:
            for index in pick.indices:
                self._check_picked(leaves[index], names[index], pick)
        leaves = _with_nodes(leaves, picks)
        live = {index: name for index, name in enumerate(names) if is_live(leaves[index], name)}
        for index, name in live.items():
            for array in jax.tree.leaves(leaves[index]):
                check_precision(array, name)
        return Found(leaves, structure, live, picks)

    def flatten_like(self, found: Found, updates: PyTree) -> list:
        return _with_nodes(found.structure.flatten_up_to(updates), found.picks)

    def unflatten(self, found: Found, leaves: list) -> PyTree:
        leaves = list(leaves)
        for pick in found.picks:
            if is_node(node := leaves[pick.indices[0]]):
                for index, array in zip(pick.indices, jax.tree.leaves(node), strict=True):
                    leaves[index] = pick.oriented(array)
        return jax.tree.unflatten(found.structure, leaves)


def _with_nodes(leaves: list, picks: list[Pick]) -> list:
    nodes = {pick.indices[0]: pick.node(leaves) for pick in picks}
    return [nodes.get(index) or leaf for index, leaf in enumerate(leaves)]


def is_live(leaf: Any, name: str) -> bool:
    """Whether it is a node that is not frozen or masked out."""
    if not isinstance(leaf, AbstractNode):
        return False
    is_gap = lambda part: part is None or isinstance(part, optax.MaskedNode)
    parts = jax.tree.leaves_with_path(leaf, is_leaf=is_gap)
    gaps = [jax.tree_util.keystr(path) for path, part in parts if not eqx.is_array(part)]
    if 0 < len(gaps) < len(parts):
        raise ValueError(
            f"{name}{gaps[0]} is frozen, masked out or not an array, while the rest of its node "
            "trains. Treat all its arrays alike: keep_contractive updates them together."
        )
    return not gaps
