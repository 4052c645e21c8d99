"""The units in which a classifier is trained, attacked and certified.

Raw features have no common unit, so there a model works on standardised ones. They are computed on
the host, where a feature far from zero keeps its digits.
"""

import copy

import numpy as np

from ..._models.classifier import Classifier
from ..._models.scaling import standardised
from .._datasets.arrays import as_unit, is_in_unit_range
from .._datasets.dataset import Dataset
from .._files.reading import naming


def scales_each_feature(model: Classifier) -> bool:
    return isinstance(getattr(model, "input_scale", None), tuple)


def unit_name(model: Classifier) -> str:
    if scales_each_feature(model):
        return "standard deviations"
    return "inputs scaled to [0, 1]" if model.pixels is not False else "the inputs' units"


def matched(model: Classifier, data: Dataset) -> Dataset:
    """The data as this model takes it."""
    if not isinstance(model, Classifier):
        raise ValueError(
            f"Only a Classifier takes a data set, and this is a {type(model).__name__}."
        )
    with naming(data.name):
        if model.pixels and not is_in_unit_range(data.train_inputs):
            raise ValueError("the model was trained on inputs in [0, 1], and these are not")
        return data.matched_to(model)


def in_common_units(model: Classifier, inputs: np.ndarray) -> tuple[Classifier, np.ndarray]:
    """A model and inputs that give the same logits."""
    if not scales_each_feature(model):
        return model, inputs
    core, flat = copy.copy(model), as_unit(np.asarray(inputs)).reshape(len(inputs), -1)
    vars(core).update(centre=(0.0,) * len(model.centre), input_scale=1.0)
    scaled = standardised(flat, model.centre, model.input_scale, model.head.dtype)
    return core, np.asarray(scaled).reshape(inputs.shape)
