"""What the subcommands share: the constraint from its flags, and how results are printed."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from .._constraint import Contraction
from .._verify import FOR_THE_FLOW, Verdict

EXIT_STATUS = {
    "proved": 0,
    "proved" + FOR_THE_FLOW: 0,
    "refuted": 1,
    "unknown": 3,
    "unconstrained": 3,
}


def constraint_from(args: argparse.Namespace) -> Contraction:
    if args.min_slope is None or not (args.flow or args.euler_step is not None):
        raise ValueError(
            "a matrix needs --min-slope and one of --flow and --euler-step; they have no default, "
            "because a guess could give a false guarantee"
        )
    return Contraction(
        min_slope=args.min_slope,
        euler_step=args.euler_step,
        delta=args.delta or 0.0,
        leak=args.leak or 0.0,
    )


def check_out(args: argparse.Namespace) -> None:
    if Path(args.out).exists() and not args.force:
        raise FileExistsError(f"{args.out} exists already; pass --force to replace it")


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    slopes = None if verdict.slopes is None else verdict.slopes.tolist()
    lower, upper = map(finite_or_none, (verdict.lower, verdict.upper))
    fields = {"status": verdict.status, "lower": lower, "upper": upper, "slopes": slopes}
    return fields | {"exact_flow": verdict.exact_flow, "text": str(verdict)}


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))
