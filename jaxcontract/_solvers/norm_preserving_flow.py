"""The talk's formulas: the functional, its gradient, the flow of `E` and the Newton step on `ε`."""

import functools
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._control_flow import bounded_loop, vary_together
from .._spectral.matrices import eigh, matmul, norm, on_diagonal, sym
from .._spectral.rounding import epsilon as roundoff
from .._spectral.rounding import tiny
from .interface import check_perturbation

_Matrix = Float[Array, "n n"]
_Scalar = Float[Array, ""]


class Violation(NamedTuple):
    value: _Scalar  # F
    gradient: _Matrix  # G
    total: _Scalar  # Σγ, the derivative of F by -δ


def violation(perturbed: _Matrix, slopes: Array, delta: ArrayLike) -> Violation:
    def at_corner(d: Array) -> Violation:
        values, x = eigh(sym(d[:, None] * perturbed))
        gamma = jax.nn.relu(values - delta)
        z = d[:, None] * x
        return Violation(jnp.sum(gamma**2) / 2, matmul(z * gamma[None], x.T), jnp.sum(gamma))

    each = jax.vmap(at_corner)(jnp.atleast_2d(slopes).astype(perturbed.dtype))
    return jax.tree.map(lambda terms: jnp.sum(terms, axis=0), each)


def restricted(gradient: _Matrix, perturbation: str) -> _Matrix:
    check_perturbation(perturbation)
    return gradient if perturbation == "full" else jnp.where(on_diagonal(gradient), gradient, 0)


@jax.jit
def functional(
    direction: _Matrix, matrix: _Matrix, epsilon: ArrayLike, slopes: Array, delta: ArrayLike
) -> _Scalar:
    """`F_ε(E) = ½ Σᵢ (λᵢ(Sym(D(A + εE))) - δ)₊²`, for `E = direction` and `A = matrix`.

    Example:
        >>> float(jc.gradient_flow.functional(-jnp.eye(1), 3 * jnp.eye(1), 1.0, jnp.ones(1), 0.0))
        2.0
    """
    return violation(matrix + epsilon * direction, slopes, delta).value


@functools.partial(jax.jit, static_argnames="perturbation")
def gradient(
    direction: _Matrix,
    matrix: _Matrix,
    epsilon: ArrayLike,
    slopes: Array,
    delta: ArrayLike,
    *,
    perturbation: str = "full",
) -> _Matrix:
    """`G(E) = Σᵢ γᵢ zᵢ xᵢᵀ`, with `(λᵢ, xᵢ)` the eigenpairs, `γᵢ = (λᵢ - δ)₊` and `zᵢ = Dxᵢ`.

    As in the talk, `G` is the gradient of `F` by `A + εE`; the gradient by `E` is `εG`. For a
    diagonal perturbation it is the diagonal part.
    """
    return restricted(violation(matrix + epsilon * direction, slopes, delta).gradient, perturbation)


@functools.partial(jax.jit, static_argnames="multiplicity")
def newton_step(
    epsilon: ArrayLike, value: ArrayLike, gradient: _Matrix, *, multiplicity: int = 1
) -> _Scalar:
    """`ε - f(ε) / f'(ε)` with `f'(ε) = -‖G‖_F`, from `F` and `G` at the flow's steady state.

    The zero of `f` is double, so this step only halves the error. With `multiplicity=2` the step is
    doubled, which is Newton's method on `√f`, and converges quadratically.
    """
    derivative = -norm(gradient)
    return jnp.asarray(epsilon) - multiplicity * value / (derivative - tiny(gradient))


class _Point(NamedTuple):
    """`E`, with `F` and `G` there, so that a step costs one evaluation of them."""

    direction: _Matrix
    value: _Scalar
    gradient: _Matrix

    @property
    def velocity(self) -> _Matrix:
        return -self.gradient + jnp.sum(self.gradient * self.direction) * self.direction


class _Stepper(NamedTuple):
    point: _Point
    step_size: _Scalar
    control: tuple  # the state of diffrax's controller
    path: Float[Array, "steps n n"]
    num_accepted: Int[Array, ""]
    num_steps: Int[Array, ""]


