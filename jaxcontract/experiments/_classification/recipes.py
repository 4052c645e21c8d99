"""What to train: a network, a loss and an optimiser."""

import dataclasses
import math
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._models.certify import margin_loss
from ..._models.classifier import Classifier
from ..._models.neural_ode import NeuralODE
from ..._models.potential_ode import PotentialODE
from ..._solvers.interface import AbstractSolver
from ..._spectral.matrices import set_diagonal
from ..._transforms.keep_contractive import keep_contractive
from ..._transforms.tangent import tangent_gradients
from .._datasets.dataset import Dataset
from .attacks import fgsm
from .image_recipe import ImageRecipe
from .settings import check_settings


def _decay_off_diagonals(rate: float) -> optax.GradientTransformation:
    def decay(path: tuple, update: Array, weight: Array) -> Array:
        is_block_matrix = path[0].name == "blocks" and weight.ndim == 2
        return update + rate * set_diagonal(weight, 0.0) if is_block_matrix else update

    return optax.stateless(lambda *trees: jax.tree.map_with_path(decay, *trees))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """One training set-up. Vary one of `RECIPES` with `dataclasses.replace`.

    Attributes:
        field: `"neural"` for the talk's field, or `"potential"` for `PotentialODE` blocks.
        num_blocks: The number of blocks, which may be 0.
        width: The size of the state.
        num_steps: The steps in each block.
        delta: The rate of a neural block, or `None` to leave it free.
        exact_flow: Whether a neural block is held to the flow's condition, and solved
            accurately, in place of taking Euler steps.
        perturbation: As in `keep_contractive`.
        solver: As in `keep_contractive`.
        max_norm: The cap on the encoder, or `None`.
        orthonormal: Whether a capped encoder is kept orthonormal.
        margin: That of `margin_loss`, or `None` for cross-entropy.
        temperature: That of `margin_loss`.
        attack_size: If positive, train on FGSM examples of this size.
        learning_rate: Adam's, which falls to 0 along a cosine.
        block_decay: Weight decay on the blocks' off-diagonal entries. A diagonal perturbation
            cannot shrink them, so under Euler steps something else must.
        epochs: The passes over the data.
        min_steps: `sized_for` gives a small data set enough epochs for so many steps.
        batch_size: The examples in one step, over all devices.
    """

    field: str = "neural"
    num_blocks: int = 1
    width: int = 64
    num_steps: int = 10
    delta: float | None = 0.0
    exact_flow: bool = False
    perturbation: str = "full"
    solver: AbstractSolver | None = None
    max_norm: float | None = 1.0
    orthonormal: bool = True
    margin: float | None = 0.2
    temperature: float = 16.0
    attack_size: float = 0.0
    learning_rate: float = 5e-3
    block_decay: float = 0.0
    epochs: int = 15
    min_steps: int = 3000
    batch_size: int = 128

    def __post_init__(self) -> None:
        if self.field not in ("neural", "potential"):
            raise ValueError(f"field must be 'neural' or 'potential', got {self.field!r}.")
        if self.field == "potential" and self.delta != 0:
            raise ValueError("Potential blocks are non-expansive by design, so delta must be 0.")
        check_settings(self)

    def sized_for(self, data: Dataset) -> "Recipe":
        """This recipe, with more epochs if the data set is too small for its own to suffice."""
        steps = max(1, len(data.train_labels) // self.batch_size)
        return dataclasses.replace(self, epochs=max(self.epochs, math.ceil(self.min_steps / steps)))

    @property
    def is_constrained(self) -> bool:
        return self.max_norm is not None or (self.num_blocks > 0 and self.delta is not None)

    def _block(self, key: PRNGKeyArray) -> NeuralODE | PotentialODE:
        if self.field == "potential":
            return PotentialODE(
                self.width, key=key, num_steps=self.num_steps, t1=2.0 * self.num_steps
            )
        solver = diffrax.Tsit5() if self.exact_flow else diffrax.Euler()
        return NeuralODE(
            self.width, key=key, delta=self.delta, num_steps=self.num_steps, solver=solver
        )

    def model(self, data: Dataset, key: PRNGKeyArray) -> Classifier:
        keys = jax.random.split(key, self.num_blocks + 1)
        return Classifier(
            data.train_inputs.shape[1:],
            data.num_classes,
            key=keys[0],
            width=self.width,
            blocks=[self._block(block_key) for block_key in keys[1:]],
            max_norm=self.max_norm,
            orthonormal=self.orthonormal and self.max_norm is not None,
            **data.settings(),
        )

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        schedule = optax.cosine_decay_schedule(self.learning_rate, num_steps)
        decay = _decay_off_diagonals(self.block_decay) if self.block_decay else optax.identity()
        adam = optax.chain(optax.scale_by_adam(), decay, optax.scale_by_learning_rate(schedule))
        if not self.is_constrained:
            return adam
        constraint = keep_contractive(perturbation=self.perturbation, solver=self.solver)
        return optax.chain(tangent_gradients(), adam, constraint)

    def loss(self, model: Classifier, inputs: Array, labels: Array) -> Float[Array, ""]:
        def of_example(x: Array, label: Array) -> Any:
            if self.attack_size > 0:
                frozen, limits = jax.lax.stop_gradient(model), (0.0, 1.0) if model.pixels else None
                x = fgsm(frozen, x, label, self.attack_size, input_range=limits)
            if self.margin is None:
                return optax.softmax_cross_entropy_with_integer_labels(model(x), label)
            return margin_loss(model, x, label, margin=self.margin, temperature=self.temperature)

        return jnp.mean(jax.vmap(of_example)(inputs, labels))


RECIPES: dict[str, Any] = {
    "default": Recipe(),
    "certified": Recipe(
        field="potential",
        num_blocks=3,
        num_steps=3,
        margin=0.7,
        temperature=4.0,
        learning_rate=1e-2,
        epochs=70,
        batch_size=256,
    ),
    "adversarial": Recipe(
        num_blocks=2,
        num_steps=5,
        max_norm=4.0,
        orthonormal=False,
        margin=None,
        attack_size=0.07,
        learning_rate=1e-2,
        epochs=25,
    ),
    "table": Recipe(
        field="potential", num_blocks=1, num_steps=3, margin=0.25, temperature=4.0, min_steps=1000
    ),
    "image": ImageRecipe(),
}
