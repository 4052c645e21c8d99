"""`jaxcontract predict`."""

import argparse

import numpy as np

from .._models.classifier import Classifier
from .._models.driven_ode import DrivenODE
from ..experiments._files.columns import check_table_name, write_columns
from ..experiments._files.models import load
from .classify import classify
from .common import check_out
from .records import Record


def run(args: argparse.Namespace) -> int:
    check_table_name(args.out)
    check_out(args)
    if isinstance(model := load(args.model), Classifier):
        return classify(model, args)
    if not isinstance(model, DrivenODE):
        kind = type(model).__name__
        raise ValueError(f"{args.model} holds a {kind}, and not a DrivenODE or a Classifier")
    if not (inputs := args.inputs or model.input_names):
        raise ValueError("this model does not know its columns' names, so pass --inputs")
    outputs = args.outputs or model.output_names
    record = Record.read(args.file, inputs, outputs, args.rows, optional=not args.outputs)
    channels = len(model.output_scale)
    if not args.outputs and record.outputs:  # a file may measure only some of them
        unknown = np.full(len(record.u), np.nan)
        record = record._replace(outputs={key: record.outputs.get(key, unknown) for key in outputs})
    if len(record.inputs) != model.field.in_size or len(record.outputs) not in (0, channels):
        raise ValueError(
            f"the model has {model.field.in_size} inputs and {channels} outputs, but was given "
            f"{list(record.inputs)} and {list(record.outputs)}"
        )
    if not np.isfinite(record.u).all():
        raise ValueError(f"{args.file}: an input is NaN or infinite")

    simulated = record.simulated(model, args.warm_up)
    names = list(record.outputs or outputs) or [f"y[{i}]" for i in range(channels)]
    write_columns(args.out, names, simulated)
    print(f"wrote {len(simulated):,} samples to {args.out}")
    for (name, measured), column in zip(record.outputs.items(), simulated.T, strict=False):
        errors = (measured - column)[args.warm_up :]
        if len(errors := errors[~np.isnan(errors)]):
            after = f", after the first {args.warm_up} set the state" * (args.warm_up > 0)
            error = np.sqrt(np.mean(errors**2))
            print(f"{name}: RMS error {error:.3g} on {len(errors):,} samples{after}")
    return 0
