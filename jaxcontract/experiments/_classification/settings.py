"""The checks that all recipes share."""

from typing import Any

from ..._checks import as_count, as_number, as_positive


def check_settings(recipe: Any) -> None:
    as_count(1 if recipe.epochs is None else recipe.epochs, "epochs")
    as_count(recipe.batch_size, "batch_size"), as_count(recipe.width, "width")
    as_positive(recipe.learning_rate, "learning_rate")
    for name in ("num_blocks", "margin"):
        if (value := getattr(recipe, name)) is not None and as_number(value, name) < 0:
            raise ValueError(f"{name} must not be negative, got {value}.")
