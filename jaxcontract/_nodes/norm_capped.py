"""`NormCapped`: a weight with a cap on its spectral norm."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._checks import as_positive, check_matrix, check_stack
from .._spectral.ball import LENIENT, NormBall, contains, separation
from .._spectral.clip import clip, clip_by_products, orthonormalise, unrounded
from .._spectral.matrices import finite_or_zero
from .._spectral.rounding import rounding
from .._status import Status, proof_status, raise_on_failure
from .._verify import Verdict, as_host_matrices
from .abstract import AbstractNode, Options, Proposal, Settled

_ORTHONORMAL_SLACK = 0.002  # every direction pays for it, and not only the longest


@dataclasses.dataclass(frozen=True)
class NormCap:
    """The constraint `‖W‖₂ ≤ max_norm`, for the matrices and `Kernel`s that `where` picks."""

    max_norm: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_norm", as_positive(self.max_norm, "max_norm"))


class NormCapped(AbstractNode):
    """A matrix of any shape whose spectral norm is kept at most `max_norm`.

    Args:
        matrix: The weight.
        max_norm: The cap.
        orthonormal: Whether every singular value is kept at the cap. Put `tangent_gradients()`
            before the optimiser, so that it spends no effort on moves that would be undone.
        stacked: Whether leading axes are separate layers. `jax.vmap` can stack them without it.
    """

    matrix: Float[Array, "*stack rows cols"]
    max_norm: float = eqx.field(static=True)
    orthonormal: bool = eqx.field(static=True)

    def __init__(
        self, matrix: Array, max_norm: float, orthonormal: bool = False, *, stacked: bool = False
    ):
        check_stack(np.shape(matrix), "matrix", stacked)
        self.matrix, self.orthonormal = matrix, orthonormal
        self.max_norm = as_positive(max_norm, "max_norm")

    def __check_init__(self) -> None:
        as_positive(self.max_norm, "max_norm")
        check_matrix(self.matrix.shape, "matrix")

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    def _with(self, matrix: Array) -> Self:
        return eqx.tree_at(lambda node: node.matrix, self, matrix)

    def distance(self, other: Self, memory: Any, options: Options) -> Float[Array, ""]:
        return separation(NormBall(self.max_norm), self.matrix, other.matrix)

    def recheck(self, memory: Any) -> tuple[Bool[Array, ""], Any]:
        return contains(NormBall(self.max_norm), self.matrix, LENIENT), memory

    def settle(self, proposal: Proposal) -> Settled:
        ball, store = NormBall(self.max_norm), lambda x: proposal.store(self._with(x)).matrix
        if self.orthonormal:
            slack = jnp.minimum(proposal.slack, _ORTHONORMAL_SLACK)
            end = orthonormalise(ball, self.matrix, slack, proposal.length == 0, store)
        else:
            end = clip_by_products(ball, self.matrix, proposal.length, proposal.slack, store)
        node, status = self._with(end.matrix), proof_status(end.proved)
        return Settled(node, end.slack, has_moved=end.has_moved, slow=end.slow, status=status)

    @eqx.filter_jit
    def _nearest(self) -> tuple[Array, Status]:
        def of_one(matrix: Array) -> tuple[Array, Status]:
            ball, finite = NormBall(self.max_norm), finite_or_zero(matrix)
            if self.orthonormal:
                end = orthonormalise(ball, finite, 0.0, False, unrounded)
            else:
                end = clip(ball, finite)
            status = proof_status(end.proved)
            return end.matrix, Status.where(jnp.all(finite == matrix), status, Status.nonfinite)

        return over_leading_axes(in_turn_on_a_cpu(of_one), len(self.stack_shape))(self.matrix)

    def project(self, options: Options) -> Self:
        return self._with(raise_on_failure(*self._nearest()))

    def verify(self) -> Verdict:
        matrix = as_host_matrices(self.matrix)
        norms = np.linalg.norm(matrix, 2, axis=(-2, -1))
        error = rounding(matrix) / 8  # an SVD errs less than the Gram matrix that the margin is for
        lower, upper = (float(norms.max()) * (1 + sign * error) for sign in (-1, 1))
        return Verdict.of(lower, upper, self.max_norm, stack_size=norms.size)
