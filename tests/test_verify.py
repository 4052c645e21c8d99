import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from cases import CONSTRAINTS, EULER, FLOW, approx, constraint, gaussian
from oracles import hard_matrices, worst_rate

import jaxcontract as jc
from jaxcontract._solvers import corners

pytestmark = pytest.mark.usefixtures("strict_dtypes")
ROTATION = np.array([[-1.0, 2.0], [-2.0, -1.0]], np.float32)
matrices = st.builds(
    lambda kind, seed, shift, log_scale: (
        (hard_matrices(6, seed)[kind] - shift * np.eye(6)) * 10**log_scale
    ).astype(np.float32),
    st.sampled_from(sorted(hard_matrices(1))),
    st.integers(0, 1000),
    st.sampled_from([0.0, 1.0, 4.0]),
    st.floats(-6, 6),
)


@hypothesis.given(matrices, st.sampled_from(CONSTRAINTS))
@hypothesis.settings(max_examples=150)
def test_verdict_brackets_the_truth(matrix, c):
    verdict, truth = jc.verify(matrix, c), worst_rate(matrix, c)
    slack = 1e-13 * (1 + float(np.abs(matrix).max()))
    assert verdict.lower - slack <= truth <= verdict.upper + slack
    if abs(truth - c.delta) > 1e4 * slack:
        assert verdict.status == ("proved" if truth < c.delta else "refuted")


@hypothesis.given(matrices, st.sampled_from([0.0, 0.01, 0.1, 0.5, 0.99, 1.0]))
@hypothesis.settings(max_examples=150)
def test_log_norm_bounds_bracket_the_truth(matrix, m):
    bounds, truth = (
        jc.log_norm_bounds(matrix, min_slope=m),
        worst_rate(matrix, constraint(m, None, 1.0)),
    )
    size = float(np.linalg.norm(matrix))
    assert truth - 1e-5 * size - 1e-36 <= float(bounds.lower) <= truth + 1e-12 * size
    assert truth - 1e-12 * size <= float(bounds.upper) <= truth + 0.2 * size + 1e-9
    assert jc.log_norm(np.asarray(bounds.slopes)[:, None] * matrix) == approx(
        truth, abs=1e-5 * size
    )


def test_lower_bound_is_exact_at_14_and_holds_at_15(x64):
    for n, gap in [(14, 1e-12), (15, 0.05)]:
        matrix = gaussian(n, n).astype(float)
        bounds, truth = jc.log_norm_bounds(matrix, min_slope=0.1), worst_rate(matrix, FLOW)
        assert truth - gap <= float(bounds.lower) <= truth <= bounds.upper


def test_three_outcomes_above_the_enumeration_limit():
    n = corners.ENUMERATION_LIMIT + 1
    matrix = gaussian(n, n, seed=2) - 4 * np.eye(n)
    loose = jc.verify(matrix, FLOW)
    truth = worst_rate(matrix, FLOW)
    assert loose.lower <= truth < loose.upper - 1e-3
    at = lambda delta: jc.verify(matrix, constraint(0.1, None, delta))
    assert at(loose.upper + 1e-6).status == "proved"
    unknown, refuted = at((truth + loose.upper) / 2), at(truth - 0.1)
    assert (
        unknown.status == "unknown" and refuted.status == "refuted" and not unknown and not refuted
    )
    witness = refuted.slopes[:, None] * matrix
    assert np.linalg.eigvalsh(witness + witness.T)[-1] / 2 > truth - 0.1


def test_finds_the_proof_of_a_projection_again(dtype):
    for c in (FLOW, EULER):
        assert jc.verify(jc.project(gaussian(15, 15).astype(dtype), c).matrix, c)


@pytest.mark.parametrize("t", [-1.0, 0.0, np.nan, 40.0, 101.0, 1e4])
def test_certificate_out_of_range_proves_nothing(t):
    # Past its pole at t = 100, L is positive again and the ball is centred on -0.55 t.
    matrix = -0.55 * np.nan_to_num(t) * np.eye(15) - 0.1 * (t <= 0)
    assert not jc.verify(matrix, constraint(0.1, 0.1, -0.5), np.full(15, t))


def test_a_contractive_flow_is_not_a_contractive_network():
    assert jc.verify(-25 * np.eye(6), FLOW)
    assert np.exp(jc.verify(-25 * np.eye(6), EULER).lower) == approx(1.5**10)


@pytest.mark.parametrize("n", [6, 15])
def test_exact_boundary_cases_are_proved(n):
    assert jc.verify(np.zeros((n, n)), constraint(0.1, None))
    assert jc.verify(hard_matrices(n)["skew"], constraint(1.0, None))


def test_a_stack_is_as_good_as_its_worst():
    assert jc.verify(
        np.stack([-3 * np.eye(6), -4 * np.eye(6)]), FLOW, stacked=True
    ).upper == approx(-0.3)
    assert jc.verify(np.stack([-3 * np.eye(6), np.eye(6)]), FLOW, stacked=True).status == "refuted"


def test_bad_input():
    with pytest.raises(ValueError, match="NaN or Inf"):
        jc.verify(np.full((2, 2), np.inf), FLOW)
    with pytest.raises(ValueError, match="NaN or Inf"):
        jc.log_norm_bounds(np.full((2, 2), np.nan), min_slope=0.1)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda a: jc.verify(a, FLOW))(ROTATION)
    with pytest.raises(TypeError, match="Contraction"):
        jc.verify(ROTATION, -0.2)


def test_critical_slope_closed_forms():
    bracket = jc.critical_slope(ROTATION, 0.0)
    assert bracket.lower <= (3 - 5**0.5) / 2 <= bracket.upper < bracket.lower + 1e-4
    assert jc.critical_slope(ROTATION, 1.0).upper == 0
    never = jc.critical_slope(ROTATION, -1.5)
    assert never.lower == never.upper == np.inf


@pytest.mark.parametrize("n", [6, 15])
def test_critical_slope_against_enumeration(n):
    matrix = gaussian(n, n) - 6 * np.eye(n, dtype=np.float32)
    bracket = jc.critical_slope(matrix, -0.2)
    lower, upper = float(bracket.lower), float(bracket.upper)
    assert 0 < lower <= upper < lower + (1e-4 if n == 6 else 0.03)
    assert (
        worst_rate(matrix, constraint(upper, None))
        <= -0.2
        < worst_rate(matrix, constraint(lower, None))
    )
