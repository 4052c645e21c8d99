"""The `jaxcontract` command. JAX is imported only once the arguments have been parsed."""

import importlib
import sys
from collections.abc import Sequence

from .arguments import make_parser

_BAD_INPUT, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        return importlib.import_module(f".{args.command}", __name__).run(args)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"jaxcontract {args.command}: error: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print(f"jaxcontract {args.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
