"""What a model is made of: its blocks, at any depth, and the constraints that they need."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._checks import FinalIfConcrete, recheck
from .._nodes.abstract import AbstractNode
from .block import AbstractPart
from .chain import is_free


def _parts(tree: PyTree, name: str = "params") -> Iterator[tuple[str, Any]]:
    """Every module, by its path."""
    if isinstance(tree, eqx.Module):
        yield name, tree
    is_part = lambda part: part is not tree and isinstance(part, eqx.Module)
    for path, part in jax.tree.leaves_with_path(tree, is_leaf=is_part):
        if is_part(part):
            yield from _parts(part, name + jax.tree_util.keystr(path))


def blocks_in(tree: PyTree) -> list[tuple[str, AbstractPart]]:
    return [(name, part) for name, part in _parts(tree) if isinstance(part, AbstractPart)]


def _free_layers(layer: Any, name: str, is_last: bool = True) -> Iterator[str]:
    """Layers with neither a bound nor a constraint. A last `Linear` is a head, which needs none."""
    if type(layer) is eqx.nn.Sequential:
        for index, inner in enumerate(layer.layers):
            ends_chain = is_last and index == len(layer) - 1
            yield from _free_layers(inner, f"{name}.layers[{index}]", ends_chain)
        return
    try:
        if is_free(layer, may_be_head=is_last):
            yield name
    except TypeError:  # it has no bound
        yield name


def required_nodes(tree: PyTree) -> dict[str, AbstractNode | None]:
    """By path, the node that each block needs, or `None` for whatever is left free."""
    required: dict[str, AbstractNode | None] = {}
    for name, part in _parts(tree):
        if isinstance(part, AbstractPart):
            required |= {f"{name}.{field}": node for field, node in part.nodes().items()}
        # Without a block of ours, a Sequential may be the user's own vector field.
        elif type(part) is eqx.nn.Sequential and any(b.nodes() for _, b in blocks_in(part)):
            required |= dict.fromkeys(_free_layers(part, name))
    return required


def check_parts(tree: PyTree) -> None:
    """Refuse a block or a node that an edit has left in a state that it cannot be built in."""
    for _, part in _parts(tree):
        if isinstance(part, FinalIfConcrete):
            recheck(part)


def check_nodes_fit(tree: PyTree) -> None:
    for name, block in blocks_in(tree):
        for field, node in block.nodes().items():
            needed: Any = jax.tree.structure(node)
            if node is not None and needed != jax.tree.structure(getattr(block, field)):
                raise ValueError(
                    f"The constraint of {name}.{field} does not describe this block, which needs "
                    f"{node}. Pass the model through project_params."
                )
