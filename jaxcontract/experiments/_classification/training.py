"""The training loop: one compiled call an epoch, data-parallel over the local devices."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from ..._models.classifier import Classifier
from .._datasets.arrays import as_unit
from .._datasets.dataset import Dataset
from .._files.models import check_free, save
from .checkpoint import CHECKPOINT_FILE, describe_run, read_checkpoint, write_checkpoint
from .image_recipe import ImageRecipe
from .recipes import Recipe
from .units import in_common_units, matched

_CHECKPOINT_SECONDS = 0.5  # epochs shorter than this are not each worth a write to disk
_LOCK_FILE = ".training.lock"


class Training(NamedTuple):
    """The result of `train`.

    Attributes:
        model: The trained classifier.
        losses: The mean training loss of each epoch.
        slow_fraction: The fraction of steps in which `keep_contractive` took its slow path.
    """

    model: Classifier
    losses: list[float]
    slow_fraction: float


@eqx.filter_jit
def _epoch(
    recipe: Any, total_steps: int, state: tuple, examples: tuple, batches: Array, key: Array
) -> tuple:
    optimizer = recipe.optimizer(total_steps)

    def step(state: tuple, draw: tuple[Array, Array]) -> tuple[tuple, Array]:
        (model, optimizer_state), (batch, key) = state, draw
        inputs, labels = (array[batch] for array in examples)
        inputs = recipe.augmented(inputs, key) if isinstance(recipe, ImageRecipe) else inputs
        loss, grads = jax.value_and_grad(recipe.loss)(model, as_unit(inputs), labels)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model)
        return (optax.apply_updates(model, updates), optimizer_state), loss

    state, losses = jax.lax.scan(step, state, (batches, jax.random.split(key, len(batches))))
    return state, jnp.mean(losses)


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Keep any other run out of the folder. The system frees the lock if this one is killed."""
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / _LOCK_FILE, blocking=False):
            check_free(folder)
            yield
    except filelock.Timeout:
        raise FileExistsError(f"Another run is training in {folder}. Choose another.") from None
    (folder / _LOCK_FILE).unlink(missing_ok=True)


def train(
    data: Dataset,
    recipe: Recipe | ImageRecipe,
    *,
    seed: int = 0,
    start: Classifier | None = None,
    out: str | os.PathLike[str] | None = None,
    on_epoch: Callable[[int, float], Any] | None = None,
) -> Training:
    """Train a classifier, with each batch split over all local devices.

    Args:
        data: From `load_data`. Only its training set is used.
        recipe: One of `RECIPES`, or a variation.
        seed: For the initial weights and the order of the examples.
        start: A model to train on from. It keeps its network, scaling and names, so the recipe
            gives only the loss and the optimiser.
        out: A folder for checkpoints and the final model. An interrupted run that is started again
            continues from its last checkpoint, to the same result.
        on_epoch: Called with the number of finished epochs and the last one's loss.
    """
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be from 0 to {2**32 - 1}, got {seed}.")
    folder = None if out is None else Path(out).expanduser()
    recipe = recipe.sized_for(data) if isinstance(recipe, ImageRecipe) else recipe
    if start is None:
        model = recipe.model(data, jax.random.key(seed))
    else:
        model, data = start, matched(start, data)
        if isinstance(recipe, ImageRecipe) and start.stem is None:
            raise ValueError("The image recipe can start only from a model that has a stem.")
    with contextlib.nullcontext() if folder is None else _claimed(folder):
        run = None if folder is None else describe_run(recipe, data, seed, start)
        return _train(data, recipe, model, seed, folder, run, on_epoch)


def _train(
    data: Dataset,
    recipe: Any,
    start: Classifier,
    seed: int,
    folder: Path | None,
    run: Any,
    on_epoch: Any,
) -> Training:
    count, devices = len(data.train_labels), jax.local_devices()[: len(data.train_labels)]
    batch_size = max(1, min(recipe.batch_size, count) // len(devices)) * len(devices)
    steps = count // batch_size
    total_steps = steps * recipe.epochs
    optimizer = recipe.optimizer(total_steps)
    model, inputs = in_common_units(start, data.train_inputs)
    state, losses = (model, optimizer.init(model)), []  # type: ignore[var-annotated]
    if folder is not None:
        losses, state = read_checkpoint(folder, run, state, optimizer)

    mesh = Mesh(np.array(devices), ("batch",))
    examples = inputs, data.train_labels
    state, examples = jax.device_put((state, examples), NamedSharding(mesh, PartitionSpec()))
    last_write = -math.inf
    for epoch in range(len(losses), recipe.epochs):
        order = np.random.default_rng([seed, epoch]).permutation(count).astype(np.int32)
        batches = order[: steps * batch_size].reshape(steps, batch_size)
        split = jax.device_put(batches, NamedSharding(mesh, PartitionSpec(None, "batch")))
        key = jax.random.fold_in(jax.random.key(seed), epoch)
        state, loss = _epoch(recipe, total_steps, state, examples, split, key)
        if not math.isfinite(loss):
            raise ValueError(f"Training diverged in epoch {epoch + 1}: the loss is {loss}.")
        losses.append(float(loss))
        if folder is not None and time.monotonic() - last_write > _CHECKPOINT_SECONDS:
            write_checkpoint(folder, run, losses, state)
            last_write = time.monotonic()
        if on_epoch is not None:
            on_epoch(epoch + 1, losses[-1])

    weights = map(jnp.asarray, jax.device_get(jax.tree.leaves(state[0])))
    model = jax.tree.unflatten(jax.tree.structure(start), weights)
    if folder is not None:
        save(folder, model)
        (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    return Training(model, losses, int(optax.tree.get(state[1], "slow_steps", 0)) / total_steps)
