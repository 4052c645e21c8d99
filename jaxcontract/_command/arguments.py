"""The command's arguments."""

import argparse
import importlib.metadata
import re

_DATA = (
    "a table, a folder of class folders of images or of IDX files, an .npz, or a "
    "tensorflow-datasets name (default: scikit-learn's digits)"
)
_MATRIX = "a matrix in .npy, .npz, .safetensors, .mat, Octave, Matrix Market or delimited text"
_TABLE = "delimited text, gzipped or not, or a .mat file"
_ROWS = "the rows of data to take, counted from 0 and without STOP"
WARM_UP = 50  # samples


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)  # type: ignore[arg-type]
        # Before Python 3.14, argparse takes "--delta -1e-2" for two options.
        self._negative_number_matcher = re.compile(r"-\.?\d")


def _add_constraint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the variable to read, if the file holds several")
    parser.add_argument("--min-slope", type=float, metavar="M", help="the activation's least slope")
    parser.add_argument("--delta", type=float, help="the rate; negative contracts (default: 0)")
    parser.add_argument("--leak", type=float, help="the linear decay (default: 0)")
    integrator = parser.add_mutually_exclusive_group()
    integrator.add_argument("--flow", action="store_true", help="for the exact flow")
    integrator.add_argument("--euler-step", type=float, metavar="H", help="for Euler steps of H")


def _rows(text: str) -> slice:
    if not (found := re.fullmatch(r"(\d*):(\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form START:STOP, as in 0:5000")
    return slice(*(int(end) if end else None for end in found.groups()))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _image_size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)(?:[xX×]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size in pixels, such as 64 or 64x48")
    return int(found[2] or found[1]), int(found[1])


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help=_DATA)
    parser.add_argument("--label", metavar="COLUMN", help="a table's column of classes")
    parser.add_argument(
        "--ignore", nargs="+", action="extend", default=[], metavar="COLUMN",
        help="its columns that are no features",
    )  # fmt: skip
    parser.add_argument("--test", metavar="FILE", help="a second table, to test on")
    parser.add_argument(
        "--split-seed", type=_count, default=0, metavar="N",
        help="picks the fifth that is held out where there is no test set (default: 0)",
    )  # fmt: skip
    parser.add_argument(
        "--image-size", type=_image_size, metavar="WxH", help="scale and crop image files to this"
    )


def _add_identify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=f"{_TABLE}; each is a record")
    for side in ("--inputs", "--outputs"):
        parser.add_argument(side, nargs="+", required=True, metavar="NAME", help="their columns")
    parser.add_argument("--sample-time", type=float, required=True, metavar="H")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to save the model")
    parser.add_argument(
        "--rows", type=_rows, nargs="+", default=[slice(None)], metavar="START:STOP",
        help=f"{_ROWS}; each range is a record",
    )  # fmt: skip
    parser.add_argument("--order", type=int, metavar="N", help="states (default: from the data)")
    parser.add_argument("--hidden", type=int, metavar="N", help="units (default: from the data)")
    parser.add_argument("--delta", type=float, help="the rate, negative (default: from the data)")
    parser.add_argument("--gain", type=float, help="a bound to keep, from inputs to outputs")
    parser.add_argument("--seed", type=_count, default=0, metavar="N")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="what identify or train wrote")
    parser.add_argument(
        "file", metavar="FILE", help=f"{_TABLE}; for a classifier, text, .npy, .npz or images"
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="a .csv or .tsv to write")
    parser.add_argument("--force", action="store_true", help="replace --out if it exists")
    for side in ("--inputs", "--outputs"):
        parser.add_argument(side, nargs="+", metavar="NAME", help="(default: as in identify)")
    parser.add_argument("--rows", type=_rows, default=slice(None), metavar="START:STOP", help=_ROWS)
    parser.add_argument(
        "--warm-up", type=_count, default=WARM_UP, metavar="N",
        help="measured outputs that set the state; 0 takes the learnt one (default: %(default)s)",
    )  # fmt: skip


def _add_train(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="where to save the model; an interrupted run continues there"
    )
    parser.add_argument("--start", metavar="DIR", help="a saved classifier to train on from")
    parser.add_argument(
        "--recipe", choices=["default", "certified", "adversarial", "table", "image"],
        help="(default: that of --start, or table for raw features, or image for image files)",
    )  # fmt: skip
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    settings = parser.add_argument_group("settings that override the recipe's")
    settings.add_argument("--delta", type=float, help="the block's rate; negative contracts")
    settings.add_argument("--width", type=int, metavar="N", help="the size of the state")
    settings.add_argument("--blocks", type=int, metavar="N", dest="num_blocks", help="dense ones")
    settings.add_argument("--margin", type=float, help="the radius to aim for")
    settings.add_argument("--learning-rate", type=float, metavar="RATE")
    settings.add_argument("--batch-size", type=int, metavar="N")
    settings.add_argument("--epochs", type=int, metavar="N")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxcontract", description="Provably contractive neural ODEs.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("jaxcontract")
    )
    commands = parser.add_subparsers(dest="command", required=True)

    _add_identify(commands.add_parser("identify", help="fit a proved model to inputs and outputs"))
    _add_predict(commands.add_parser("predict", help="run a saved model on new inputs"))

    _add_train(commands.add_parser("train", help="train a classifier and verify it"))

    evaluate = commands.add_parser("evaluate", help="attack a saved classifier, and certify it")
    evaluate.add_argument("model", metavar="DIR", help="what train --out wrote")
    _add_data(evaluate)
    evaluate.add_argument(
        "--plot", metavar="FILE", help="where to plot (default: DIR/accuracy.png)"
    )

    check = commands.add_parser(
        "check",
        help="prove or refute that a matrix or a saved model is admissible",
        epilog="Exit status: 0 proved, 1 refuted, 2 bad input, 3 not proved, 4 a crash.",
    )
    check.add_argument("file", metavar="FILE", help=f"{_MATRIX}, or a saved model")
    _add_constraint(check)
    for command in (evaluate, check):
        command.add_argument("--json", action="store_true", help="print JSON")

    project = commands.add_parser("project", help="write the nearest admissible matrix")
    project.add_argument("file", metavar="FILE", help=_MATRIX)
    project.add_argument("--out", required=True, metavar="FILE", help="its suffix gives the format")
    project.add_argument("--force", action="store_true", help="replace --out if it exists")
    _add_constraint(project)
    project.add_argument("--perturbation", choices=["full", "diagonal"], default="full")
    return parser
