"""The talk's formulas: the functional, its gradient, the flow of `E` and the Newton step on `ε`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._checks import is_diagonal
from .._spectral.matrices import eigh, matmul, norm, on_diagonal, sym
from .._spectral.rounding import tiny

_Matrix = Float[Array, "n n"]
_Scalar = Float[Array, ""]


class Violation(NamedTuple):
    value: _Scalar  # F
    gradient: _Matrix  # G
    total: _Scalar  # Σγ, the derivative of F by -δ


def violation(
    perturbed: _Matrix, slopes: Float[Array, "*corners n"], delta: ArrayLike
) -> Violation:
    def at_corner(d: Array) -> Violation:
        values, x = eigh(sym(d[:, None] * perturbed))
        gamma = jax.nn.relu(values - delta)
        z = d[:, None] * x
        return Violation(jnp.sum(gamma**2) / 2, matmul(z * gamma[None], x.T), jnp.sum(gamma))

    each = jax.vmap(at_corner)(jnp.atleast_2d(slopes).astype(perturbed.dtype))
    return jax.tree.map(lambda terms: jnp.sum(terms, axis=0), each)


def restricted(gradient: _Matrix, diagonal: bool) -> _Matrix:
    return jnp.where(on_diagonal(gradient), gradient, 0) if diagonal else gradient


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
    full = violation(matrix + epsilon * direction, slopes, delta).gradient
    return restricted(full, is_diagonal(perturbation))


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


def _vector_field(t: Any, point: _Point, args: Any) -> _Point:
    return jax.tree.map(jnp.zeros_like, point)._replace(direction=point.velocity)


class _OnSphere(diffrax.AbstractAdaptiveSolver, diffrax.AbstractWrappedSolver):
    """Euler's method, pulled back to `‖E‖ = 1`. A step on which `F` would rise is rejected."""

    solver: diffrax.AbstractSolver  # type: ignore[misc]
    evaluate: Callable[[_Matrix], _Point]
    eigenvalue_error: _Scalar  # near its zero, F falls by less than rounding moves it

    @property
    def term_structure(self) -> Any:
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.solver.interpolation_cls

    def order(self, terms: Any) -> int:
        return 1

    def init(self, *args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: _Point, args: Any) -> _Point:
        return self.solver.func(terms, t0, y0, args)

    def step(self, terms: Any, t0: Any, t1: Any, y0: _Point, *rest: Any) -> tuple:
        stepped, _, _, state, result = self.solver.step(terms, t0, t1, y0, *rest)
        y1 = self.evaluate(stepped.direction)
        # The change in velocity, relative to itself: below 1, E does not swing about its path.
        error = (y1.velocity - y0.velocity) / (norm(y0.velocity) + tiny(y0.value))
        allowance = self.eigenvalue_error * jnp.sqrt(2 * y0.value)
        error = jnp.where(y1.value <= y0.value + allowance, error, jnp.inf)
        errors = jax.tree.map(jnp.zeros_like, y1)._replace(direction=error)
        return y1, errors, {"y0": y0, "y1": y1}, state, result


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
    """Follow `E' = -G(E) + ⟨G(E), E⟩ E` from `direction` to its steady state, with diffrax.

    The first five arguments are those of `functional`.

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
    diagonal = is_diagonal(perturbation)

    def evaluate(direction: _Matrix) -> _Point:
        direction = direction / (norm(direction) + tiny(direction))
        value, full, _ = violation(matrix + epsilon * direction, slopes, delta)
        return _Point(direction, value, restricted(full, diagonal))

    start = evaluate(restricted(direction, diagonal))
    # Time is in units of the stiffest rate, and it ends far beyond the reach of max_steps.
    first_step = 1 / (norm(start.gradient) + epsilon + tiny(matrix) ** 0.5)
    is_steady = lambda t, y, args, **_: norm(y.velocity) <= tolerance * norm(y.gradient)
    controller = diffrax.PIDController(
        rtol=0.0, atol=0.8, norm=lambda errors: norm(errors.direction), factormin=0.3, factormax=3.0
    )
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_vector_field),
        _OnSphere(
            diffrax.Euler(), evaluate, 4 * jnp.finfo(matrix.dtype).eps * (norm(matrix) + epsilon)
        ),
        t0=jnp.zeros_like(first_step),
        t1=first_step * 1e12,
        dt0=first_step,
        y0=start,
        saveat=diffrax.SaveAt(
            subs=[diffrax.SubSaveAt(t1=True)]
            + [diffrax.SubSaveAt(t0=True, steps=True, fn=lambda t, y, args: y.direction)]
            * save_path
        ),
        stepsize_controller=controller,
        event=diffrax.Event(is_steady),
        adjoint=diffrax.ForwardMode(),
        max_steps=max_steps,
        throw=False,
    )
    end = jax.tree.map(lambda saved: saved[0], solution.ys[0])
    converged = solution.result == diffrax.RESULTS.event_occurred
    path = solution.ys[1] if save_path else None
    num_steps = solution.stats["num_steps"].astype(jnp.int32)
    return Flow(end.direction, end.value, end.gradient, converged, num_steps, path)
