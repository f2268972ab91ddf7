"""Gemma 4's assistant, a drafter whose `text_config` is that of a small Gemma 4."""

from collections.abc import Callable

from msgspec.structs import replace

from tplocal.core.errors import InputError, change
from tplocal.core.models.gemma4 import describe_gemma4, describe_gemma4_unified
from tplocal.core.spec.assistant import AssistantSpec, CentroidsSpec
from tplocal.core.spec.attention import AttentionSpec
from tplocal.core.spec.decoder_layer import DecoderLayerSpec
from tplocal.core.spec.hf_config import HFConfig
from tplocal.core.spec.model import ModelSpec
from tplocal.core.spec.weights import LinearSpec, Projection

ASSISTANT_TYPES: dict[str, Callable[[HFConfig], ModelSpec]] = {
    "gemma4_assistant": describe_gemma4,
    "gemma4_unified_assistant": describe_gemma4_unified,
}


def describe_assistant(config: HFConfig, target: ModelSpec) -> AssistantSpec:
    if not target.family.startswith("gemma4"):
        raise _refusal(f"The drafter is an assistant for Gemma 4, but the model is of the family {target.family}.")
    _require_equal("hidden size", config.count("backbone_hidden_size", 1536), target.hidden_size)
    own = _as_model(config)
    _require_equal("vocabulary size", own.vocab_size, target.vocab_size)
    centroids = _centroids(config, own) if config.flag("use_ordered_embeddings") else None
    return AssistantSpec(
        hidden_size=target.hidden_size,
        layers=tuple(_reading_target_cache(layer, target) for layer in own.layers),
        pre_projection=LinearSpec((Projection("pre_projection", own.hidden_size, 2 * target.hidden_size),)),
        post_projection=LinearSpec((Projection("post_projection", target.hidden_size, own.hidden_size),)),
        final_norm=own.final_norm,
        lm_head=own.head or own.embedding,
        centroids=centroids,
    )


def _as_model(config: HFConfig) -> ModelSpec:
    """As if its layers had keys and values of their own."""
    if not (text := config.section("text_config")):
        raise config.invalid("text_config", "the description of the assistant's layers")
    changes = {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": config.flag("tie_word_embeddings", True),
    }
    return ASSISTANT_TYPES[config.get("model_type")](HFConfig(text | changes))


def _reading_target_cache(layer: DecoderLayerSpec, target: ModelSpec) -> DecoderLayerSpec:
    """It reads the last of the target's layers of its own kind, sliding or global, that has a cache."""
    ours = layer.mixer
    assert isinstance(ours, AttentionSpec)
    kind = "sliding" if ours.window else "global"
    alike = [
        (index, mixer)
        for index, mixer in enumerate(each.mixer for each in target.layers)
        if isinstance(mixer, AttentionSpec) and mixer.kv_sharing_layer is None and mixer.cache_kind == ours.cache_kind
    ]
    if not alike:
        raise _refusal(f"The assistant reads the cache of a {kind} layer, but the model has none.")
    source, theirs = alike[-1]
    _require_equal(f"number of {kind} KV heads", ours.num_kv_heads, theirs.num_kv_heads)
    _require_equal(f"size of {kind} heads", ours.head_dim, theirs.head_dim)
    # transformers lets it see a whole window before the last cached token, and that token besides.
    window = min(ours.window, theirs.window) + 1 if ours.window and theirs.window else None
    queries = replace(ours.qkv, projections=ours.qkv.projections[:1])
    return replace(layer, mixer=replace(ours, qkv=queries, k_norm=None, window=window, kv_sharing_layer=source))


def _centroids(config: HFConfig, own: ModelSpec) -> CentroidsSpec:
    count = config.count("num_centroids", 2048)
    if own.vocab_size % count:
        raise config.invalid("num_centroids", f"a divisor of the vocabulary's {own.vocab_size:,} tokens")
    scores = Projection("masked_embedding.centroids", count, own.hidden_size, skip_quantization=True)
    return CentroidsSpec(LinearSpec((scores,)), config.count("centroid_intermediate_top_k", 32, most=count))


def _require_equal(what: str, expected: int, found: int) -> None:
    if expected != found:
        raise _refusal(f"The assistant is for a model whose {what} is {expected:,}, but this one's is {found:,}.")


def _refusal(message: str) -> InputError:
    remedy = "Choose the drafter that was published for this model, or leave it out."
    return InputError(message, remedy, code="bad-draft", fix=change(draft="none"))
