"""Data-parallel training in two `jax.distributed` processes on this machine's loopback.

    python benchmarks/distributed.py

Each process sees half of every batch. Their weights must end bit for bit the same, and proved.
"""

import hashlib
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcontract as jc

PROCESSES, STEPS, BATCH = 2, 300, 128


def work(address: str, rank: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, PROCESSES, rank, coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    data, rng = jc.experiments.load_data(), np.random.default_rng(rank)
    model = jc.Classifier(64, 10, delta=-0.2, key=jax.random.key(0))
    optimizer = optax.chain(optax.adam(1e-2), jc.keep_contractive())

    def across(spec: PartitionSpec, tree):
        return jax.make_array_from_process_local_data(
            NamedSharding(mesh, spec), jax.device_get(tree)
        )

    @jax.jit
    def step(model, state, inputs, labels):
        loss = lambda model: jax.vmap(jc.margin_loss, (None, 0, 0))(model, inputs, labels).mean()
        updates, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, updates), state

    carry = across(PartitionSpec(), (model, optimizer.init(model)))
    for _ in range(STEPS):
        mine = rng.integers(len(data.train_labels), size=BATCH // PROCESSES)
        batch = across(PartitionSpec("batch"), (data.train_inputs[mine], data.train_labels[mine]))
        carry = jax.block_until_ready(step(*carry, *batch))

    model = jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), carry[0])
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(model)))
    accuracy = np.mean(np.argmax(jax.vmap(model)(data.test_inputs), 1) == data.test_labels)
    print(
        f"weights {digest.hexdigest()[:16]}, {jc.verify_params(model).status}, "
        f"accuracy {accuracy:.1%}"
    )


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, __file__, address, str(rank)] for rank in range(PROCESSES)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        reports = [
            worker.communicate(timeout=300)[0].strip().rpartition("\n")[2] for worker in workers
        ]
    finally:
        for worker in workers:
            worker.kill()
    for rank, report in enumerate(reports):
        print(f"process {rank}: {report}")
    raise SystemExit(int(len(set(reports)) != 1 or "proved" not in reports[0]))


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
