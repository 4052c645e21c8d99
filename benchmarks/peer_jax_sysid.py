"""jax-sysid's residual state-space model, trained for a given time. `plants.py` runs this.

python benchmarks/peer_jax_sysid.py JOB.npz SECONDS SEED
"""

import sys
import time

import jax
import numpy as np
from jax_sysid.models import Model

STATES, UNITS, ADAM_STEPS, FIRST_EVALUATIONS = 8, 16, 1000, 1000
jax.config.update("jax_enable_x64", True)


def residual_network(x, u, linear, first, bias, last):
    joined = jax.numpy.concatenate([x, u])
    return linear @ joined + last @ jax.nn.sigmoid(first @ joined + bias)


def start(rng: np.random.Generator, rows: int, diagonal: float) -> list:
    linear = 0.1 * rng.normal(size=(rows, STATES + 1))
    if diagonal:
        linear[:, :STATES] = diagonal * np.eye(STATES)
    first, last = 0.3 * rng.normal(size=(UNITS, STATES + 1)), 0.1 * rng.normal(size=(rows, UNITS))
    return [linear, first, np.zeros(UNITS), last, np.zeros(rows)]


if __name__ == "__main__":
    path, budget, rng = sys.argv[1], float(sys.argv[2]), np.random.default_rng(int(sys.argv[3]))
    with np.load(path) as job:
        u, y, new = job["u"], job["y"], job["new"]
    scaled = lambda x, like: (x - like.mean()) / like.std()
    began = time.perf_counter()
    model = Model(
        STATES, 1, 1,
        state_fcn=jax.jit(lambda x, u, p: residual_network(x, u, *p[:4]) + p[4]),
        output_fcn=jax.jit(lambda x, u, p: residual_network(x, u, *p[5:9]) + p[9]),
    )  # fmt: skip
    model.init(params=start(rng, STATES, 0.5) + start(rng, 1, 0))
    model.loss(rho_x0=1e-8, rho_th=1e-8)

    def train(adam_steps: int, evaluations: int) -> float:
        model.optimization(adam_epochs=adam_steps, lbfgs_epochs=evaluations, iprint=-1)
        before = time.perf_counter()
        model.fit(scaled(y, y), scaled(u, u))
        return (time.perf_counter() - before) / (adam_steps + evaluations)

    each = train(ADAM_STEPS, FIRST_EVALUATIONS)
    while (left := budget - (time.perf_counter() - began)) > 0:
        each = train(0, int(left / each) + 200)
    seconds = time.perf_counter() - began
    outputs = model.predict(np.zeros(STATES), scaled(new, u))[0]
    np.savez(path, y=np.asarray(outputs) * y.std() + y.mean(), seconds=seconds)
