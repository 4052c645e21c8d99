"""The certificate as one 2n×2n semidefinite block, and the proximal step on its entries.

`t` proves `B` when, for some slack `u ≥ t - L(t)`,

    [ R(t)      (B + cαT)ᵀ ]
    [ B + cαT   t - u      ] ⪰ 0.

Two congruences keep the block well conditioned. A diagonal one evens out its rows. For `m` near 1,
where all four parts grow like `t` and the information is in their differences, a shear subtracts
`cα` times the second block row and column from the first.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._balls import CertifiedBalls
from .._control_flow import bounded_loop
from .._spectral.matrices import add_diagonal, diagonal, matmul, norm, scale, set_diagonal, sym
from .._spectral.rounding import epsilon, tiny, unit_of
from .interface import Task

_SHEAR_ABOVE = 0.6  # the min_slope from which the sheared block converges faster
_NEWTON_STEPS = 40
_DIAGONAL_WEIGHT = 3e-3  # of a diagonal entry's move, when the diagonal goes first


class Point(NamedTuple):
    matrix: Float[Array, "n n"]
    certificate: Float[Array, " n"]
    slack: Float[Array, " n"]


class Lift(NamedTuple):
    """The scaling of the block: its first n rows by `first`, the rest by `second`."""

    first: Float[Array, " n"]
    second: Float[Array, " n"]
    penalty: Float[Array, ""]

    @property
    def scales(self) -> Float[Array, " 2n"]:
        return jnp.concatenate([self.first, self.second])


class Problem(eqx.Module):
    """Minimise `½‖B - target‖²` subject to `block ⪰ interior·I` and `low ≤ t ≤ high`."""

    target: Float[Array, "n n"]
    balls: CertifiedBalls
    low: Float[Array, ""]
    high: Float[Array, ""]
    unit: Float[Array, ""]  # of the above: a power of two that keeps squares clear of overflow
    perturbation: str = eqx.field(static=True)
    interior: Float[Array, ""] | float = 0.0

    @classmethod
    def of(cls, task: Task) -> "Problem":
        matrix, balls = task.matrix, task.balls
        low, high = balls.certificate_range(matrix)
        unit = unit_of(jnp.abs(matrix) + low * balls.r + jnp.abs(balls.max_growth))
        balls = balls.rescaled(unit)
        return cls(matrix / unit, balls, low / unit, high / unit, unit, task.perturbation)

    @property
    def diagonal_weight(self) -> float:
        return _DIAGONAL_WEIGHT if self.perturbation == "diagonal first" else 1.0

    def distance(self, matrix: Array) -> Float[Array, ""]:
        change = matrix - self.target
        return norm(set_diagonal(change, self.diagonal_weight * diagonal(change)))

    def largest_pairing(self, lift: Lift, dual: Array, t: Array) -> Float[Array, ""]:
        """The most that any diagonal and `t` make `⟨dual, block⟩`. If negative, none is enough."""
        balls, zero = self.balls, jnp.zeros_like(t)
        pairing = lambda point: jnp.sum(dual * replace(self, interior=0.0).block(lift, point))
        rest, by = jax.value_and_grad(pairing)(Point(set_diagonal(self.target, 0.0), zero, zero))

        def cost(t: Array) -> Array:
            # A diagonal entry is within the radius of the ball's centre.
            entries = jnp.sign(diagonal(by.matrix)) * balls.radius(t) - balls.centre_slope * t
            gains = diagonal(by.matrix) * entries + by.certificate * t
            return -jnp.sum(gains + by.slack * self.least_slack(t))

        return rest - cost(_minimise_each(cost, t, self.low, self.high, tiny(t) + zero))

    @property
    def shear(self) -> Float[Array, ""]:
        return jnp.where(self.balls.m > _SHEAR_ABOVE, self.balls.centre_slope, 0)

    def _slopes(self) -> tuple[Array, Array]:
        """The coefficients of `t` in the upper-left and the lower-left part."""
        balls = self.balls
        upper = jnp.where(balls.m > _SHEAR_ABOVE, -(balls.r**2), balls.m)
        return balls.alpha**2 * upper, balls.centre_slope - self.shear

    def least_slack(self, t: Array) -> Array:
        """`t - L(t)`, which is convex."""
        return self.balls.left(t) * self.balls.narrowing(t)

    def _parts(self, point: Point) -> tuple[Array, Array, Array]:
        matrix, t, u = point
        shear, (upper_slope, lower_slope) = self.shear, self._slopes()
        upper = self.balls.max_growth + upper_slope * t - shear**2 * u
        lower = add_diagonal(matrix, lower_slope * t + shear * u)
        return add_diagonal(-2 * shear * sym(matrix), upper), lower, t - u

    def block(self, lift: Lift, point: Point) -> Float[Array, "2n 2n"]:
        upper, lower, last = self._parts(point)
        whole = jnp.block([[upper, lower.T], [lower, jnp.diag(last)]])
        return add_diagonal(scale(whole, lift.scales, lift.scales), -self.interior)

    def dual(self, lift: Lift, point: Point, multiplier: Float[Array, "n n"]) -> Array:
        """The block's multiplier, from that of its Schur complement."""
        _, lower, last = self._parts(point)
        null = jnp.concatenate([jnp.eye(len(last), dtype=last.dtype), -lower / last[:, None]])
        null = null / lift.scales[:, None]
        return matmul(null, matmul(multiplier, null.T))

    def natural_sizes(self, point: Point) -> tuple[Array, Array]:
        """The sizes of the block's first and last n rows, to be scaled to 1."""
        balls, t = self.balls, point.certificate
        upper = balls.right(t) + 0.05 * balls.alpha**2 * balls.m * t
        # What the shear leaves is about as large as the matrix.
        squares = point.matrix**2 + self.target**2 / 100
        typical = jnp.sqrt(squares.sum(axis=0) + squares.sum(axis=1)) + jnp.abs(balls.max_growth)
        upper = jnp.where(self.shear == 0, upper, jnp.minimum(upper, typical + tiny(t) ** 0.5))
        return _tempered(upper), _tempered(balls.left(t))

    def row_units(self, lift: Lift) -> Float[Array, " n"]:
        """The change in row `i` of `B` that changes the scaled block by about 1."""
        return 1 / (lift.first * jnp.maximum(lift.second, jnp.abs(self.shear) * lift.first))

    def prox(self, lift: Lift, goal: Array, guess: Array) -> Point:
        """Minimise `‖B - target‖² / penalty + ‖block - goal‖²`, starting `t` from `guess`."""
        n, p, q = len(guess), lift.first, lift.second
        goal = add_diagonal(goal, self.interior)
        upper, lower = goal[:n, :n], goal[n:, :n]
        entries, t, u = self._prox_diagonal(lift, goal, guess)
        if self.perturbation == "diagonal":
            return Point(set_diagonal(self.target, entries), t, u)
        cross = q[:, None] * p[None, :]
        compliance = 1 / (1 / lift.penalty + 2 * cross**2)
        free = self.target + 2 * compliance * cross * (lower - cross * self.target)
        # The shear ties each entry to its mirror image: a rank-one correction for each pair.
        tie = self.shear * p[:, None] * p[None, :]
        pull = (2 * tie * sym(free) + upper) * 2 * tie / (1 + 4 * tie**2 * sym(compliance))
        return Point(set_diagonal(free - compliance * pull, entries), t, u)

    def _prox_diagonal(self, lift: Lift, goal: Array, guess: Array) -> tuple[Array, Array, Array]:
        """For each `i`, least squares in `(B_ii, t_i, u_i)` with four rows and `u ≥ t - L(t)`."""
        (upper_slope, lower_slope), shear = self._slopes(), self.shear
        pp, qq, qp = lift.first**2, lift.second**2, 2**0.5 * lift.first * lift.second
        zero = jnp.zeros_like(pp)
        weight = zero + self.diagonal_weight * jax.lax.rsqrt(lift.penalty)
        by_b = jnp.stack([weight, -2 * shear * pp, qp, zero])
        by_t = jnp.stack([zero, upper_slope * pp, lower_slope * qp, qq])
        by_u = jnp.stack([zero, -(shear**2) * pp, shear * qp, -qq])
        n = len(guess)
        upper, last = jnp.split(diagonal(goal), 2)
        upper, lower = upper - pp * self.balls.max_growth, 2**0.5 * diagonal(goal[n:, :n])
        goal = jnp.stack([weight * diagonal(self.target), upper, lower, last])

        def dot(a: Array, b: Array) -> Array:
            return jnp.sum(a * b, axis=0)

        def remove(column: Array, along: Array) -> Array:
            return column - along * (dot(column, along) / dot(along, along))[None]

        # With B_ii eliminated, the cost is ½‖free_t·t + free_u·u - free_goal‖².
        free_t, free_u, free_goal = (remove(column, by_b) for column in (by_t, by_u, goal))
        stiffness = dot(free_u, free_u)
        tight_t = remove(free_t, free_u)
        curvature, pull = dot(tight_t, tight_t), dot(tight_t, free_goal)
        u_offset, u_slope = dot(free_goal, free_u) / stiffness, dot(free_t, free_u) / stiffness

        def cost(t: Array) -> Array:
            forced = jax.nn.relu(self.least_slack(t) - (u_offset - u_slope * t))
            return jnp.sum(t * (curvature * t / 2 - pull) + stiffness * forced**2 / 2)

        # Where the cost is flat, any t will do; a little curvature keeps it where it is.
        t = _minimise_each(cost, guess, self.low, self.high, epsilon(guess) * dot(by_t, by_t))
        u = jnp.maximum(u_offset - u_slope * t, self.least_slack(t))
        return dot(goal - by_t * t[None] - by_u * u[None], by_b) / dot(by_b, by_b), t, u


