"""Import of optional packages at the point of use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of this project installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name or module} is not installed. It comes with the extra '{extra}': "
            f'run pip install ".[{extra}]" in a clone of jaxcontract.',
            name=error.name,
        ) from error
