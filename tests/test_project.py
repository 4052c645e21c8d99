import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CONSTRAINTS, EULER, FLOW, RUNTIME_ERRORS, approx, constraint, gaussian, name
from oracles import assert_admissible, hard_matrices, nearest, worst_rate

import jaxcontract as jc

pytestmark = pytest.mark.usefixtures("strict_dtypes")
every_constraint = pytest.mark.parametrize("c", CONSTRAINTS, ids=name)
both_perturbations = pytest.mark.parametrize("perturbation", ["full", "diagonal"])


def off_diagonal(matrix):
    return np.asarray(matrix)[..., ~np.eye(matrix.shape[-1], dtype=bool)]


@pytest.mark.parametrize("n", [1, 2, 6])
def test_admissible_as_stored(n, dtype):
    for c in CONSTRAINTS:
        for matrix in hard_matrices(n).values():
            for scale in (1e-6, 1e-2, 1.0, 1e2, 1e6):
                result = jc.project((scale * matrix).astype(dtype), c)
                assert result.matrix.dtype == dtype
                assert_admissible(result.matrix, c)


def test_diagonal_is_admissible_or_unreachable(dtype):
    for c in CONSTRAINTS:
        for matrix in hard_matrices(6).values():
            for scale in (1e-6, 1e-2, 0.3, 1e3):
                given = (scale * matrix).astype(dtype)
                result = jc.project(given, c, perturbation="diagonal", throw=False)
                if c.euler_step and result.status == jc.Status.unreachable:
                    assert np.isnan(result.matrix).all()
                    assert np.linalg.norm(given - np.diag(np.diag(given)), 2) > 0.5
                elif result.status == jc.Status.precision_exhausted:
                    assert c.min_slope == 0 and scale == 1e3 and dtype == "float32"
                else:
                    assert_admissible(result.matrix, c)
                    assert np.array_equal(off_diagonal(result.matrix), off_diagonal(given))


@hypothesis.given(
    seed=st.integers(0, 2**31),
    m=st.sampled_from([0.0, 1.0]) | st.floats(0.01, 1),
    h=st.none() | st.floats(0.01, 1),
    delta=st.floats(-1, 1),
    leak=st.floats(0, 3),
    log_scale=st.floats(-6, 6),
)
@hypothesis.settings(max_examples=150)
def test_any_result_is_admissible_and_proved(seed, m, h, delta, leak, log_scale):
    try:
        c = constraint(m, h, delta, leak)
        constraint(m, h, delta - 1e-3, leak)  # not too thin for float32
    except ValueError:
        hypothesis.reject()
    result = jc.project(gaussian(6, 6, seed=seed) * np.float32(10**log_scale), c)
    assert_admissible(result.matrix, c)
    assert jc.verify(result.matrix, c, result.certificate)


def test_a_certificate_with_an_entry_near_zero_costs_no_distance():
    for n in (6, 16):
        for scale in (3, 10, 30):
            matrix, c = np.float32(scale * hard_matrices(n)["jordan"]), CONSTRAINTS[-1]
            assert jc.project(matrix, c).distance == approx(nearest(matrix, c)[1], rel=1e-3)


@every_constraint
def test_distance_matches_cvxpy(c):
    for kind in ("gaussian", "skew", "rank one", "uneven rows"):
        matrix = (3 * hard_matrices(6)[kind]).astype(np.float32)
        result = jc.project(matrix, c)
        assert result.status == jc.Status.successful
        assert result.distance == approx(nearest(matrix, c)[1], rel=1e-3)


@every_constraint
def test_diagonal_distance_matches_cvxpy(c):
    matrix = 0.3 * gaussian(6, 6) + 3 * np.eye(6, dtype=np.float32)
    distance = jc.project(matrix, c, perturbation="diagonal").distance
    assert distance == approx(nearest(matrix, c, "diagonal")[1], rel=2e-3)


@every_constraint
def test_barely_inadmissible(c):
    far = 4 * gaussian(6, 6, seed=1)
    boundary = nearest(far, c)[0]
    matrix = (boundary + 1e-3 * (far - boundary)).astype(np.float32)
    error = jc.project(matrix, c).distance - nearest(matrix, c)[1]
    assert abs(error) < 1e-4 * np.linalg.norm(matrix)


@pytest.mark.parametrize("m", [0.01, 0.1, 0.5, 1.0])
def test_damped_rotation_against_its_formula(m):
    worst = lambda a, w: -a * (1 + m) / 2 + (1 - m) * np.hypot(a, w) / 2
    matrix = np.array([[-1, 2], [-2, -1]], np.float32)
    assert worst_rate(matrix, constraint(m, None)) == approx(worst(1, 2))
    delta = worst(1, 2) - 0.5
    b = np.asarray(jc.project(matrix, constraint(m, None, delta)).matrix, float)
    assert delta - 1e-3 < worst((-b[0, 0] - b[1, 1]) / 2, (b[0, 1] - b[1, 0]) / 2) <= delta


@both_perturbations
@every_constraint
def test_inside_comes_back_unchanged(c, perturbation):
    deeper = constraint(c.min_slope, c.euler_step, c.delta - 0.05, c.leak)
    inside = jc.project(2 * gaussian(6, 6), deeper).matrix
    result = jc.project(inside, c, perturbation=perturbation)
    assert np.array_equal(result.matrix, inside) and result.distance == 0

    first = jc.project(4 * gaussian(6, 6), c)
    again = jc.project(first.matrix, c, perturbation=perturbation, certificate=first.certificate)
    assert np.array_equal(again.matrix, first.matrix) and again.stats["num_steps"] == 0


