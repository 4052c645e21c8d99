"""The `jaxcontract` command. JAX is imported only once the arguments have been parsed."""

import contextlib
import importlib
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .arguments import make_parser

_BAD_INPUT, _CRASHED, _INTERRUPTED = 2, 4, 130


def _keep_compiled_programs() -> None:
    """Compiling is most of a small job. Settings of the user's own win."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):
            (folder := home / "jaxcontract").mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**28))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _compile_quickly() -> None:
    """For one matrix. LAPACK does the work, so optimising the code around it would never pay."""
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jax").startswith("0.10."):  # later ones lack this flag
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    args = make_parser().parse_args(argv)
    if "jax" not in sys.modules:  # which reads its settings on import
        _keep_compiled_programs()
        if args.command in ("project", "check"):
            _compile_quickly()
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
