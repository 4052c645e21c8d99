"""The certificate as one 2n×2n semidefinite block, and the proximal step on its entries.

`t` proves `B` when, for some slack `u ≥ t - L(t)`,

    [ R(t)      (B + cαT)ᵀ ]
    [ B + cαT   t - u      ] ⪰ 0.

Two congruences keep the block well conditioned. A diagonal one evens out its rows. For `m` near 1,
where all four parts grow like `t` and the information is in their differences, a shear subtracts
`cα` times the second block row and column from the first.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._balls import CertifiedBalls
from .._spectral.matrices import add_diagonal, diagonal, matmul, scale, set_diagonal, sym
from .._spectral.rounding import epsilon, tiny

_SHEAR_ABOVE = 0.6  # the min_slope from which the sheared block converges faster
_NEWTON_STEPS = 40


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


class Problem(NamedTuple):
    """Minimise `½‖B - target‖²` subject to `block ⪰ interior·I` and `low ≤ t ≤ high`."""

    target: Float[Array, "n n"]
    balls: CertifiedBalls
    low: Float[Array, ""]
    high: Float[Array, ""]
    interior: Float[Array, ""]

    @property
    def shear(self) -> Float[Array, ""]:
        return jnp.where(self.balls.m > _SHEAR_ABOVE, self.balls.centre_slope, 0)

    def _slopes(self) -> tuple[Array, Array]:
        """The coefficients of `t` in the upper-left and the lower-left part."""
        f = self.balls
        sheared = f.m > _SHEAR_ABOVE
        return f.alpha**2 * jnp.where(sheared, -(f.r**2), f.m), f.centre_slope - self.shear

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
        f, t = self.balls, point.certificate
        upper = f.right(t) + 0.05 * f.alpha**2 * f.m * t
        # What the shear leaves is about as large as the matrix.
        squares = point.matrix**2 + self.target**2 / 100
        typical = jnp.sqrt(jnp.sum(squares, axis=0) + jnp.sum(squares, axis=1)) + jnp.abs(
            f.max_growth
        )
        upper = jnp.where(self.shear == 0, upper, jnp.minimum(upper, typical + tiny(t) ** 0.5))
        return _tempered(upper), _tempered(f.left(t))

    def row_units(self, lift: Lift) -> Float[Array, " n"]:
        """The change in row `i` of `B` that changes the scaled block by about 1."""
        return 1 / (lift.first * jnp.maximum(lift.second, jnp.abs(self.shear) * lift.first))

    def prox(self, lift: Lift, goal: Array, guess: Array, diagonal_only: bool) -> Point:
        """Minimise `‖B - target‖² / penalty + ‖block - goal‖²`, starting `t` from `guess`."""
        n, p, q = len(guess), lift.first, lift.second
        goal = add_diagonal(goal, self.interior)
        upper, lower, last = goal[:n, :n], goal[n:, :n], diagonal(goal[n:, n:])
        entries, t, u = self._prox_diagonal(lift, diagonal(upper), diagonal(lower), last, guess)
        if diagonal_only:
            return Point(set_diagonal(self.target, entries), t, u)
        cross = q[:, None] * p[None, :]
        compliance = 1 / (1 / lift.penalty + 2 * cross**2)
        free = self.target + 2 * compliance * cross * (lower - cross * self.target)
        # The shear ties each entry to its mirror image: a rank-one correction for each pair.
        tie = self.shear * p[:, None] * p[None, :]
        pull = (2 * tie * sym(free) + upper) * 2 * tie / (1 + 4 * tie**2 * sym(compliance))
        return Point(set_diagonal(free - compliance * pull, entries), t, u)

    def _prox_diagonal(
        self, lift: Lift, upper: Array, lower: Array, last: Array, guess: Array
    ) -> tuple[Array, Array, Array]:
        """For each `i`, least squares in `(B_ii, t_i, u_i)` with four rows and `u ≥ t - L(t)`."""
        (upper_slope, lower_slope), shear = self._slopes(), self.shear
        pp, qq, qp = lift.first**2, lift.second**2, 2**0.5 * lift.first * lift.second
        zero = jnp.zeros_like(pp)
        weight = zero + jax.lax.rsqrt(lift.penalty)
        by_b = jnp.stack([weight, -2 * shear * pp, qp, zero])
        by_t = jnp.stack([zero, upper_slope * pp, lower_slope * qp, qq])
        by_u = jnp.stack([zero, -(shear**2) * pp, shear * qp, -qq])
        goal = jnp.stack(
            [
                weight * diagonal(self.target),
                upper - pp * self.balls.max_growth,
                2**0.5 * lower,
                last,
            ]
        )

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


def _minimise_each(
    cost: Callable[[Array], Array], guess: Array, low: Array, high: Array, damping: Array
) -> Array:
    """Bracketed Newton on a sum of convex functions of one variable each."""

    def newton(t: Array) -> tuple[Array, Array]:
        slope, curvature = jax.jvp(jax.grad(cost), (t,), (jnp.ones_like(t),))
        return slope, t - slope / jax.lax.stop_gradient(curvature + damping)

    def body(carry: tuple) -> tuple:
        t, below, above, _, count = carry
        slope, proposal = newton(t)
        below, above = jnp.where(slope < 0, t, below), jnp.where(slope > 0, t, above)
        proposal = jnp.clip(proposal, low, high)
        inside = (proposal >= below) & (proposal <= above)
        proposal = jnp.where(inside, proposal, (below + above) / 2)
        # Newton squares the error.
        tolerance = epsilon(t) ** 0.5 * jnp.minimum(t, high - t) + epsilon(t) * t
        moving = jnp.any(jnp.abs(proposal - t) > tolerance)
        return proposal, below, above, moving, count + 1

    def solve(_: Callable, t: Array) -> Array:
        start = (t, jnp.full_like(t, low), jnp.full_like(t, high), jnp.bool_(True), jnp.int32(0))
        return jax.lax.while_loop(lambda c: c[3] & (c[4] < _NEWTON_STEPS), body, start)[0]

    # One more Newton step would change nothing, but it has the minimiser's implicit derivative.
    unsettled = lambda t: t - jnp.clip(newton(t)[1], low, high)
    return jax.lax.custom_root(unsettled, jnp.clip(guess, low, high), solve, lambda _, y: y)
