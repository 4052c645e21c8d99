"""An MLP field's training step, and the search for its certificate. Run it through `speed.py`."""

import functools
import itertools
import sys
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import duration, header, in_fresh_process, interleaved, row, seconds

import jaxcontract as jc

WIDTH, BATCH, STEPS, STEP = 64, 32, 100, 0.05
SOLVERS = {"Euler": (diffrax.Euler(), STEP), "Tsit5": (diffrax.Tsit5(), None)}


def set_up(solver_name: str, size: int, damping: float, is_proved: bool, in_size: int = 0):
    """A step that fits a chain of pendulums. Undamped ones keep pushing on the constraint."""
    solver, step = SOLVERS[solver_name]
    field = jc.MLPField(
        size, width=WIDTH, in_size=in_size, euler_step=step, delta=-0.02 if is_proved else None,
        key=jax.random.key(0),
    )  # fmt: skip
    optimizer = optax.chain(optax.adam(3e-3), *[jc.keep_contractive()] * is_proved)
    saveat = diffrax.SaveAt(ts=STEP * jnp.arange(10, STEPS, 10))

    def solve(field, x):
        term, u = diffrax.ODETerm(field), x[:in_size]
        return diffrax.diffeqsolve(term, solver, 0, STEP * STEPS, STEP, x, u, saveat=saveat).ys

    def pendulums(t, x, u):
        angles, speeds = jnp.split(x, 2)
        force = jnp.sin(angles) + 0.2 * jnp.roll(angles, 1) + damping * speeds
        return jnp.concatenate([speeds, u.sum() - force])

    starts = jax.random.normal(jax.random.key(1), (BATCH, size)) / 2
    targets = jax.vmap(solve, (None, 0))(pendulums, starts)

    @jax.jit
    def advance(field, state):
        loss = lambda field: jnp.mean((jax.vmap(solve, (None, 0))(field, starts) - targets) ** 2)
        updates, state = optimizer.update(jax.grad(loss)(field), state, field)
        return optax.apply_updates(field, updates), state

    return advance, [field, optimizer.init(field)]


def train(advance, carry: list, moves: list, steps: int = 20) -> list:
    for _ in range(steps):
        carry[:] = advance(*carry)
        moves.append(carry[1][-1])
    return carry


def mlp_steps(data: str | None) -> None:
    header(
        "MLPField step",
        "states",
        "damping",
        "free",
        "proved",
        "× free",
        "clipped",
        "first call, × free",
    )
    for *case, damping in itertools.product(SOLVERS, (2, 16), (1.0, 0.0)):
        fresh = functools.partial(in_fresh_process, __file__, *case)
        fastest = lambda flag, fresh=fresh: min(float(fresh(flag)) for _ in range(2))
        first = f"{fastest(1) / fastest(0):.2f}" if damping else ""
        runs = {flag: (*set_up(*case, damping, flag), []) for flag in (False, True)}
        times = interleaved({flag: functools.partial(train, *runs[flag]) for flag in runs}, 20)
        assert jc.verify_params(runs[True][1][0])
        clipped = np.mean([state.distance > 0 for state in runs[True][2]])
        each = [duration(np.median(time) / 20) for time in times.values()]
        ratio = np.median(times[True] / times[False])
        row(*case, damping, *each, f"{ratio:.2f}", f"{clipped:.0%}", first)


def mlp_search(data: str | None) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from oracles import network_gain, network_room

    header("report", "time", "rate", "gain", "SCS's gain", "SCS's two solves", "× faster")
    for solver, size in [("Euler", 2), ("Tsit5", 8)]:
        field = train(*set_up(solver, size, 1.0, True, in_size=1), [], 300)[0]
        time = np.median(interleaved({"report": field.report}, 3)["report"])
        (rate, _, gain), weights, stats = field.report(), field.weights, []
        plain = {"layers": weights.layers, "linear": np.asarray(weights.linear, float), "leak": 0}
        plain |= {
            "step": field.euler_step or 0,
            "slope": 0,
            "output": np.eye(size, size + 1 + WIDTH),
        }
        options = {"solver": "SCS", "eps": 1e-5, "stats": stats}
        best = network_gain(plain, **options)
        is_best = network_room(plain, 1.05 * float(rate), 100, **options) < 1e-6
        theirs = sum(solve.solve_time for solve in stats)
        rates = f"{rate:.4f}, and SCS {'cannot' if is_best else 'can'} prove 5 % more"
        ours = f"{size} states, {solver}", duration(time), rates, f"{gain:.4g}"
        row(*ours, f"{best:.4g}", duration(theirs), f"{theirs / time:.0f}")


if __name__ == "__main__":
    advance, carry = set_up(sys.argv[1], int(sys.argv[2]), 1.0, sys.argv[3] == "1")
    print(seconds(lambda: advance(*carry)))
