"""`jaxcontract check`."""

import argparse
from pathlib import Path

import jax

from .._transforms.params import verify_params
from .._verify import verify
from ..experiments import load
from ..experiments._files.matrices import read_matrix
from ..experiments._files.models import is_model_file
from .common import EXIT_STATUS, constraint_from, print_json, verdict_fields

_SHOWN = 12


def _check_model(args: argparse.Namespace) -> str:
    flags = (args.name, args.min_slope, args.delta, args.leak, args.euler_step)
    if args.flow or any(flag is not None for flag in flags):
        raise ValueError("a saved model has its own constraints, so give no flag but --json")
    with jax.enable_x64(True):  # so that a float64 model loads as it is
        verdicts = verify_params(load(args.file))
    if args.json:
        weights = {name: verdict_fields(verdict) for name, verdict in verdicts.verdicts.items()}
        print_json(
            {"status": verdicts.status, "weights": weights, "unconstrained": verdicts.unconstrained}
        )
    else:
        print(verdicts)
    return verdicts.status


def _check_matrix(args: argparse.Namespace) -> str:
    constraint = constraint_from(args)
    verdict = verify(read_matrix(args.file, args.name), constraint)
    if args.json:
        print_json(verdict_fields(verdict))
    else:
        print(f"{verdict}, and delta is {constraint.delta:g}")
        if verdict.status == "refuted" and verdict.slopes is not None:
            slopes = [f"{slope:g}" for slope in verdict.slopes]
            rest = f", ...); --json gives all {len(slopes)} slopes" if slopes[_SHOWN:] else ")"
            print(f"witness: D = diag({', '.join(slopes[:_SHOWN])}{rest}")
    return verdict.status


def run(args: argparse.Namespace) -> int:
    path = Path(args.file)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    is_model = path.is_dir() or is_model_file(path)
    return EXIT_STATUS[_check_model(args) if is_model else _check_matrix(args)]
