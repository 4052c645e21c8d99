"""Ground truth in NumPy and CVXPY. Nothing here uses the library's numerics."""

import functools
import itertools
import warnings

import cvxpy as cp
import numpy as np


def corners(n, m):
    return np.array(list(itertools.product([m, 1.0], repeat=n)))


def worst_rate(matrix, constraint):
    """The true δ of a matrix: the worst of all 2ⁿ corners, in float64."""
    matrix = np.asarray(matrix, np.float64)
    n, h, leak = matrix.shape[-1], constraint.euler_step, constraint.leak
    scaled = corners(n, constraint.min_slope)[:, :, None] * matrix[..., None, :, :]
    if h is None:
        values = np.linalg.eigvalsh(scaled + np.swapaxes(scaled, -1, -2))[..., -1] / 2
        return values.max(axis=-1) - leak
    gains = np.linalg.norm((1 - h * leak) * np.eye(n) + h * scaled, 2, axis=(-2, -1))
    return np.log(np.maximum(gains.max(axis=-1), 1e-300)) / h


def assert_admissible(matrix, constraint, delta=None):
    delta = constraint.delta if delta is None else delta
    assert np.isfinite(matrix).all()
    assert np.max(worst_rate(matrix, constraint)) <= delta + 1e-12


def in_its_ball(matrix, certificate):
    """The manual's `X`, for m = 0.1, h = 0.1 and δ = -0.2."""
    b, t = np.asarray(matrix, float), np.asarray(certificate, float)[..., None]
    left, right = t * (1 - 0.03025 * t) / (1 - 0.01 * t), np.expm1(-0.04) / 0.1 + 0.1 * t
    return (b + 0.55 * t * np.eye(b.shape[-1])) / np.sqrt(left * right.mT)


def certificate_constraints(b, constraint, delta=None):
    """The S-procedure on the slope bounds, written out from its definition."""
    n, m, h, leak = b.shape[0], constraint.min_slope, constraint.euler_step, constraint.leak
    delta = constraint.delta if delta is None else delta
    c, r, eye = (1 + m) / 2, (1 - m) / 2, np.eye(n)
    t = cp.diag(cp.Variable(n, nonneg=True))
    if h is None:
        corner = 2 * (delta + leak) * eye - c * (b + b.T) - r * t
        return [cp.bmat([[corner, r**0.5 * b.T], [r**0.5 * b, t]]) >> 0]
    rho, zero = np.exp(delta * h), np.zeros((n, n))
    u, v = (1 - h * leak) * eye + h * c * b, h * r * b
    return [cp.bmat([[rho**2 * eye, u.T, v.T], [u, eye - t, zero], [v, zero, t]]) >> 0]


def corner_constraints(b, constraint):
    bound = 2 * (constraint.delta + constraint.leak) * np.eye(b.shape[0])
    slopes = map(np.diag, corners(b.shape[0], constraint.min_slope))
    return [d @ b + b.T @ d << bound for d in slopes]


def nearest(matrix, constraint, perturbation="full", constraints=certificate_constraints):
    """CVXPY's nearest matrix and its distance."""
    matrix = np.asarray(matrix, np.float64)
    full = perturbation == "full"
    change = cp.Variable(matrix.shape if full else len(matrix))
    b = matrix + (change if full else cp.diag(change))
    problem = cp.Problem(cp.Minimize(cp.norm(cp.vec(change, "C"))), constraints(b, constraint))
    with warnings.catch_warnings(action="ignore"):
        problem.solve(cp.CLARABEL)
    return b.value, problem.value


def least_off_diagonal_move(matrix, constraint):
    """How far the other entries must go, if the diagonal is free."""
    b = cp.Variable(matrix.shape)
    change = cp.multiply(b - np.asarray(matrix, np.float64), 1 - np.eye(len(matrix)))
    problem = cp.Problem(
        cp.Minimize(cp.norm(change, "fro")), certificate_constraints(b, constraint)
    )
    with warnings.catch_warnings(action="ignore"):
        return problem.solve(cp.CLARABEL)


def hard_matrices(n, seed=0):
    """The shapes of matrix that break solvers."""
    rng = np.random.default_rng(seed)
    gaussian, eye = rng.normal(size=(n, n)), np.eye(n)
    return {
        "gaussian": gaussian,
        "zero": 0 * eye,
        "identity": eye,
        "minus identity": -eye,
        "skew": gaussian - gaussian.T,
        "jordan": np.eye(n, k=1) - 0.1 * eye,
        "rank one": np.outer(gaussian[0], gaussian[-1]),
        "ones": np.ones((n, n)),
        "uneven rows": np.logspace(-2, 2, n)[:, None] * gaussian,
    }


