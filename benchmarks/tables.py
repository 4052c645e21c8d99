"""The `table` recipe beside logistic regression, on scikit-learn's tables written as CSV.

python benchmarks/tables.py
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn import datasets, linear_model, pipeline, preprocessing
from timing import describe_machine, header, row

import jaxcontract as jc
from jaxcontract import experiments

TABLES = {"wine": datasets.load_wine, "breast cancer": datasets.load_breast_cancer}


def scores(data: experiments.Dataset) -> tuple[float, float, float]:
    model = experiments.train(data, experiments.RECIPES["table"].sized_for(data)).model
    assert jc.verify_params(model)
    peer = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    peer.fit(data.train_inputs, data.train_labels)
    theirs = 100 * peer.score(data.test_inputs, data.test_labels)
    return theirs, *experiments.certified_accuracy(model, data, [0, 0.5])


if __name__ == "__main__":
    header("table", "logistic regression", "clean", "proved at 0.5 standard deviations")
    with tempfile.TemporaryDirectory() as folder:
        for name, load in TABLES.items():
            table, path = load(), Path(folder, "table.csv")
            cells = np.column_stack([table.data, table.target_names[table.target]])
            names = ",".join([*table.feature_names, "class"])
            np.savetxt(path, cells, "%s", ",", header=names, comments="")
            splits = (experiments.load_data(path, label="class", split_seed=n) for n in range(5))
            row(name, *(f"{mean:.1f}" for mean in np.mean(list(map(scores, splits)), axis=0)))
    print()
    describe_machine()
