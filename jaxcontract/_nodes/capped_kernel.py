"""`CappedKernel`: a convolution with a cap on its norm as an operator."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._checks import as_positive
from .._kernels.ball import COLD_PATIENCE, PATIENCE, KernelBall
from .._kernels.convolution import Convolution
from .._kernels.verdicts import verdict_on_norm
from .._spectral.ball import LENIENT
from .._spectral.clip import unrounded
from .._status import Status, proof_status, raise_on_failure
from .._verify import Verdict, verify_each
from .abstract import AbstractNode, Options, Proposal, Settled


class CappedKernel(AbstractNode):
    """A kernel whose convolution amplifies no input by more than `max_norm`. Call it to apply it.

    Args:
        kernel: The weight, in one or two dimensions.
        max_norm: The cap.
        layout: `"A@x"` for Equinox's axes, `(out, in, *space)` on inputs `(in, *space)`, or
            `"x@A"` for Flax's, `(*space, in, out)` on inputs `(*space, in)`.
        input_size: As in `Kernel`. A call on an input that it does not cover is refused.
        padding: As in `Kernel`.
        stride: As in `Kernel`.
        stacked: Whether leading axes are separate layers. `jax.vmap` can stack them without it.

    Example:
        >>> node = jc.CappedKernel(jnp.ones((3, 3, 2, 4)), 1.0, layout="x@A", input_size=(8, 8))
        >>> node = jc.project_params(node)
        >>> jc.verify_params(node).status, node(jnp.ones((8, 8, 2))).shape
        ('proved', (8, 8, 4))
    """

    kernel: Array
    max_norm: float = eqx.field(static=True)
    convolution: Convolution = eqx.field(static=True)

    def __init__(
        self,
        kernel: Array,
        max_norm: float,
        *,
        layout: str,
        input_size: tuple[int, ...],
        padding: str = "SAME",
        stride: int | tuple[int, ...] = 1,
        stacked: bool = False,
    ):
        self.kernel, self.max_norm = kernel, as_positive(max_norm, "max_norm")
        self.convolution = Convolution(layout, input_size, padding, stride)
        self.convolution.check(np.shape(kernel), "kernel", stacked)

    def __check_init__(self) -> None:
        as_positive(self.max_norm, "max_norm")
        self.convolution.check(self.kernel.shape, "kernel", stacked=True)

    def __call__(self, x: Any) -> Array:
        """The convolution of one input."""
        return self.convolution(self.kernel, x)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[: -self.convolution.rank]

    @property
    def _ball(self) -> KernelBall:
        return KernelBall.of_norm(self.convolution, self.kernel, self.max_norm)

    def _with(self, kernel: Array) -> Self:
        return eqx.tree_at(lambda node: node.kernel, self, kernel)

    def distance(self, other: Self, memory: Any, options: Options) -> Float[Array, ""]:
        return self._ball.separation(self.kernel, other.kernel)

    def recheck(self, memory: Any) -> tuple[Bool[Array, ""], Any]:
        return self._ball.proves(self.kernel, margins=LENIENT), memory

    def _repaired(self, slack: Any, store: Callable, patience: int) -> Settled:
        end = self._ball.repair(self.kernel, slack, store, patience, may_stay=True)
        node, status = self._with(end.kernel), proof_status(end.proved)
        return Settled(node, slack * end.has_moved, None, end.has_moved, end.slow, status=status)

    def settle(self, proposal: Proposal) -> Settled:
        store = lambda kernel: proposal.store(self._with(kernel)).kernel
        return self._repaired(proposal.slack, store, PATIENCE)

    @eqx.filter_jit
    def _near(self) -> tuple[Self, Status]:
        def of_one(node: Self) -> tuple[Self, Status]:
            end = node._repaired(0.0, unrounded, COLD_PATIENCE)
            return end.node, Status.where(
                jnp.isfinite(node.kernel).all(), end.status, Status.nonfinite
            )

        return over_leading_axes(in_turn_on_a_cpu(of_one), len(self.stack_shape))(self)

    def project(self, options: Options) -> Self:
        return raise_on_failure(*self._near())

    def verify(self) -> Verdict:
        of_one = lambda kernel, _: verdict_on_norm(self.convolution, kernel, self.max_norm)
        return verify_each(of_one, self.kernel, None, self.stack_shape)