def test_warm_start_saves_steps_and_a_wrong_one_is_harmless():
    first = jc.project(gaussian(6, 6), FLOW)
    nudged = first.matrix + 0.01 * gaussian(6, 6, seed=1)
    cold, warm = jc.project(nudged, FLOW), jc.project(nudged, FLOW, certificate=first.certificate)
    assert warm.stats["num_steps"] < cold.stats["num_steps"]
    assert warm.distance == approx(cold.distance, abs=1e-3)
    for value in (np.nan, -1.0, 0.0, 1e3, np.inf):
        for c in (FLOW, EULER):
            result = jc.project(gaussian(6, 6), c, certificate=np.full(6, value))
            assert_admissible(result.matrix, c)
            assert result.distance == approx(jc.project(gaussian(6, 6), c).distance, rel=1e-2)


@both_perturbations
def test_early_stop_is_admissible(perturbation):
    for c in (FLOW, EULER):
        result = jc.project(
            gaussian(6, 6) / 2, c, perturbation=perturbation, solver=jc.Splitting(max_steps=1)
        )
        assert result.status == jc.Status.max_steps_reached
        assert_admissible(result.matrix, c)


def test_batch_axes_and_status_under_jit():
    matrices = gaussian(2, 2, 6, 6)
    matrices[1, 0, 3, 3] = np.inf
    result = jax.jit(lambda a: jc.project(a, EULER, stacked=True, throw=False))(matrices)
    assert np.array_equal(result.status == jc.Status.nonfinite, [[False, False], [True, False]])
    assert np.isnan(result.matrix[1, 0]).all()
    for index in [(0, 0), (0, 1), (1, 1)]:
        assert_admissible(result.matrix[index], EULER)
        alone = jc.project(matrices[index], EULER)
        assert result.distance[index] == approx(alone.distance, rel=1e-3)
    with pytest.raises(ValueError, match=r"index \(1, 0\).*NaN or Inf"):
        jc.project(matrices, EULER, stacked=True)


def test_traced_delta_and_errors_under_jit():
    solve = jax.jit(lambda a, delta: jc.project(a, constraint(0.1, 0.1, delta)).matrix)
    assert_admissible(solve(gaussian(6, 6), -0.5), EULER, -0.5)
    with pytest.raises(RUNTIME_ERRORS, match="empty"):
        solve(gaussian(6, 6), -3.0).block_until_ready()
    with pytest.raises(RUNTIME_ERRORS, match="NaN or Inf"):
        solve(np.nan * gaussian(6, 6), -0.5).block_until_ready()


def test_large_matrix_by_the_certificate_written_out():
    n, (m, delta) = 200, (FLOW.min_slope, FLOW.delta)
    result = jc.project(gaussian(n, n), FLOW)
    b, t = np.asarray(result.matrix, float), np.asarray(result.certificate, float)
    form = (1 + m) / 2 * (b + b.T) + np.diag((1 - m) ** 2 / 4 * t) + b.T @ (b / t[:, None])
    assert t.min() > 0 and delta - 0.01 < np.linalg.eigvalsh(form)[-1] / 2 <= delta


@pytest.mark.parametrize(
    ("matrix", "options", "error", "message"),
    [
        (np.ones((2, 3)), {}, ValueError, "square"),
        (np.ones((3, 2, 2)), {}, ValueError, "stacked=True"),
        (np.eye(2), {"perturbation": "diagonal first"}, ValueError, "'full' or 'diagonal'"),
        (np.ones(3), {}, ValueError, "square"),
        (np.ones((0, 0)), {}, ValueError, "empty"),
        (np.broadcast_to(0.0, (10**5, 10**5)), {}, ValueError, "limit"),
        (np.full((6, 6), np.nan), {}, ValueError, "NaN or Inf"),
        (np.full((6, 6), 1e30), {}, ValueError, "float64, rescale"),
        (np.eye(2, dtype=np.float16), {}, TypeError, "float32 or float64"),
        (jnp.eye(2, dtype=jnp.bfloat16), {}, TypeError, "float32 or float64"),
        (1j * np.eye(2), {}, TypeError, "real"),
        (np.eye(2), {"perturbation": "sparse"}, ValueError, "'full' or 'diagonal'"),
        (np.eye(2), {"certificate": np.ones(3)}, ValueError, "certificate of shape"),
        (np.eye(2), {"solver": jc.Splitting}, TypeError, r"Splitting\(\)"),
        (20 * gaussian(6, 6), {"perturbation": "diagonal"}, ValueError, "smaller euler_step"),
        (2 * gaussian(6, 6), {"perturbation": "diagonal"}, ValueError, "smaller euler_step"),
    ],
)
def test_errors_name_their_cause(matrix, options, error, message):
    with pytest.raises(error, match=message):
        jc.project(matrix, EULER, **options)


@pytest.mark.parametrize("m", [0.1, 0.5, 0.9])
def test_a_matrix_on_the_boundary_converges(m):
    for delta in (-0.2, 0.1, 0.7):
        matrix = np.float32(min(delta, delta / m) * np.eye(6))
        result = jc.project(matrix, constraint(m, None, delta))
        assert result.status == jc.Status.successful and result.distance < 1e-4


@every_constraint
def test_projecting_twice_converges_without_the_certificate(c):
    once = jc.project(gaussian(4, 6, 6), c, stacked=True).matrix
    twice = jc.project(once, c, stacked=True)
    assert np.all(twice.status == jc.Status.successful) and np.all(twice.stats["num_steps"] <= 30)
    assert np.all(twice.distance <= 1e-4 * (1 + np.linalg.norm(once, axis=(1, 2))))
