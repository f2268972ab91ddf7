"""The settings that trade quality for memory. They are offered, and applied only when asked for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import msgspec

from tplocal.core.errors import Fix, InputError, change
from tplocal.core.families.foreign import ForeignModel
from tplocal.core.families.packing import quantised_while_loading
from tplocal.core.families.registry import Model
from tplocal.core.plan.layout import Goal, Layout, fit
from tplocal.core.settings import as_flags

Quantize = Literal["fp8", "int4"]
_CODES: tuple[Quantize, ...] = ("fp8", "int4")


def with_lossy_settings(model: Model, quantize: Quantize | None, fp8_cache: bool) -> Model:
    if not (quantize or fp8_cache):
        return model
    if isinstance(model, ForeignModel):
        message = f"tplocal has no native code for {model.reason}, which --quantize and --kv-cache need."
        raise InputError(message, "Leave them out.", fix=change(quantize="none", kv_cache="none"))
    if quantize and model.quantisation:
        message = f"This checkpoint is quantised already ({model.quantisation})."
        raise InputError(message, "Leave --quantize out.", fix=change(quantize="none"))
    model = quantised_while_loading(model, quantize) if quantize else model
    return msgspec.structs.replace(model, fp8_cache=fp8_cache or model.fp8_cache)


def _trials(goal: Goal, layout: Layout) -> Iterator[tuple[Fix, Layout]]:
    """Each setting that is still open, the mildest first, on the same devices."""
    model, devices = goal.model, [rank.gpu for rank in layout.ranks]
    if isinstance(model, ForeignModel):
        return
    if not model.fp8_cache:
        yield change(kv_cache="fp8"), fit(replace(goal, model=with_lossy_settings(model, None, True)), devices)
    for code in () if model.quantisation else _CODES:
        if (smaller := with_lossy_settings(model, code, False)).max_ranks >= len(devices):
            yield change(quantize=code), fit(replace(goal, model=smaller), devices)


def ways_to_fit(goal: Goal, layout: Layout) -> Iterator[tuple[str, Fix]]:
    for fix, trial in _trials(goal, layout):
        if trial.fits:
            yield f"It fits with {as_flags(fix)} (context {trial.context:,}), which costs some quality.", fix
            if trial.context == goal.context:
                return


def way_to_longer_context(goal: Goal, layout: Layout) -> tuple[str, Fix] | None:
    for fix, trial in _trials(goal, layout):
        if trial.context > layout.context:
            return f"{as_flags(fix)} reaches {trial.context:,}, at some cost in quality.", fix
    return None
