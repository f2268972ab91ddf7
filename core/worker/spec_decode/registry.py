"""The class that runs each kind of drafter."""

from collections.abc import Callable

from tplocal.core.worker.spec_decode.drafter import Drafter, DrafterContext

DRAFTERS: dict[str, Callable[[DrafterContext], Drafter]] = {}  # by `DrafterSpec.kind`
