"""`project` and its gradient against CVXPY and cvxpylayers. Run it through `speed.py`."""

import functools
import itertools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from speed_training import Run, batches
from timing import duration, header, in_fresh_process, interleaved, peak_memory, row, seconds

import jaxcontract as jc

FLOW = jc.Contraction(min_slope=0.1, euler_step=None, delta=-0.2)
# The best certificate of these is far from scalar, so they take more iterations.
LOOSER = [
    jc.Contraction(min_slope=m, euler_step=None, delta=delta) for m, delta in [(0.1, 0), (0.5, 0.3)]
]


def gaussian(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(
        np.random.default_rng(seed).normal(size=shape) / shape[-1] ** 0.5, jnp.float32
    )


def trained(stretch, n: int, seed: int) -> jax.Array:
    """A Gaussian matrix after 1,000 free steps of the plain network."""
    run = Run("plain", n, stretch, scanned=True)
    run.carry[0]["A"] = gaussian(n, n, seed=seed)
    return [run() for _ in range(10)][-1][0]["A"]


def cvxpy_problem(n: int, flow: jc.Contraction = FLOW):
    """The same certificate, in the same block form as the library's."""
    import cvxpy as cp

    m, a, b, t = flow.min_slope, cp.Parameter((n, n)), cp.Variable((n, n)), cp.diag(cp.Variable(n))
    centred = b + (1 + m) / 2 * t
    block = cp.bmat([[2 * flow.delta * np.eye(n) + m * t, centred.T], [centred, t]])
    return cp.Problem(cp.Minimize(cp.sum_squares(b - a)), [block >> 0]), a, b


def cold(data: str | None) -> None:
    header(
        "cold project",
        "m, δ",
        "iterations",
        "first call",
        "SCS at eps 1e-4",
        "under jit",
        "× faster",
        "without jit",
        "× faster",
        "distance over SCS's",
    )
    stretch, seeds = batches(data), lambda count: range(1, count + 1)
    groups = {
        f"n = {n}": [gaussian(n, n, seed=seed) for seed in seeds(count)]
        for n, count in [(16, 9), (64, 5), (256, 2)]
    } | {
        f"n = {n}, trained": [trained(stretch, n, seed) for seed in seeds(count)]
        for n, count in [(64, 3), (256, 1)]
    }
    for flow, (name, matrices) in itertools.product((FLOW, *LOOSER), groups.items()):
        n = len(matrices[0])
        eager = functools.partial(jc.project, constraint=flow)
        jitted, (problem, parameter, _) = jax.jit(eager), cvxpy_problem(n, flow)
        jax.clear_caches()  # another section may have compiled this size
        first, results = seconds(functools.partial(eager, gaussian(n, n))), []
        for matrix in matrices:
            parameter.value = np.asarray(matrix, float)
            problem.solve("SCS", eps=1e-4, warm_start=False, ignore_dpp=True)
            calls = {
                "jit": functools.partial(jitted, matrix),
                "eager": functools.partial(eager, matrix),
            }
            times, result = map(np.median, interleaved(calls, 9).values()), jitted(matrix)
            assert jc.verify(result.matrix, flow, result.certificate)
            gap = result.distance / problem.value**0.5 - 1
            results.append(
                (problem.solver_stats.solve_time, gap, result.stats["num_steps"], *times)
            )
        theirs, gaps, steps, *ours = np.array(results).T
        cells = [
            cell for t in ours for cell in (duration(np.median(t)), f"{np.median(theirs / t):.0f}")
        ]
        case = name, f"{flow.min_slope:g}, {flow.delta:g}", f"{np.median(steps):.0f}"
        row(*case, duration(first), duration(np.median(theirs)), *cells, f"{gaps.max():.3%}")


def batched(data: str | None) -> None:
    header("64 matrices of n = 32", "time", "× the loop")
    matrices, solve = gaussian(64, 32, 32), lambda matrix: jc.project(matrix, FLOW).matrix
    each, together, items = jax.jit(solve), jax.jit(jax.vmap(solve)), list(matrices)
    times = interleaved(
        {"loop": lambda: [each(m) for m in items], "vmap": lambda: together(matrices)}, 9
    )
    assert jc.verify(together(matrices), FLOW, stacked=True)
    for name, time in times.items():
        row(name, duration(np.median(time)), f"{np.median(time / times['loop']):.2f}")


def _loss(matrix: jax.Array) -> jax.Array:
    return jnp.sum(jc.project(matrix, FLOW).matrix * gaussian(*matrix.shape, seed=9))


def gradients(data: str | None) -> None:
    from cvxpylayers.jax import CvxpyLayer

    header(
        "value and gradient",
        "time",
        "× the value alone",
        "cvxpylayers",
        "× faster",
        "gradients differ by",
    )
    for n in (16, 32, 64):
        problem, parameter, variable = cvxpy_problem(n)
        # SCS through diffcp. The default interior-point solver is far slower on this problem.
        layer = CvxpyLayer(
            problem, [parameter], [variable], solver="DIFFCP", solver_args={"eps": 1e-4}
        )
        theirs = jax.value_and_grad(
            lambda a, layer=layer, n=n: jnp.sum(layer(a)[0] * gaussian(n, n, seed=9))
        )
        functions = {"value": jax.jit(_loss), "both": jax.jit(jax.value_and_grad(_loss))}
        matrix = gaussian(n, n, seed=1)
        times = interleaved(
            {name: functools.partial(f, matrix) for name, f in functions.items()}, 15
        )
        with warnings.catch_warnings(action="ignore"):
            peer = np.median(interleaved({"peer": functools.partial(theirs, matrix)}, 2)["peer"])
            ours, other = functions["both"](matrix)[1], theirs(matrix)[1]
        time = np.median(times["both"])
        row(
            f"n = {n}",
            duration(time),
            f"{np.median(times['both'] / times['value']):.1f}",
            duration(peer),
            f"{peer / time:.0f}",
            f"{np.linalg.norm(ours - other) / np.linalg.norm(other):.1%}",
        )


def large(data: str | None) -> None:
    header("large inputs", "first call", "next call", "the program's buffers", "peak memory")
    for kind, n in [("project", 512), ("project", 1024), ("project", 2048), ("gradient", 256)]:
        print(in_fresh_process(__file__, kind, n), end="", flush=True)


if __name__ == "__main__":
    kind, n = sys.argv[1], int(sys.argv[2])
    function = jax.jit(jax.grad(_loss) if kind == "gradient" else lambda a: jc.project(a, FLOW))
    matrix, outputs = gaussian(n, n), []
    times = [
        seconds(lambda: outputs.append(jax.block_until_ready(function(matrix)))) for _ in range(2)
    ]
    memory, buffers = peak_memory(), function.lower(matrix).compile().memory_analysis()
    own = buffers.temp_size_in_bytes + buffers.argument_size_in_bytes + buffers.output_size_in_bytes
    assert (
        np.isfinite(outputs[0]).all()
        if kind == "gradient"
        else jc.verify(outputs[0].matrix, FLOW, outputs[0].certificate)
    )
    row(f"{kind}, n = {n}", *map(duration, times), f"{own / 1e9:.2f} GB", f"{memory:.2f} GB")
