"""The text model inside a checkpoint that also takes images or sound."""

from collections.abc import Callable

from msgspec.structs import replace

from tplocal.core.families.config import Config
from tplocal.core.families.description import Linear, ModelDescription, Norm

# transformers' name for it, which the rules of a `quantization_config` use.
TEXT_ROOT = "model.language_model."


def describe_text_model(describe: Callable[[Config], ModelDescription], config: Config) -> ModelDescription:
    if not (nested := config.section("text_config")):
        return describe(config)
    # Either level may be the one that says so.
    tied = config.get("tie_word_embeddings") or nested.get("tie_word_embeddings", config.get("tie_word_embeddings"))
    shared = {"model_type": config.get("model_type"), "tie_word_embeddings": tied}
    model = describe(Config(nested | shared).with_defaults({"dtype": config.dtype()}))
    side = model.side_table
    return replace(
        model,
        embedding=_linear(model.embedding),
        side_table=side
        and replace(side, table=_linear(side.table), projection=_linear(side.projection), norm=_norm(side.norm)),
        layer_prefix=_moved(model.layer_prefix),
        final_norm=_norm(model.final_norm),
        multimodal=True,
    )


def _moved(name: str) -> str:
    return TEXT_ROOT + name.removeprefix("model.")


def _linear(linear: Linear) -> Linear:
    return replace(linear, projections=tuple(replace(each, name=_moved(each.name)) for each in linear.projections))


def _norm(norm: Norm) -> Norm:
    return replace(norm, name=_moved(norm.name))
