"""`Dataset`: labelled examples, and what a model must remember of them."""

from typing import Any, NamedTuple

import numpy as np

from .._files.columns import present
from .arrays import Arrays, is_in_unit_range
from .classes import numbered


class Dataset(NamedTuple):
    """Inputs of shape `(count, ...)`, and int32 labels from 0.

    Inputs are pixels, as `uint8` or as floats in [0, 1], or else raw features in any units.
    A table's features are always raw. Both kinds of names may be empty.
    """

    name: str
    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray
    test_labels: np.ndarray
    class_names: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()

    @property
    def num_classes(self) -> int:
        """The number of class names, or one more than the largest label."""
        return (
            len(self.class_names) or int(max(self.train_labels.max(), self.test_labels.max())) + 1
        )

    @property
    def is_raw(self) -> bool:
        """Whether a model standardises its features."""
        return bool(self.feature_names) or not is_in_unit_range(self.train_inputs)

    def settings(self) -> dict[str, Any]:
        """The arguments that tell a `Classifier` of the scaling and the names."""
        inputs, names = self.train_inputs, dict(class_names=self.class_names)
        mean = inputs.mean(axis=0, dtype=np.float64)
        if not self.is_raw:
            mean = np.float32(mean / 255 if inputs.dtype == np.uint8 else mean)
            return names | dict(input_mean=mean, pixels=True)
        variance = np.where(np.ptp(inputs, axis=0) > 0, inputs.var(axis=0, dtype=np.float64), 0)
        if inputs.ndim > 2:  # the values of an image or a signal share a unit
            variance = np.full_like(variance, variance.mean())
        scale = np.sqrt(np.where(variance > 0, variance, np.maximum(mean**2, 1)))
        return names | dict(input_mean=mean, input_scale=scale, feature_names=self.feature_names)

    def matched_to(self, model: Any) -> "Dataset":
        """With its features and classes in the order of the model's names, where both have some."""
        arrays, features, classes = list(self[1:5]), self.feature_names, self.class_names
        if features and model.feature_names:
            features = tuple(present(model.feature_names, features, (), "column"))
            places = list(map(self.feature_names.index, features))
            arrays[::2] = (inputs[:, places] for inputs in arrays[::2])  # type: ignore[index]
        if classes and model.class_names:
            numbers, classes = numbered(classes, model.class_names), model.class_names
            arrays[1::2] = (numbers[labels] for labels in arrays[1::2])
        data = Dataset(self.name, *arrays, classes, features)  # type: ignore[arg-type,call-arg]
        size, count = data.train_inputs[0].size, data.num_classes
        if size != len(model.centre) or count > len(model.head):
            raise ValueError(
                f"the model takes {len(model.centre)} values and has {len(model.head)} classes, "
                f"but this data has {size} values and {count} classes"
            )
        return data

    def with_validation(self, size: int) -> "Dataset":
        """Hold out `size` training examples, the same each time, in place of the test set."""
        count = len(self.train_labels)
        if not 0 < size < count:
            raise ValueError(f"the validation size must be from 1 to {count - 1}, not {size}")
        arrays = hold_out(self.train_inputs, self.train_labels, size)
        return Dataset._make([self.name, *arrays, self.class_names, self.feature_names])


def split(inputs: np.ndarray, labels: np.ndarray, is_held: np.ndarray) -> Arrays:
    return [inputs[~is_held], labels[~is_held], inputs[is_held], labels[is_held]]


def hold_out(inputs: np.ndarray, labels: np.ndarray, size: int) -> Arrays:
    return split(inputs, labels, np.random.RandomState(0).permutation(len(labels)) < size)
