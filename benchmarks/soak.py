"""100,000 float32 steps with changing learning rates, gradient spikes and NaNs.

    python benchmarks/soak.py [--steps N]

Every stored weight is checked in float64 by NumPy: the small ones at all their corners, the wide
one by its certificate as the manual states it.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcontract as jc

CHUNK = 1000
LEAKY_FLOW = jc.Contraction(min_slope=0.0, euler_step=None, delta=-0.2, leak=1.0)


def worst_rate(matrices: np.ndarray, c: jc.Contraction) -> np.ndarray:
    n = matrices.shape[-1]
    scaled = (
        np.array(list(itertools.product([c.min_slope, 1], repeat=n)))[:, :, None]
        * matrices[:, None]
    )
    if c.euler_step is None:
        return np.linalg.eigvalsh(scaled + scaled.mT)[..., -1].max(axis=1) / 2 - c.leak
    steps = (1 - c.euler_step * c.leak) * np.eye(n) + c.euler_step * scaled
    return np.log(np.linalg.eigvalsh(steps.mT @ steps)[..., -1].max(axis=1)) / (2 * c.euler_step)


def proved_rate(matrices: np.ndarray, t: np.ndarray, c: jc.Contraction) -> np.ndarray:
    h, centre, spread = c.euler_step, (1 + c.min_slope) / 2, (1 - c.min_slope) / 2
    theta = ((1 - centre**2 * h * t) / (1 - c.min_slope * h * t))[..., None]
    assert np.all((theta > 0) & (theta < 1))
    u, v = (1 - h * c.leak) * np.eye(t.shape[-1]) + h * centre * matrices, h * spread * matrices
    return np.log(np.linalg.eigvalsh(u.mT @ (u / theta) + v.mT @ (v / (1 - theta)))[..., -1]) / (
        2 * h
    )


def excess(history: jc.Contractive | jc.NormCapped) -> np.ndarray:
    """For each step, how far the weight is past its limit."""
    matrices = np.asarray(history.matrix, np.float64)
    if isinstance(history, jc.NormCapped):
        return np.linalg.norm(matrices, 2, axis=(1, 2)) - history.max_norm
    if matrices.shape[-1] <= 6:
        return worst_rate(matrices, history.constraint) - history.constraint.delta
    t = np.asarray(history.certificate, np.float64)
    return proved_rate(matrices, t, history.constraint) - history.constraint.delta


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100_000)
    num_chunks = -(-parser.parse_args().steps // CHUNK)

    key = jax.random.key(0)
    params = jc.project_params(
        {
            "Euler, n = 5": jc.NeuralODE(5, delta=-0.2, key=key).weight,
            "flow with m = 0, n = 4": jc.Contractive(jnp.eye(4), jnp.ones(4), LEAKY_FLOW),
            "Euler, n = 32": jc.NeuralODE(32, key=key).weight,
            "capped, 8 × 40": jc.NormCapped(jnp.eye(8, 40), 1.0),
            "orthonormal, 20 × 6": jc.NormCapped(jnp.eye(20, 6), 2.0, orthonormal=True),
        }
    )
    # Every 250 steps the rate jumps, from 1e-5 to 1. Momentum passes on the spikes that Adam hides.
    rates = 10 ** jax.random.uniform(key, (1000,), minval=-5, maxval=0)
    optimizer = optax.chain(
        optax.sgd(lambda step: rates[step // 250 % 1000], momentum=0.9), jc.keep_contractive()
    )
    optimizer = optax.apply_if_finite(optimizer, max_consecutive_errors=100)

    @jax.jit
    def advance(carry, chunk_key):
        def step(carry, step_key):
            params, state = carry
            luck = jax.random.uniform(step_key)
            factor = jnp.where(luck < 0.002, jnp.nan, jnp.where(luck < 0.004, 1e3, 1))
            # A noisy pull towards a target outside the set, which moves with each chunk.
            pull = lambda p: (
                0.1 * (p - 3 * jax.random.normal(chunk_key, p.shape))
                + jax.random.normal(step_key, p.shape)
            )
            grads = jax.tree.map(lambda p: factor * jnp.clip(pull(p), -10, 10) / 10, params)
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            return (params, state), params

        return jax.lax.scan(step, carry, jax.random.split(chunk_key, CHUNK))

    carry, excesses = (params, optimizer.init(params)), {name: [] for name in params}
    for chunk_key in jax.random.split(key, num_chunks):
        carry, history = advance(carry, chunk_key)
        assert jc.verify_params(carry[0])
        for name in params:
            excesses[name].append(excess(history[name]))

    slow = optax.tree.get(carry[1], "slow_steps")
    print(
        f"{num_chunks * CHUNK:,} steps: {carry[1].total_notfinite} skipped for NaN, "
        f"{slow} on the slow path"
    )
    violations = {name: np.sum(~(np.array(values) <= 0)) for name, values in excesses.items()}
    for name, values in excesses.items():
        print(f"{name}: {violations[name]} violations, nearest approach {np.max(values):.2g}")
    raise SystemExit(int(any(violations.values())))


if __name__ == "__main__":
    main()
