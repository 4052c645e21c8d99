"""Find the constrained weights of a pytree: the library's nodes, and whatever `where` picks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .._checks import check_precision, check_square
from .._constraint import Contraction
from .._nodes import Contractive, Node, is_node

Where = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands in for a leaf while `where` runs. Positions agree where key paths may not (NNX)."""

    index: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Site(NamedTuple):
    """One constrained weight. `constraint` is `None` for a `NormCapped` one."""

    position: int
    name: str
    constraint: Contraction | None
    transposed: bool

    def read(self, leaves: list) -> Any:
        """The matrix as it acts on a column, or something that is not an array if it is frozen."""
        leaf = leaves[self.position]
        if is_node(leaf):
            return leaf.matrix
        return leaf.mT if self.transposed and eqx.is_array(leaf) else leaf

    def certificate(self, leaves: list) -> Array | None:
        leaf = leaves[self.position]
        return leaf.certificate if isinstance(leaf, Contractive) else None

    def write(self, leaves: list, matrix: Array, certificate: Array | None) -> None:
        leaf = leaves[self.position]
        if is_node(leaf):
            values = [matrix, certificate] if isinstance(leaf, Contractive) else [matrix]
            structure = jax.tree.structure(leaf, is_leaf=lambda child: child is not leaf)
            leaves[self.position] = jax.tree.unflatten(structure, values)
        else:
            leaves[self.position] = matrix.mT if self.transposed else matrix


@dataclasses.dataclass(frozen=True)
class Selection:
    constraint: Contraction | None = None
    where: Where | None = None
    layout: str | None = None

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

    def find(self, params: PyTree) -> tuple[list[Site], list, Any]:
        """The sites, and the leaves and structure that they refer to, with nodes as leaves."""
        paths, structure = jax.tree.flatten_with_path(
            params, is_leaf=lambda leaf: leaf is None or is_node(leaf)
        )
        leaves = [leaf for _, leaf in paths]
        picked, sites = self._picked(structure, leaves), []
        for index, (path, leaf) in enumerate(paths):
            name = "params" + jax.tree_util.keystr(path)
            if index in picked:
                _check_picked(leaf, name)
                sites.append(Site(index, name, self.constraint, self.layout == "x@A"))
            elif is_node(leaf) and eqx.is_array(leaf.matrix):
                _check_node(leaf, name)
                sites.append(Site(index, name, getattr(leaf, "constraint", None), False))
        if not sites:
            raise ValueError(
                "Found no Contractive or NormCapped weight that is not frozen or masked out. For "
                "a plain array, pass a constraint with where and layout."
            )
        return sites, leaves, structure


def _check_picked(leaf: Any, name: str) -> None:
    if is_node(leaf):
        raise ValueError(f"where picked {name}, which has a constraint of its own. Leave it out.")
    if not eqx.is_array(leaf):
        raise TypeError(f"where picked {name}, which is not an array.")
    check_square(leaf.shape, name)
    check_precision(leaf, name)


def _check_node(node: Node, name: str) -> None:
    check_precision(node.matrix, name)
    if isinstance(node, Contractive) and not eqx.is_array(node.certificate):
        raise ValueError(
            f"The certificate of {name} is frozen or masked out while its matrix trains. Treat "
            "both alike: keep_contractive updates them together."
        )
