"""Kernels, against the dense matrix of their convolution."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import EULER, FLOW, RUNTIME_ERRORS, constraint, gaussian, name, pushes, run, scan
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_admissible, convolution_matrix, nearest_capped_kernel, worst_rate

import jaxcontract as jc
from jaxcontract.experiments import load, save

PADDINGS = ["SAME", "VALID", "CIRCULAR"]
CAP = jc.NormCap(1.0)


def true_norm(kernel, size, padding, stride=1):
    return np.linalg.norm(convolution_matrix(kernel, size, padding, stride), 2)


def capped(kernel, size, padding="SAME", stride=1, layout="x@A", cap=1.0):
    kernel = kernel if layout == "x@A" else np.moveaxis(kernel, (-1, -2), (0, 1))
    how = dict(layout=layout, input_size=size, padding=padding, stride=stride)
    return jc.CappedKernel(jnp.asarray(kernel), cap, **how)


def picking(size, padding="SAME", **how):
    return dict(where=lambda p: jc.Kernel(p["K"], size, padding, **how), layout="x@A")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("stride", [1, 2, (4, 1)])
@pytest.mark.parametrize("layout", ["A@x", "x@A"])
def test_a_bound_is_tight_on_16_by_16(padding, stride, layout):
    kernel, x = gaussian(3, 3, 2, 3), gaussian(16, 16, 2)
    node = capped(kernel, (16, 16), padding, stride, layout)
    matrix, verdict = convolution_matrix(kernel, (16, 16), padding, stride), node.verify()
    norm = np.linalg.norm(matrix, 2)
    assert 0.9 * norm <= verdict.lower <= norm <= verdict.upper <= 1.1 * norm
    y = node(x) if layout == "x@A" else np.moveaxis(node(np.moveaxis(x, 2, 0)), 0, 2)
    np.testing.assert_allclose(y.ravel(), matrix @ x.ravel(), atol=1e-5)


@settings(max_examples=25)
@given(st.data(), st.sampled_from(PADDINGS), st.integers(-6, 6))
def test_a_bound_holds_for_any_shape(data, padding, scale):
    draw = lambda low, high: data.draw(st.integers(low, high))
    axes = [(draw(1, 6), draw(1, 3)) for _ in range(draw(1, 2))]
    size = [s * draw(k, 150 if len(axes) == 1 else 6) for k, s in axes]
    size = [n + (padding != "CIRCULAR") * draw(0, 1) for n in size]
    extent, stride = zip(*axes, strict=True)
    kernel = gaussian(*extent, draw(1, 2), draw(1, 2), seed=draw(0, 99)) * np.float32(10.0**scale)
    verdict = capped(kernel, size, padding, stride).verify()
    assert verdict.lower <= true_norm(kernel, size, padding, stride) <= verdict.upper


@pytest.mark.parametrize("taps", [2, 3, 5, 8])
def test_a_coarse_grid_covers_every_frequency_of_a_long_input(taps):
    for seed in range(20):
        kernel = gaussian(taps, 1, 1, seed=seed)
        peak = np.abs(np.fft.rfft(kernel.ravel().astype(float), 10**5)).max()
        assert peak <= capped(kernel, (10**9,)).verify().upper <= 1.03 * peak


@pytest.mark.parametrize(("padding", "stride"), [("SAME", 1), ("VALID", 2), ("CIRCULAR", 3)])
def test_a_cap_holds_at_every_step(padding, stride, dtype):
    node = jc.project_params(capped(gaussian(3, 4, 2, 3).astype(dtype), (6, 6), padding, stride))
    history, _ = run(optax.chain(optax.adam(0.02), jc.keep_contractive()), node)
    norms = [true_norm(kernel, (6, 6), padding, stride) for kernel in history.kernel]
    assert 0.7 < max(norms) <= 1 and jc.verify_params(history)


def test_a_projection_is_near_the_nearest_and_then_stays():
    kernel = gaussian(3, 2, 2)
    node = jc.project_params(capped(kernel, (6,), "CIRCULAR"))
    assert np.linalg.norm(node.kernel - kernel) < 1.1 * nearest_capped_kernel(kernel, (6,))
    np.testing.assert_array_equal(jc.project_params(node).kernel, node.kernel)
    for scale in (0, 1e-6, 1e3, 1e6):
        far = jc.project_params(capped(np.float32(scale) * kernel, (6,), "CIRCULAR"))
        assert min(scale, 0.9) <= true_norm(far.kernel, (6,), "CIRCULAR") <= 1
    with pytest.raises(ValueError, match="NaN"):
        jc.project_params(capped(np.nan * kernel, (6,), "CIRCULAR"))


CONSTRAINTS = [EULER, FLOW, constraint(0.0, 0.1, -0.2, leak=1.0), constraint(1.0, None, -0.2)]


@pytest.mark.parametrize("c", CONSTRAINTS, ids=name)
@pytest.mark.parametrize(("size", "padding"), [((2, 2), "SAME"), ((4,), "CIRCULAR")])
def test_a_contraction_holds_at_every_corner_and_step(c, size, padding):
    start, select = {"K": 3 * gaussian(*[3] * len(size), 2, 2)}, picking(size, padding)
    verdict = jc.verify_params(start, c, **select).verdicts["params['K']"]
    rate = worst_rate(convolution_matrix(start["K"], size, padding), c)
    assert verdict.status == "refuted" and verdict.lower <= rate <= verdict.upper
    optimizer = optax.chain(optax.adam(0.1), jc.keep_contractive(c, **select))
    history, _ = run(optimizer, jc.project_params(start, c, **select))
    assert_admissible([convolution_matrix(kernel, size, padding) for kernel in history["K"]], c)
    assert jc.verify_params(history, c, **select, stacked=True)


def test_a_certificate_is_found_again_for_channels_of_many_scales():
    scales = np.geomspace(0.1, 10, 12, dtype=np.float32)
    select = picking((6, 6))
    params = jc.project_params({"K": gaussian(3, 3, 12, 12) * scales}, FLOW, **select)
    schedule = optax.cosine_decay_schedule(0.05, 60)
    optimizer = optax.chain(optax.adam(schedule), jc.keep_contractive(FLOW, **select))
    history, state = run(optimizer, params, 60)
    t = state[1].memories[0].own.certificate
    assert t.shape == (12,) and t.max() > 3 * t.min()
    assert jc.verify_params({"K": history["K"][-1]}, FLOW, **select)


def test_a_changed_kernel_is_noticed_and_a_schedule_is_met():
    node = jc.ContractiveKernel(gaussian(3, 2, 2), EULER, layout="x@A", input_size=(4,))
    node = jc.project_params(node)
    optimizer = optax.chain(
        optax.sgd(0.1), jc.keep_contractive(delta=lambda step: -0.2 - step / 100)
    )
    (node, state), _ = scan(optimizer, node, optimizer.init(node), pushes(node, 21))
    assert_admissible(convolution_matrix(node.kernel, (4,), "SAME"), EULER, delta=-0.4)
    with pytest.raises(RUNTIME_ERRORS, match="differ from those"):
        flipped = eqx.tree_at(lambda node: node.kernel, node, -node.kernel)
        jax.block_until_ready(optimizer.update(node, state, flipped))


def test_a_whole_flax_network_under_one_cap():
    conv = flax.linen.Conv
    net = flax.linen.Sequential(
        [conv(3, (3, 3), strides=2), conv(2, (2, 3), padding="CIRCULAR"), flax.linen.Dense(2)]
    )
    x = jnp.zeros((8, 8, 2))
    params = jax.tree.map(lambda p: 5 * p, net.init(jax.random.key(0), x))

    def where(p):
        first, second, last = (layer["kernel"] for layer in p["params"].values())
        return jc.Kernel(first, (8, 8), stride=2), jc.Kernel(second, (4, 4), "CIRCULAR"), last

    gain = lambda p: np.linalg.norm(jax.jacfwd(net.apply, 1)(p, x).reshape(-1, x.size), 2)
    select = dict(where=where, layout="x@A")
    assert jc.verify_params(params, CAP, **select).status == "refuted" and gain(params) > 1
    optimizer = optax.chain(optax.adam(0.05), jc.keep_contractive(CAP, **select))
    params = jc.project_params(params, CAP, **select)
    (params, _), _ = scan(optimizer, params, optimizer.init(params), pushes(params, 10))
    assert jc.verify_params(params, CAP, **select) and 0.2 < gain(params) <= 1


def equinox_layer(**how):
    return eqx.nn.Conv1d(2, 2, 3, use_bias=False, key=jax.random.key(0), **how)


def test_an_equinox_layer_contracts():
    select = dict(where=lambda layer: jc.Kernel(layer, (4,), "CIRCULAR"), layout="A@x")
    layer = jc.project_params(equinox_layer(padding=1, padding_mode="CIRCULAR"), EULER, **select)
    assert_admissible(jax.jacfwd(layer)(jnp.zeros((2, 4))).reshape(8, 8), EULER)


@pytest.mark.parametrize(
    ("c", "layer", "stated", "message"),
    [
        (CAP, dict(padding=1, padding_mode="REFLECT"), {}, "Only zero and circular"),
        (CAP, dict(padding=1, padding_mode="CIRCULAR"), {}, "Only zero and circular"),
        (
            CAP,
            dict(padding=2, padding_mode="CIRCULAR"),
            dict(padding="CIRCULAR"),
            "repeats outputs",
        ),
        (CAP, dict(dilation=2), {}, "Dilated"),
        (CAP, dict(groups=2), {}, "grouped"),
        (CAP, {}, dict(stride=2), "stride"),
        (CAP, {}, dict(padding="REFLECT"), "not covered"),
        (CAP, dict(stride=3), dict(padding="CIRCULAR", stride=3), "must divide"),
        (CAP, {}, dict(input_size=(8, 8, 2)), "without the channels"),
        (EULER, dict(padding=[(2, 0)]), {}, "needs padding='SAME'"),
        (EULER, dict(padding=1, stride=2), dict(stride=2), "needs stride 1"),
    ],
)
def test_what_is_not_covered_is_refused(c, layer, stated, message):
    where = lambda layer: jc.Kernel(layer.weight, **{"input_size": (8,)} | stated)
    with pytest.raises(ValueError, match=message):
        jc.verify_params(equinox_layer(**layer), c, where=where, layout="A@x")


def test_other_inputs_and_shapes_are_refused():
    kernel = gaussian(3, 3, 2, 2)
    assert capped(kernel, (8, 8))(jnp.ones((5, 8, 2))).shape == (5, 8, 2)
    for padding, size in [("SAME", (9, 8)), ("CIRCULAR", (7, 8))]:
        with pytest.raises(ValueError, match=r"for inputs of size \(8, 8\)"):
            capped(kernel, (8, 8), padding)(jnp.ones((*size, 2)))
    with pytest.raises(ValueError, match="stacked=True"):
        capped(kernel, (8,))
    with pytest.raises(ValueError, match="Flax's are 'x@A'"):
        jc.CappedKernel(jnp.ones((3, 3, 64, 64)), 1, layout="A@x", input_size=(8, 8))
    with pytest.raises(ValueError, match="odd number of taps"):
        jc.ContractiveKernel(kernel, EULER, layout="A@x", input_size=(8, 8))
    with pytest.raises(ValueError, match="past the limit"):
        capped(np.ones((101, 101, 1, 1)), (10**4, 10**4))
    with pytest.raises(ValueError, match="Wrap it in a Kernel"):
        jc.verify_params(equinox_layer(), CAP, where=lambda c: c, layout="A@x", stacked=True)


def test_nodes_save_and_load(tmp_path):
    kernel = gaussian(3, 2, 2)
    field = jc.ContractiveKernel(kernel, EULER, layout="x@A", input_size=(4,))
    nodes = jc.project_params([capped(kernel, (6,), "CIRCULAR"), field])
    assert eqx.tree_equal(load(save(tmp_path, nodes)), nodes)
