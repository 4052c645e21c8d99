"""What the subcommands share: the constraint from its flags, and how results are printed."""

import argparse
import decimal
import json
import math
from typing import Any

from .._constraint import Contraction
from .._transforms.params import ParamsVerdict
from .._verify import Verdict

EXIT_STATUS = {"proved": 0, "refuted": 1, "unknown": 3}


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


def outward(bound: float, rounding: str = decimal.ROUND_CEILING) -> str:
    """Six digits of a bound, rounded so that it still holds."""
    # From the shortest repr, so that a bound equal to δ = -0.2 is printed as that.
    return f"{float(decimal.Context(6, rounding).create_decimal(repr(float(bound)))):.6g}"


def verdict_text(verdict: Verdict) -> str:
    quantity = "norm" if verdict.slopes is None else "rate"
    lower = outward(verdict.lower, decimal.ROUND_FLOOR)
    return f"{verdict.status}: {lower} <= {quantity} <= {outward(verdict.upper)}"


def print_verdicts(verdicts: ParamsVerdict) -> None:
    for name, verdict in verdicts.verdicts.items():
        print(f"{name.removeprefix('params.'):<18} {verdict_text(verdict)}")


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    slopes = None if verdict.slopes is None else verdict.slopes.tolist()
    lower, upper = map(finite_or_none, (verdict.lower, verdict.upper))
    return {"status": verdict.status, "lower": lower, "upper": upper, "slopes": slopes}


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))
