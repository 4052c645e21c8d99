"""The public names. The package loads this module when one of them is first used."""

from ._classification.attacks import fgsm, pgd
from ._classification.evaluation import attacked_accuracy, certified_accuracy, evaluate
from ._classification.image_recipe import ImageRecipe
from ._classification.prediction import Prediction, predict
from ._classification.recipes import RECIPES, Recipe
from ._classification.training import Training, train
from ._datasets.dataset import Dataset
from ._datasets.load import load_data
from ._files.export import export_matrices
from ._files.models import load, save

__all__ = [
    "RECIPES",
    "Dataset",
    "ImageRecipe",
    "Prediction",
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
    "predict",
    "save",
    "train",
]
