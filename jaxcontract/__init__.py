"""Keep a neural ODE provably contractive while it trains."""

from typing import TYPE_CHECKING

from ._lazy import load_on_use

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    __getattr__, __dir__ = load_on_use(__name__, "experiments", "gradient_flow")
