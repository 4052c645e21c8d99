"""`ContractiveKernel`: the kernel of `σ(K∗x + b)`."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._balls import CertifiedBalls
from .._batching import in_turn_on_a_cpu, over_leading_axes
from .._constraint import Contraction
from .._control_flow import rarely
from .._kernels.ball import COLD_PATIENCE, PATIENCE, KernelBall
from .._kernels.certificate import search
from .._kernels.convolution import Convolution
from .._kernels.verdicts import verdict_on_rate
from .._solvers.tracking import Tracked, drifted
from .._spectral.ball import LENIENT
from .._spectral.clip import unrounded
from .._status import Status, proof_status, raise_on_failure
from .._verify import Verdict, verify_each
from .abstract import Options, Proposal
from .certified import AbstractCertified


class _AbstractContractiveKernel(AbstractCertified):
    kernel: eqx.AbstractVar[Array]
    convolution: eqx.AbstractVar[Convolution]

    def __check_init__(self) -> None:
        self.convolution.check(self.kernel.shape, "kernel", stacked=True)
        self.convolution.check_field(self.kernel.shape, "kernel")
        needed = (*self.stack_shape, self.convolution.sizes(self.kernel.shape)[1])
        if self.certificate is not None and self.certificate.shape != needed:
            raise ValueError(f"The certificate must have shape {needed}: one t for each channel.")

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[: -self.convolution.rank]

    @property
    def _weight(self) -> Array:
        return self.kernel

    def _ball(self, balls: CertifiedBalls, t: Array) -> KernelBall:
        return KernelBall.of_certificate(self.convolution, self.kernel, balls, t)

    @eqx.filter_jit
    def _over_stack(self, method: Callable) -> Any:
        return over_leading_axes(in_turn_on_a_cpu(method), len(self.stack_shape))(self)

    def _found(self) -> Array:
        return search(self.convolution, self.kernel, self._balls())

    def _cold_start(self, options: Options) -> tuple[Array, Any]:
        t = self.certificate
        return self._over_stack(type(self)._found) if t is None else t, None

    def _proves(self, balls: CertifiedBalls, t: Array, margins: float) -> Bool[Array, ""]:
        ball = self._ball(balls, t)
        return ball.proves(self.kernel, (margins > 0) * ball.least_depth(self.kernel), margins)

    def _separation(self, balls: CertifiedBalls, t: Array, other: Array) -> Float[Array, ""]:
        return self._ball(balls, t).separation(self.kernel, other)

    def _search(self, balls: CertifiedBalls) -> tuple[Bool[Array, ""], Array]:
        t = search(self.convolution, self.kernel, balls)
        return self._proves(balls, t, LENIENT), t

    def _move(self, proposal: Proposal, start: Tracked, store: Callable) -> Tracked:
        balls, taps = self._balls(proposal.options), self.convolution.taps(self.kernel)
        t = drifted(balls, taps, start.certificate, start.drift)
        ball = self._ball(balls, t)
        end = ball.repair(self.kernel, proposal.slack, store, PATIENCE, may_stay=False)
        moved = self.convolution.taps(end.kernel)
        normal = jax.vmap(ball.ball.as_normal)(taps - moved)
        slope = jax.grad(lambda t: jnp.sum(normal * self._ball(balls, t).normalise(moved)))(t)
        drift = start.drift.follow_in_range(balls, taps, t, slope)
        return Tracked(
            end.kernel, t, drift, None, proposal.slack, proof_status(end.proved), end.slow
        )

    def _near(self) -> tuple[Self, Status]:
        balls, t = self._balls(), self.certificate
        if t is None:
            t = self._found()
        else:
            t = t.astype(self.kernel.dtype)
            t = rarely(~self._proves(balls, t, 1.0), lambda _: self._found(), t)
        end = self._ball(balls, t).repair(self.kernel, 0.0, unrounded, COLD_PATIENCE, may_stay=True)
        is_finite = jnp.isfinite(self.kernel).all()
        return self._with(end.kernel, t), Status.where(
            is_finite, proof_status(end.proved), Status.nonfinite
        )

    def project(self, options: Options) -> Self:
        return raise_on_failure(*self._over_stack(type(self)._near))

    def verify(self) -> Verdict:
        of_one = lambda kernel, t: verdict_on_rate(self.convolution, kernel, self.constraint, t)
        return verify_each(of_one, self.kernel, self.certificate, self.stack_shape)


class ContractiveKernel(_AbstractContractiveKernel):
    """The kernel of `x' = σ(K∗x + b)`, with its proof. Call it for `K∗x`.

    Pass it through `project_params` first, which also finds its certificate.

    Args:
        kernel: The weight, with an odd number of taps, and as many channels out as in.
        constraint: The set that the convolution's matrix is kept in.
        layout: As in `CappedKernel`.
        input_size: As in `Kernel`. A call on an input that it does not cover is refused.
        padding: `"SAME"` for zeros, or `"CIRCULAR"`.
        certificate: The `t` that proves it, one for each channel, if it is known.
        stacked: Whether leading axes are separate layers. `jax.vmap` can stack them without it.

    Example:
        >>> constraint = jc.Contraction(min_slope=0.1, euler_step=0.1, delta=-0.2)
        >>> kernel = jax.random.normal(jax.random.key(0), (4, 4, 3))
        >>> node = jc.ContractiveKernel(kernel, constraint, layout="A@x", input_size=(100,))
        >>> jc.verify_params(node).status, jc.verify_params(jc.project_params(node)).status
        ('refuted', 'proved')
    """

    kernel: Array
    certificate: Float[Array, "*stack channels"]
    constraint: Contraction = eqx.field(static=True)
    convolution: Convolution = eqx.field(static=True)

    def __init__(
        self,
        kernel: Array,
        constraint: Contraction,
        *,
        layout: str,
        input_size: tuple[int, ...],
        padding: str = "SAME",
        certificate: Array | None = None,
        stacked: bool = False,
    ):
        self.kernel, self.constraint = kernel, constraint
        self.convolution = Convolution(layout, input_size, padding)
        self.convolution.check(np.shape(kernel), "kernel", stacked)
        shape = (*self.stack_shape, self.convolution.sizes(kernel.shape)[1])
        self.certificate = jnp.ones(shape, kernel.dtype) if certificate is None else certificate


class PickedKernel(_AbstractContractiveKernel):
    """The temporary node around a plain array."""

    kernel: Array
    certificate: None = eqx.field(static=True)
    constraint: Contraction = eqx.field(static=True)
    convolution: Convolution = eqx.field(static=True)