def _tempered(sizes: Array) -> Array:
    """Shrink the spread: a row scaled fully to its own size could hardly grow again."""
    largest = jnp.max(sizes)
    return largest * jnp.maximum(sizes / largest, 1e-4) ** 0.75


class _Newton(NamedTuple):
    t: Array
    below: Array
    above: Array
    is_settled: Array


def _minimise_each(
    cost: Callable[[Array], Array], guess: Array, low: Array, high: Array, damping: Array
) -> Array:
    """Bracketed Newton on a sum of convex functions of one variable each."""

    def newton(t: Array) -> tuple[Array, Array]:
        slope, curvature = jax.jvp(jax.grad(cost), (t,), (jnp.ones_like(t),))
        return slope, jnp.clip(t - slope / jax.lax.stop_gradient(curvature + damping), low, high)

    def advance(old: _Newton, _: Array) -> _Newton:
        t = old.t
        slope, proposal = newton(t)
        below, above = jnp.where(slope < 0, t, old.below), jnp.where(slope > 0, t, old.above)
        inside = (proposal >= below) & (proposal <= above)
        proposal = jnp.where(inside, proposal, (below + above) / 2)
        # Newton squares the error.
        tolerance = epsilon(t) ** 0.5 * jnp.minimum(t, high - t) + epsilon(t) * t
        return _Newton(proposal, below, above, ~jnp.any(jnp.abs(proposal - t) > tolerance))

    def solve(_: Callable, t: Array) -> Array:
        start = _Newton(t, jnp.full_like(t, low), jnp.full_like(t, high), jnp.bool_(False))
        return bounded_loop(advance, start, _NEWTON_STEPS, until=lambda state: state.is_settled).t

    # One more Newton step would change nothing, but it has the minimiser's implicit derivative.
    unsettled = lambda t: t - newton(t)[1]
    return jax.lax.custom_root(unsettled, jnp.clip(guess, low, high), solve, lambda _, y: y)
