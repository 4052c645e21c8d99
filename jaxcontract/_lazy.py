"""Names that load on first use, so that a command imports only what it runs."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def load_on_use(package: str, *submodules: str) -> tuple[Callable, Callable]:
    """The `__getattr__` and `__dir__` of a package whose public names are in its `_api`."""

    def attribute(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f".{name}", package)
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", package)
            if name == "__all__" or name in api.__all__:
                setattr(sys.modules[package], name, getattr(api, name))
                return getattr(api, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute, lambda: attribute("__all__")
