"""Which family describes which `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.families.config import Config
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.llama import describe_llama
from tplocal.core.families.mistral import describe_mistral
from tplocal.core.families.qwen import describe_qwen2, describe_qwen3

FAMILIES: dict[str, Callable[[Config], ModelDescription]] = {
    "llama": describe_llama,
    "mistral": describe_mistral,
    "qwen2": describe_qwen2,
    "qwen3": describe_qwen3,
}


def describe(values: Mapping[str, Any]) -> ModelDescription:
    config = Config(values)
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise config.invalid("model_type", "the name of an architecture")
    if model_type not in FAMILIES:
        raise InputError(
            f"The architecture {model_type!r} is not supported.",
            f"Choose a model of one of these families: {', '.join(FAMILIES)}.",
            code="unsupported-model",
        )
    if quantisation := config.section("quantization_config"):
        raise InputError(
            f"This checkpoint is quantised ({quantisation.get('quant_method', 'unknown method')}), "
            "which is not supported.",
            "Choose the 16-bit release of the same model.",
            code="unsupported-model",
        )
    return FAMILIES[model_type](config)
