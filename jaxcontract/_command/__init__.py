"""The `jaxcontract` command. JAX is imported only once the arguments have been parsed."""

import importlib
import sys
import traceback
from collections.abc import Sequence

from .arguments import make_parser

_BAD_INPUT, _CRASHED, _INTERRUPTED = 2, 4, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        return importlib.import_module(f".{args.command}", __name__).run(args)
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        print(f"jaxcontract {args.command}: error: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print(f"jaxcontract {args.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception:  # Python's own status, 1, would mean "refuted"
        traceback.print_exc()
        return _CRASHED
