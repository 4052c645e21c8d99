"""`jaxcontract evaluate`."""

import argparse
import sys

from ..experiments import evaluate, load
from ..experiments._classification.units import unit_name
from ..experiments._extras import require
from ..experiments._files.models import model_path
from ..experiments._plots.accuracy import METHOD_NAMES, plot_accuracy
from .common import print_json
from .data import data_from


def run(args: argparse.Namespace) -> int:
    require("matplotlib", "experiments")
    model = load(args.model)
    tables = evaluate(model, data_from(args))
    if args.json:
        print_json(tables)
    else:
        for norm, table in tables.items():
            print(f"{norm.capitalize() + ' size':<9}", *(f"{size:7.3g}" for size in table["size"]))
            for method, name in METHOD_NAMES.items():
                if method in table:
                    print(f"{name + ' %':<9}", *(f"{value:7.2f}" for value in table[method]))
            print()
    plot = args.plot or model_path(args.model).with_name("accuracy.png")
    plot_accuracy(tables, plot)
    print(f"sizes are in {unit_name(model)}; plotted in {plot}", file=sys.stderr)
    return 0
