"""Find the constrained weights of a pytree: its nodes, and whatever `where` picks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from .._checks import check_precision, check_square, check_stack
from .._constraint import Contraction
from .._nodes.abstract import AbstractNode, is_node
from .._nodes.contractive import PickedMatrix

Where = Callable[[Any], Any]
NOTHING_FOUND = (
    "Found no Contractive, NormCapped or other node that is not frozen or masked out. For a plain "
    "array, pass a constraint with where and layout."
)


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands in for a leaf while `where` runs. Positions agree where key paths may not (NNX)."""

    index: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Found(NamedTuple):
    """A flattened pytree, in which each node is one leaf and picked arrays have become nodes."""

    leaves: list
    structure: Any
    names: dict[int, str]  # of the nodes that are not frozen, by position
    picked: set[int]


@dataclasses.dataclass(frozen=True)
class Selection:
    constraint: Any = None
    where: Where | None = None
    layout: str | None = None
    stacked: bool = False

    def __post_init__(self) -> None:
        if self.constraint is None and self.where is None and self.layout is None:
            return
        if not isinstance(self.constraint, Contraction):
            raise TypeError(f"where and layout need a Contraction, got {self.constraint!r}.")
        if not callable(self.where):
            raise TypeError(
                "A constraint needs where, a function that picks its weights from the parameters, "
                "such as where=lambda p: p['A']. The library's own blocks need neither."
            )
        if self.layout not in ("A@x", "x@A"):
            raise ValueError(
                f"layout must be 'A@x' (Equinox) or 'x@A' (Flax), got {self.layout!r}. It has no "
                "default, because the condition changes when the matrix is transposed."
            )

    def _picked(self, structure: Any, leaves: list) -> set[int]:
        if self.where is None:
            return set()
        markers = [
            leaf if leaf is None else _Marker(index, getattr(leaf, "shape", ()))
            for index, leaf in enumerate(leaves)
        ]
        try:
            picked = jax.tree.leaves(self.where(jax.tree.unflatten(structure, markers)))
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"where found nothing in the parameters ({type(error).__name__}: {error}). It must "
                "return leaves as they are, without computing on them."
            ) from error
        if not picked:
            raise ValueError("where found nothing: its result is empty, frozen or masked out.")
        if not all(isinstance(marker, _Marker) for marker in picked):
            raise ValueError("where must return leaves of the parameters that it is given.")
        return {marker.index for marker in picked}

    def _wrap(self, leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        return PickedMatrix(leaf.mT if self.layout == "x@A" else leaf, None, self.constraint)

    def find(self, params: PyTree) -> Found:
        paths, structure = jax.tree.flatten_with_path(
            params, is_leaf=lambda leaf: leaf is None or is_node(leaf)
        )
        leaves = [leaf for _, leaf in paths]
        picked, names = self._picked(structure, leaves), {}
        for index, (path, leaf) in enumerate(paths):
            name = "params" + jax.tree_util.keystr(path)
            if index in picked:
                _check_picked(leaf, name, self.stacked)
                leaves[index] = self._wrap(leaf)
            if is_live(leaves[index], name):
                names[index] = name
                for array in jax.tree.leaves(leaf):
                    check_precision(array, name)
        return Found(leaves, structure, names, picked)

    def flatten_like(self, found: Found, updates: PyTree) -> list:
        leaves = found.structure.flatten_up_to(updates)
        return [self._wrap(leaf) if i in found.picked else leaf for i, leaf in enumerate(leaves)]

    def unflatten(self, found: Found, leaves: list) -> PyTree:
        def unwrap(leaf: Any) -> Any:
            if not isinstance(leaf, PickedMatrix):
                return leaf
            return leaf.matrix.mT if self.layout == "x@A" else leaf.matrix

        return jax.tree.unflatten(found.structure, map(unwrap, leaves))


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


def _check_picked(leaf: Any, name: str, stacked: bool) -> None:
    if is_node(leaf):
        raise ValueError(f"where picked {name}, which has a constraint of its own. Leave it out.")
    if not eqx.is_array(leaf):
        raise TypeError(f"where picked {name}, which is not an array.")
    check_stack(leaf.shape, name, stacked)
    check_square(leaf.shape, name)