class Flow(eqx.Module):
    """Where the flow of `E` stopped.

    Attributes:
        direction: `E[ε]`.
        value: `F` there, which is `f(ε)`.
        gradient: `G` there.
        converged: Whether it stopped at a steady state, and not at `max_steps`.
        num_steps: The steps tried.
        path: `E` after each accepted step, padded with infinities, if it was asked for.
    """

    direction: _Matrix
    value: _Scalar
    gradient: _Matrix
    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]
    path: Float[Array, "steps n n"] | None


@functools.partial(jax.jit, static_argnames=("perturbation", "max_steps", "save_path"))
def integrate(
    direction: _Matrix,
    matrix: _Matrix,
    epsilon: ArrayLike,
    slopes: Array,
    delta: ArrayLike,
    *,
    perturbation: str = "full",
    tolerance: ArrayLike = 1e-3,
    max_steps: int = 4096,
    save_path: bool = False,
) -> Flow:
    """Follow `E' = -G(E) + ⟨G(E), E⟩ E` from `direction` to its steady state.

    It takes diffrax's adaptive Euler steps, pulls each back to `‖E‖ = 1`, and rejects one on which
    `F` would rise. The first five arguments are those of `functional`.

    Args:
        direction: The starting `E`. It is normalised, and made diagonal if that is asked for.
        matrix: `A`.
        epsilon: The size of the perturbation.
        slopes: The diagonal of `D`, or a stack of them.
        delta: The rate.
        perturbation: `"full"` or `"diagonal"`.
        tolerance: The steady state is where `‖E'‖ ≤ tolerance · ‖G‖`.
        max_steps: The limit on steps.
        save_path: Whether to keep `E` after every step.
    """
    # Stepped by hand, because diffeqsolve does not run inside shard_map.
    term, euler = diffrax.ODETerm(lambda t, direction, velocity: velocity), diffrax.Euler()
    controller = diffrax.PIDController(rtol=0.0, atol=0.8, norm=norm, factormin=0.3, factormax=3.0)
    # Near its zero, F falls by less than rounding moves it.
    eigenvalue_error = 4 * roundoff(matrix) * (norm(matrix) + epsilon)

    def evaluate(direction: _Matrix) -> _Point:
        direction = direction / (norm(direction) + tiny(direction))
        value, full, _ = violation(matrix + epsilon * direction, slopes, delta)
        return _Point(direction, value, restricted(full, perturbation))

    def advance(old: _Stepper, step: Array) -> _Stepper:
        here, span = old.point, (jnp.zeros_like(old.step_size), old.step_size)
        there = evaluate(euler.step(term, *span, here.direction, here.velocity, None, False)[0])
        # The change in velocity, relative to itself: below 1, E does not swing about its path.
        error = (there.velocity - here.velocity) / (norm(here.velocity) + tiny(here.value))
        descends = there.value <= here.value + eigenvalue_error * jnp.sqrt(2 * here.value)
        error = jnp.where(descends & ~jnp.isnan(error), error, jnp.inf)
        accepted, begin, end, _, control, _ = controller.adapt_step_size(
            *span, here.direction, there.direction, None, error, 1, old.control
        )
        point = optax.tree.where(accepted, there, here)
        count = old.num_accepted + jnp.int32(accepted)
        path = old.path.at[count].set(point.direction) if save_path else old.path
        return _Stepper(point, jnp.asarray(end - begin), control, path, count, step + 1)

    start = evaluate(restricted(direction, perturbation))
    size = 1 / (norm(start.gradient) + epsilon + tiny(matrix) ** 0.5)  # of the stiffest rate
    _, control = controller.init(term, 0.0, jnp.inf, start.direction, size, None, euler.func, 1)
    path = jnp.pad(
        start.direction[None], ((0, max_steps * save_path), (0, 0), (0, 0)), constant_values=jnp.inf
    )
    first, tolerance = vary_together(
        (_Stepper(start, size, control, path, jnp.int32(0), jnp.int32(0)), tolerance)
    )
    is_steady = lambda new: norm(new.point.velocity) <= tolerance * norm(new.point.gradient)
    last = bounded_loop(advance, first, max_steps, until=is_steady)
    return Flow(*last.point, is_steady(last), last.num_steps, last.path if save_path else None)
