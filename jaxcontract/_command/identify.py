"""`jaxcontract identify`."""

import argparse
from pathlib import Path

import numpy as np

from .._fitting.records import fit_records
from .._verify import outward
from ..experiments._extras import require
from ..experiments._files.export import export_matrices
from ..experiments._files.models import check_free, save
from ..experiments._plots.records import plot_fit
from .arguments import WARM_UP
from .records import Record


def run(args: argparse.Namespace) -> int:
    require("matplotlib", "experiments")
    check_free(folder := Path(args.out).expanduser())
    records = [
        Record.read(file, args.inputs, args.outputs, rows, optional=False)
        for file in args.files
        for rows in args.rows
    ]
    folder.mkdir(parents=True, exist_ok=True)  # before the long work, in case it cannot be made
    fit = fit_records(
        [record.u for record in records], [record.y for record in records],
        input_names=list(records[0].inputs), output_names=list(records[0].outputs),
        sample_time=args.sample_time, order=args.order, hidden=args.hidden, delta=args.delta,
        gain=args.gain, seed=args.seed,
    )  # fmt: skip
    save(folder, model := fit.model)
    rate, overshoot, gain = (outward(float(bound)) for bound in model.report())
    print(fit, end="\n\n")
    print(f"model      {model.field.size} states, {model.field.weights.widths[0]} hidden units")
    print(f"rate       {rate} per unit of time")
    print(f"overshoot  {overshoot}")
    print(f"gain       {gain} from the inputs to the outputs")
    export_matrices(folder / "matrices.mat", model)
    measured = np.concatenate([record.y for record in records])
    simulated = np.concatenate([record.simulated(model, WARM_UP) for record in records])
    plot_fit(measured, simulated, args.sample_time, fit.names, folder / "fit.png")
    print(f"saved in   {args.out}: model.npz, matrices.mat and fit.png")
    return 0
