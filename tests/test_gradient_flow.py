import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, FLOW, approx, constraint, gaussian, node, pushes, scan
from oracles import assert_admissible, corner_constraints, hard_matrices, nearest, worst_rate

import jaxcontract as jc
from jaxcontract.gradient_flow import functional, gradient, integrate, newton_step

SLOPES = np.array([[1.0, 0.1, 1.0, 0.1], [0.1, 0.1, 1.0, 1.0]])
MATRIX = gaussian(4, 4, seed=3).astype(float)
START = gaussian(4, 4, seed=1).astype(float)
START /= np.linalg.norm(START)
SOLVER = jc.GradientFlow()


def test_functional_is_the_talks_formula(x64):
    scaled = SLOPES[0][:, None] * (MATRIX + 0.5 * START)
    expected = np.sum(np.maximum(np.linalg.eigvalsh(scaled + scaled.T) / 2 + 0.2, 0) ** 2) / 2
    assert functional(START, MATRIX, 0.5, SLOPES[0], -0.2) == approx(expected)


def test_gradient_agrees_with_autodiff(x64):
    automatic = jax.grad(functional)(START, MATRIX, 0.5, SLOPES, -0.2)
    np.testing.assert_allclose(
        0.5 * gradient(START, MATRIX, 0.5, SLOPES, -0.2), automatic, atol=1e-12
    )
    diagonal = gradient(START, MATRIX, 0.5, SLOPES, -0.2, perturbation="diagonal")
    np.testing.assert_allclose(0.5 * diagonal, np.diag(np.diag(automatic)), atol=1e-12)


@pytest.mark.parametrize("perturbation", ["full", "diagonal"])
def test_flow_keeps_the_norm_descends_and_gives_the_derivative(perturbation, x64):
    solve = lambda eps: integrate(
        START, MATRIX, eps, SLOPES, -0.2, perturbation=perturbation, tolerance=1e-6, save_path=True
    )
    flow = solve(0.5)
    assert flow.converged
    path = np.asarray(flow.path)[np.isfinite(flow.path).all(axis=(1, 2))]
    values = [functional(e, MATRIX, 0.5, SLOPES, -0.2) for e in path]
    assert len(path) > 5 and np.all(np.diff(values) <= 1e-13) and values[-1] < 0.9 * values[0]
    np.testing.assert_allclose(np.linalg.norm(path, axis=(1, 2)), 1, atol=1e-14)

    slope = (solve(0.5001).value - solve(0.4999).value) / 2e-4
    assert -np.linalg.norm(flow.gradient) == approx(slope, rel=1e-6)
    assert newton_step(0.5, flow.value, flow.gradient) == approx(0.5 - flow.value / slope)


def test_flow_that_runs_out_of_steps_says_so(x64):
    assert not integrate(START, MATRIX, 0.5, SLOPES, -0.2, max_steps=2).converged


@pytest.mark.parametrize(("n", "perturbation"), [(8, "full"), (5, "diagonal")])
def test_solver_against_every_corner(n, perturbation):
    for seed, c in enumerate([FLOW, constraint(0.0, None, -0.2, leak=1.0)]):
        matrix = gaussian(n, n, seed=seed)
        result = jc.project(matrix, c, perturbation=perturbation, solver=SOLVER)
        exact, stats = nearest(matrix, c, perturbation, corner_constraints)[1], result.stats
        assert result.status == jc.Status.successful
        assert_admissible(result.matrix, c)
        assert 0.99 * exact < stats["lower_bound"] <= exact <= result.distance < 1.01 * exact
        steps = int(stats["num_steps"])
        assert (
            np.all(np.diff(stats["epsilons"][:steps]) >= 0)
            and np.isnan(stats["values"][steps:]).all()
        )
        outside = matrix + stats["epsilon"] * stats["direction"]
        assert np.linalg.norm(outside - result.matrix) < 0.02 * exact


def test_solver_on_hard_matrices():
    for c in (FLOW, constraint(0.1, None), constraint(1.0, None, 0.3)):
        for matrix in hard_matrices(5).values():
            for scale in (1e-6, 1.0, 1e6):
                given = (scale * matrix).astype(np.float32)
                result = jc.project(given, c, perturbation="diagonal", solver=SOLVER)
                assert_admissible(result.matrix, c)
                assert np.array_equal(np.triu(result.matrix, 1), np.triu(given, 1))
                if worst_rate(given, c) < c.delta - 0.01 * (scale + 1):
                    assert result.distance == 0


def test_solver_at_width_64():
    matrix = gaussian(64, 64) / 8
    result = jc.project(matrix, FLOW, solver=SOLVER)
    assert jc.verify(result.matrix, FLOW, result.certificate)
    assert result.stats["lower_bound"] <= result.distance < 1.02 * jc.project(matrix, FLOW).distance


def test_the_talks_training_loop():
    optimizer = optax.chain(optax.adam(0.1), jc.keep_contractive(solver=SOLVER))
    weight = node(FLOW, 4)
    outward = jax.tree.map(lambda g: g / 10, pushes(weight, 15))
    outward = jc.Contractive(
        outward.matrix - jnp.eye(4)[None], outward.certificate, FLOW, stacked=True
    )
    (_, state), history = scan(optimizer, weight, optimizer.init(weight), outward)
    assert_admissible(history.matrix, FLOW)
    assert state[1].distance > 0 and worst_rate(history.matrix, FLOW).min() > FLOW.delta - 1e-2


def test_distance_has_a_gradient_and_the_matrix_refuses(x64):
    def solve(matrix, delta):
        return jc.project(matrix, constraint(0.1, None, delta), solver=SOLVER)

    exact = lambda a, delta: nearest(a, constraint(0.1, None, delta), "full", corner_constraints)[1]
    by_matrix, by_delta = jax.grad(lambda *a: solve(*a).distance, (0, 1))(MATRIX, -0.2)
    along = (exact(MATRIX + 1e-3 * START, -0.2) - exact(MATRIX - 1e-3 * START, -0.2)) / 2e-3
    assert np.sum(by_matrix * START) == approx(along, abs=5e-3)
    assert by_delta == approx((exact(MATRIX, -0.199) - exact(MATRIX, -0.201)) / 2e-3, rel=1e-2)
    with pytest.raises(NotImplementedError, match="Splitting"):
        jax.eval_shape(jax.grad(lambda a: jnp.sum(solve(a, -0.2).matrix)), MATRIX)


def test_euler_is_refused():
    with pytest.raises(ValueError, match="euler_step=None"):
        jc.project(MATRIX, EULER, solver=SOLVER)
    with pytest.raises(ValueError, match="euler_step=None"):
        jc.keep_contractive(solver=SOLVER).init(node())


def test_a_repair_that_is_not_proved_never_wins_by_being_nearer(monkeypatch):
    def gives_up(self, task):
        status = jc.Status.precision_exhausted
        return 0.99 * task.matrix + 0.01 * given, jnp.ones(3), status, {}, None

    given, c = jnp.eye(3), jc.Contraction(min_slope=0.1, euler_step=None, delta=-0.2)
    monkeypatch.setattr(jc.Splitting, "solve", gives_up)
    result = jc.project(given, c, solver=jc.GradientFlow(max_steps=37))  # its own compilation
    assert_admissible(result.matrix, c)
