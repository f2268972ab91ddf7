"""The settings that trade quality for memory. They are offered, and applied only when asked for."""

from typing import Literal

import msgspec

from tplocal.core.errors import Fix, InputError, change
from tplocal.core.models.registry import AnyModelSpec
from tplocal.core.quant.on_load import quantized_on_load
from tplocal.core.settings import Settings

Quantize = Literal["fp8", "int4"]
# Measured on SmolLM2-135M by tests/benchmarks/perplexity.py: 13.05 and 17.35, against 12.90.
PERPLEXITY_RISE: dict[Quantize, float] = {"fp8": 0.012, "int4": 0.345}


def with_lossy_settings(model: AnyModelSpec, quantize: Quantize | None, fp8_cache: bool) -> AnyModelSpec:
    if not (quantize or fp8_cache):
        return model
    model = model.require_native(
        "which --quantize and --kv-cache need", "Leave them out.", change(quantize="none", kv_cache="none")
    )
    if quantize and model.quantization:
        message = f"This checkpoint is quantised already ({model.quantization})."
        raise InputError(message, "Leave --quantize out.", fix=change(quantize="none"))
    model = quantized_on_load(model, quantize) if quantize else model
    return msgspec.structs.replace(model, fp8_cache=fp8_cache or model.fp8_cache)


def lossier_settings(model: AnyModelSpec, settings: Settings) -> list[Fix]:
    """Each step further from these settings, the mildest first. `model` is as they leave it."""
    if not model.is_native:
        return []
    cache = () if model.fp8_cache else change(kv_cache="fp8")
    codes = ["int4"] if settings.quantize == "fp8" else [] if model.quantization else ["fp8", "int4"]
    weights = [change(quantize=code) for code in codes]
    both = [weights[-1] + cache] if weights and cache else []
    return [fix for fix in (cache, *weights, *both) if fix]
