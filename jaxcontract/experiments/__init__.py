"""Data, training, attacks and saved models. Some of it needs the extra `experiments`."""

from ._attacks import fgsm, pgd
from ._data import Dataset, load_data
from ._evaluation import attacked_accuracy, certified_accuracy, evaluate
from ._export import export_matrices
from ._model_files import load, save
from ._recipes import RECIPES, Recipe
from ._training import Training, train

__all__ = [
    "RECIPES",
    "Dataset",
    "Recipe",
    "Training",
    "attacked_accuracy",
    "certified_accuracy",
    "evaluate",
    "export_matrices",
    "fgsm",
    "load",
    "load_data",
    "pgd",
    "save",
    "train",
]
