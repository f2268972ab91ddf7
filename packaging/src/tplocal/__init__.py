"""Run a language model across the GPUs of one workstation.

>>> import tplocal
>>> with tplocal.launch("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
...     print(model.chat("Name a prime number.").wait().text)

The names in `__all__` are the public API. Everything under `tplocal.core` and `tplocal.app` is private.
"""

from typing import TYPE_CHECKING

from tplocal.core.errors import InputError, MachineError, RankError, StoppedError, TplocalError

if TYPE_CHECKING:
    from tplocal.api import Generation, Model, Reply, ToolCall, launch, plan

__all__ = [
    "Generation",
    "InputError",
    "MachineError",
    "Model",
    "RankError",
    "Reply",
    "StoppedError",
    "ToolCall",
    "TplocalError",
    "launch",
    "plan",
]


def __getattr__(name: str) -> object:
    # Every rank and every command imports this package, and most need none of the API.
    if name in __all__:
        from tplocal import api

        return getattr(api, name)
    raise AttributeError(f"module 'tplocal' has no attribute {name!r}")
