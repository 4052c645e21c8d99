"""The step that a GPU takes. Without one, it runs on the CPU and its kernel in an interpreter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    CONSTRAINTS,
    EULER,
    RUNTIME_ERRORS,
    gaussian,
    name,
    node,
    pushes,
    run,
    scan,
    with_spectrum,
)
from oracles import assert_admissible

import jaxcontract as jc
from jaxcontract._spectral import gpu, squaring
from jaxcontract._spectral.squaring import side_of
from jaxcontract._transforms import jobs

ON_GPU = gpu.is_present()
needs_kernel = pytest.mark.skipif(
    jax.__version_info__ < (0, 11) or (ON_GPU and not gpu.runs_kernel()),
    reason="the kernel is not used with this JAX or this GPU",
)


@pytest.fixture(autouse=True, scope="module")
def as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "is_present", lambda: True)
        yield


@pytest.fixture
def without_fallback(monkeypatch):
    """A step that would be redone with branches stays NaN."""
    monkeypatch.setattr(jobs, "rarely", lambda condition, branch, value: value)
    jobs._at_once.clear_cache()
    yield
    jobs._at_once.clear_cache()


def kernel_runner():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if ON_GPU:
        return contextlib.nullcontext()
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))


@needs_kernel
@pytest.mark.parametrize("n", [1, 5, 64])
def test_the_kernel_squares(n, capsys):
    from jaxcontract._spectral.squaring_kernel import squarings

    start = with_spectrum(np.linspace(-1, 1, n)).astype(np.float32)
    pairs, expected = np.float32([[2, -1], [-1.5, 0.7], [1, -0.2]]), start.astype(float)
    for factor, shift in pairs:
        expected = factor * expected @ expected + shift * np.eye(n)
    with kernel_runner():
        result = np.asarray(jax.jit(squarings)(start, pairs))
    assert np.linalg.norm(result - expected, 2) < 3e-5
    assert "RACE" not in capsys.readouterr().out


@needs_kernel
def test_the_kernel_shows_an_overflow():
    from jaxcontract._spectral.squaring_kernel import squarings

    with kernel_runner(), np.errstate(all="ignore"):
        result = jax.jit(squarings)(jnp.diag(jnp.float32([0.5, 1e5])), jnp.float32([[2, -1]]))
    assert np.isnan(result).any()


@needs_kernel
def test_the_kernel_keeps_a_batch_apart():
    from jaxcontract._spectral.squaring_kernel import squarings

    sizes, pairs = jnp.float32([0.2, 0.5, 0.9]), jnp.float32([[1, 0]] * 3)
    with kernel_runner():
        result = jax.jit(jax.vmap(lambda size: squarings(size * jnp.eye(7), pairs)))(sizes)
    np.testing.assert_allclose(result, np.multiply.outer(sizes**8, np.eye(7)), atol=1e-5)


@needs_kernel
@pytest.mark.parametrize("setting", ["plain", "x64", "explicit mesh"])
def test_a_stack_of_weights_lowers_for_each_platform(monkeypatch, setting):
    weights = node(batch=(2,), n=7), jc.NormCapped(jnp.eye(50, 90) / 2, 1.0)
    transform = jc.keep_contractive(throw=False)
    leaves, structure = jax.tree.flatten((weights, transform.init(weights), weights))
    monkeypatch.setattr(gpu, "_generation", lambda: 9)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    step = jax.jit(lambda *xs: jax.tree.leaves(transform.update(*structure.unflatten(xs))))
    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Explicit,))
    with (
        jax.numpy_rank_promotion("allow"),  # for JAX's own eigh on TPUs
        jax.enable_x64(setting == "x64"),
        jax.set_mesh(mesh) if setting == "explicit mesh" else contextlib.nullcontext(),
    ):
        for platform in ("cuda", "tpu") if setting == "plain" else ("cuda",):
            module = jax.export.export(step, platforms=[platform])(*leaves).mlir_module()
            assert ("mosaic_gpu" in module) == (platform == "cuda")


def chopped(x, bits):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.trunc(fraction * 2.0**bits), exponent - bits)


def pessimistic_tensor_core(a, b):
    """Three products of 11-bit halves. Every rounding is towards zero, so the errors add up."""
    high = [chopped(np.asarray(x, float), 11) for x in (a, b)]
    low = [chopped(np.asarray(x) - half, 11) for x, half in zip((a, b), high, strict=True)]
    total = np.zeros(a.shape)
    for left, right in ((low[0], high[1]), (high[0], low[1]), high):
        for k in range(0, len(a), 8):
            total = chopped(total + left[:, k : k + 8] @ right[k : k + 8], 24)
    return total.astype(np.float32)


@pytest.mark.parametrize(
    ("n", "emulated"), [(n, False) for n in (1, 6, 64, 100, 256)] + [(6, True), (64, True)]
)
def test_the_check_by_squaring_is_never_on_the_wrong_side(monkeypatch, n, emulated):
    if emulated:

        def multiply(a, b):
            with np.errstate(all="ignore"):
                return pessimistic_tensor_core(a, b)

        monkeypatch.setattr(gpu, "runs_kernel", lambda: False)
        monkeypatch.setattr(
            squaring, "product", lambda a, b, _: jax.pure_callback(multiply, a, a, b)
        )
    check = jax.jit(lambda q: side_of(q))
    # Crowds at either end, and eigenvectors of equal entries, make rounding errors add up.
    rests = [np.full(n - 1, -1.0), np.full(n - 1, -1e-3), -np.geomspace(1e-3, 1, n - 1)]
    mirror = np.eye(n) - 2 / n
    shapes = with_spectrum, np.diag, lambda values: (mirror * values) @ mirror
    for rest in rests:
        for shape in shapes:
            for scale in (1.0, 1e-6):
                make = lambda top: (scale * shape(np.append(rest, top))).astype(np.float32)  # noqa: B023
                for top in np.geomspace(1e-6, 1, 7):
                    inside, outside = check(make(-top)), check(make(top))
                    assert not inside.fails and not outside.holds
                    assert top < 1e-2 or (inside.holds and outside.fails)
                assert not check(make(0)).holds and check(make(1e6)).fails


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_check_by_squaring_passes_nothing_that_is_not_finite(bad):
    for i, j in [(0, 0), (0, 5), (5, 5)]:
        assert not jax.jit(side_of)((-jnp.eye(6) / 2).at[i, j].set(bad)).holds


@pytest.mark.parametrize("c", CONSTRAINTS[::2], ids=name)
def test_every_weight_of_a_run_is_admissible(c):
    params, transform = node(c), jc.keep_contractive()
    state, grads = (optax.adam(1).init(params), transform.init(params)), pushes(params, 60)

    @jax.jit
    def train(rate):
        return scan(optax.chain(optax.adam(rate), transform), params, state, grads)[1]

    for rate in (1e-6, 1e-4, 1e-2, 1.0):
        assert_admissible(train(rate).matrix, c)


@pytest.mark.parametrize("width", [9, 260], ids=["by squaring", "by Cholesky"])
def test_ordinary_steps_need_no_branch(without_fallback, width):
    tall = jnp.asarray(gaussian(300, width))
    capped = jc.project_params([jc.NormCapped(tall, 1.5), jc.NormCapped(tall.T, 1.0, True)])
    sgd = optax.partition({0: optax.sgd(2e-3), 1: optax.sgd(1e-3 / width**0.5)}, lambda _: (0, 1))
    history, state = run(optax.chain(sgd, jc.keep_contractive()), (node(), capped))
    assert_admissible(history[0].matrix, EULER)
    for weight in history[1]:
        norms = np.linalg.norm(np.asarray(weight.matrix, float), 2, axis=(1, 2)) / weight.max_norm
        assert norms.min() > 0.99 and norms.max() <= 1
    assert state[1].distance > 0


def test_the_fallback_is_the_only_branch(without_fallback):
    params, transform = (node(), jc.NormCapped(jnp.eye(3, 5), 1.1)), jc.keep_contractive()
    program = jax.jit(transform.update).lower(params, transform.init(params), params).as_text()
    assert "stablehlo.while" not in program and "callback" not in program


def test_a_step_that_stays_inside_is_untouched_however_near_the_boundary():
    transform = jc.keep_contractive()
    update = jax.jit(transform.update)
    for gap in np.geomspace(3e-6, 0.1, 12):
        values = np.append(np.linspace(0.2, 0.9, 7), 1 - gap)
        weight = jc.NormCapped(jnp.float32(0.999 * with_spectrum(values)), 1.0)
        step = jax.tree.map(lambda w: w * (1 / 0.999 - 1), weight)
        updates, _ = update(step, transform.init(weight), weight)
        assert np.array_equal(updates.matrix, step.matrix)


def test_only_the_weight_that_needs_a_branch_is_redone():
    params = node(), jc.NormCapped(jnp.eye(3, 5), 1.01)
    transform, small = jc.keep_contractive(), jax.tree.map(lambda p: 0.02 * p, params)
    update, state = jax.jit(transform.update), transform.init(params)
    calm, _ = update(small, state, params)
    wild, after = update((small[0], jax.tree.map(lambda p: 50 * p, params[1])), state, params)
    assert np.array_equal(wild[0].matrix, calm[0].matrix) and after.slow_steps == 1
    assert jc.verify_params(optax.apply_updates(params, wild))


def test_a_misplaced_transform_still_raises():
    optimizer = optax.chain(jc.keep_contractive(), optax.adam(0.5))
    with pytest.raises(RUNTIME_ERRORS, match=r"last in optax\.chain"):
        jax.block_until_ready(run(optimizer, node()))
