"""Which family describes which `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from tplocal.core.errors import InputError
from tplocal.core.families.baichuan import describe_baichuan
from tplocal.core.families.config import Config, NotNativeError
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.foreign import ForeignModel, describe_foreign
from tplocal.core.families.llama import describe_llama
from tplocal.core.families.mistral import describe_mistral, describe_mixtral
from tplocal.core.families.opt import describe_opt
from tplocal.core.families.packing import with_packing
from tplocal.core.families.phi3 import describe_phi3
from tplocal.core.families.quantisation import read_scheme
from tplocal.core.families.qwen import describe_qwen2, describe_qwen2_moe, describe_qwen3, describe_qwen3_moe

Model = ModelDescription | ForeignModel

FAMILIES: dict[str, Callable[[Config], ModelDescription]] = {
    "baichuan": describe_baichuan,
    "llama": describe_llama,
    "mistral": describe_mistral,
    "mixtral": describe_mixtral,
    "opt": describe_opt,
    "phi3": describe_phi3,
    "qwen2": describe_qwen2,
    "qwen2_moe": describe_qwen2_moe,
    "qwen3": describe_qwen3,
    "qwen3_moe": describe_qwen3_moe,
}


def describe(values: Mapping[str, Any]) -> Model:
    config = Config(values)
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise config.invalid("model_type", "the name of an architecture")
    scheme = read_scheme(config)
    try:
        if model_type not in FAMILIES:
            raise NotNativeError(f"the architecture {model_type!r}")
        model = FAMILIES[model_type](config)
        return with_packing(model, scheme.name, scheme.choose) if scheme else model
    except NotNativeError as unusual:
        if scheme:
            raise InputError(
                f"tplocal has no native code for {unusual}, and without that it cannot run {scheme.name} weights.",
                "Choose the 16-bit release of the same model.",
                code="unsupported-model",
            ) from None
        return describe_foreign(config, str(unusual))