def network_matrix(field, metric, multipliers, growth, gain=None):
    """The S-procedure's matrix, in NumPy or CVXPY. It is ⪯ 0 if `metric = SᵀS` proves the field.

    `field` has `layers`, `linear`, `leak`, `step` and `slope`. With `gain`, the square of one, it
    also has `output`, and the layers' and the linear term's last columns take the input.
    """
    n, widths = len(field["layers"][-1]), [len(layer) for layer in field["layers"][:-1]]
    layers, linear = [np.asarray(w, float) for w in field["layers"]], np.asarray(field["linear"])
    inputs = 0 if gain is None else layers[0].shape[1] - n
    x, u, *units = np.split(np.eye(n + inputs + sum(widths)), np.cumsum([n, inputs, *widths[:-1]]))
    joined = np.vstack([x, u])
    rate = linear[:, : n + inputs] @ joined - field["leak"] * x + layers[-1] @ units[-1]
    arguments = np.vstack(
        [layers[0][:, : n + inputs] @ joined]
        + [w @ z for w, z in zip(layers[1:-1], units[:-1], strict=True)]
    )
    z = np.vstack(units)
    half = x.T @ metric @ rate + (z - field["slope"] * arguments).T @ multipliers @ (arguments - z)
    matrix = half + half.T - growth * (x.T @ metric @ x) + field["step"] * (rate.T @ metric @ rate)
    if gain is not None:
        y = np.asarray(field["output"], float) @ np.vstack([joined, units[-1]])
        matrix = matrix + y.T @ y - gain * (u.T @ u)
    return (matrix + matrix.T) / 2


def growth_of(field, rate):
    return np.expm1(2 * rate * field["step"]) / field["step"] if field["step"] else 2 * rate


def _unknowns(field):
    import cvxpy as cp

    n, units = len(field["layers"][-1]), sum(map(len, field["layers"][:-1]))
    return cp, cp.Variable((n, n), PSD=True), cp.diag(cp.Variable(units, nonneg=True))


def _solved(problem, stats=None, **options):
    with warnings.catch_warnings(action="ignore"):
        problem.solve(**{"solver": "CLARABEL"} | options)
    if stats is not None:
        stats.append(problem.solver_stats)
    return problem.value


def network_room(field, rate, overshoot, **options):
    """Positive if some certificate proves this rate and overshoot."""
    cp, metric, multipliers = _unknowns(field)
    room, identity = cp.Variable(), np.eye(metric.shape[0])
    matrix = network_matrix(field, metric, multipliers, growth_of(field, rate))
    bounds = [metric >> identity / overshoot**2, metric << identity]
    bounds = [metric == identity] if overshoot == 1 else bounds
    inside = matrix << -room * np.eye(matrix.shape[0])
    return _solved(cp.Problem(cp.Maximize(room), [inside, *bounds]), **options)


def network_gain(field, **options):
    cp, metric, multipliers = _unknowns(field)
    gain = cp.Variable()
    inside = network_matrix(field, metric, multipliers, 0, gain) << 0
    return _solved(cp.Problem(cp.Minimize(gain), [inside]), **options) ** 0.5


def convolution_matrix(kernel, size, padding, stride=1):
    """The dense matrix of a kernel with the axes `(*space, in, out)`, from its definition."""
    kernel = np.asarray(kernel, np.float64)
    along = []  # for each axis and tap, which pixel each output reads
    for n, k, s in zip(size, kernel.shape, np.broadcast_to(stride, len(size)), strict=False):
        count = (n - k) // s + 1 if padding == "VALID" else -(-n // s)
        before = {"VALID": 0, "SAME": max((count - 1) * s + k - n, 0) // 2}.get(
            padding, (k - 1) // 2
        )
        reads = np.arange(k)[:, None] + s * np.arange(count)[None] - before
        along.append((reads % n if padding == "CIRCULAR" else reads)[..., None] == np.arange(n))
    return sum(
        functools.reduce(np.kron, [*(a[i] for a, i in zip(along, tap, strict=True)), kernel[tap].T])
        for tap in np.ndindex(kernel.shape[:-2])
    )


def nearest_capped_kernel(kernel, size):
    """CVXPY's distance to the one-dimensional circular convolutions of norm at most 1."""
    units = np.eye(kernel.size).reshape(-1, *kernel.shape)
    matrices = np.array([convolution_matrix(unit, size, "CIRCULAR") for unit in units])
    taps = cp.Variable(kernel.size)
    matrix = cp.reshape(matrices.reshape(kernel.size, -1).T @ taps, matrices.shape[1:], order="C")
    return cp.Problem(
        cp.Minimize(cp.norm(taps - kernel.ravel())), [cp.sigma_max(matrix) <= 1]
    ).solve()
