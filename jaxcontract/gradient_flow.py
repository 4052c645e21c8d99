r"""The method of De Marinis, Guglielmi, Savostianov, Sicilia and Tudisco, piece by piece.

Write the result as `B = A + εE` with `‖E‖_F = 1`. The inner level follows a gradient flow to the
`E` that minimises `F_ε(E)`; the outer level finds the smallest zero of `f(ε) = min_E F_ε(E)` by
Newton's method. `jaxcontract.GradientFlow` puts the pieces together as a solver.

Every function is pure and jitted. `slopes` is the diagonal of `D`, or a stack of diagonals, over
which `F` then sums. With a leak, pass `delta + leak`.
"""

from ._solvers.norm_preserving_flow import Flow, functional, gradient, integrate, newton_step

__all__ = ["Flow", "functional", "gradient", "integrate", "newton_step"]
