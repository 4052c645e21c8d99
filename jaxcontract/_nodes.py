"""Weights that carry their own constraint, for `keep_contractive` to find."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from ._checks import as_positive, check_certificate, check_square
from ._constraint import Contraction


class Contractive(eqx.Module):
    """A square weight `A` of `σ(Ax + b)`, with its proof. Leading axes are stacked blocks.

    The certificate is a parameter beside the weight, so a checkpoint or an average of parameters
    keeps its proof. `keep_contractive` overwrites whatever update an optimiser gives it.

    Attributes:
        matrix: The weight, applied as `A @ x`.
        certificate: The `t` that proves it, from `project`.
        constraint: The set that it is kept in.
    """

    matrix: Float[Array, "*batch n n"]
    certificate: Float[Array, "*batch n"]
    constraint: Contraction = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not isinstance(self.constraint, Contraction):
            raise TypeError(f"constraint must be a Contraction, got {self.constraint!r}.")
        if not isinstance(self.constraint.delta, float):
            raise TypeError("A node's delta must be a number. Schedule it in keep_contractive.")
        check_square(self.matrix.shape, "matrix")
        check_certificate(self.certificate.shape, self.matrix.shape)


class NormCapped(eqx.Module):
    """A weight of any shape whose spectral norm is kept at most `max_norm`.

    Attributes:
        matrix: The weight. Leading axes are stacked layers.
        max_norm: The cap.
        orthonormal: Whether every singular value is kept at the cap. Put `tangent_gradients()`
            before the optimiser, so that it spends no effort on moves that would be undone.
    """

    matrix: Float[Array, "*batch rows cols"]
    max_norm: float = eqx.field(static=True, converter=lambda x: as_positive(x, "max_norm"))
    orthonormal: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        if self.matrix.ndim < 2 or 0 in self.matrix.shape:
            raise ValueError(f"matrix must be a non-empty matrix, got shape {self.matrix.shape}.")


Node = Contractive | NormCapped


def is_node(value: Any) -> bool:
    return isinstance(value, Node)


def matrix_of(weight: Node | Array) -> Array:
    return weight.matrix if isinstance(weight, Node) else weight
