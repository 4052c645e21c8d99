"""Keep a neural ODE provably contractive while it trains."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # Names load on first use, so that `jaxcontract --help` does not wait for JAX.
    def __getattr__(name: str) -> Any:
        if name in ("experiments", "gradient_flow"):
            return importlib.import_module(f".{name}", __name__)
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", __name__)
            if name == "__all__" or name in api.__all__:
                globals()[name] = getattr(api, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
