"""Gemma 4. Its global layers have wider heads.

The small sizes add an embedding for each layer, and their upper layers read the cache of lower ones. The large ones
use their global layers' keys as values, and one size has experts beside each MLP.
"""

from typing import Any

from msgspec.structs import replace

from tplocal.core.models.blocks import (
    all_but_every,
    gated_mlp,
    merged_column_parallel,
    moe,
    read_activation,
    read_windows,
)
from tplocal.core.models.gemma3 import gemma_attention, gemma_config, gemma_layer, gemma_model, gemma_norm
from tplocal.core.spec.attention import AttentionSpec
from tplocal.core.spec.decoder_layer import AnyFFNSpec, PerLayerInputSpec
from tplocal.core.spec.hf_config import HFConfig, NotNativeError
from tplocal.core.spec.model import ModelSpec, PerLayerEmbeddingSpec
from tplocal.core.spec.moe import MoEBranches
from tplocal.core.spec.shard import EXPERT_INTERMEDIATE, VOCAB
from tplocal.core.spec.weights import LinearSpec, NormSpec, Parameter, Projection

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def describe_gemma4(config: HFConfig) -> ModelSpec:
    return _describe(config, {"hidden_size_per_layer_input": 256, "sliding_window": 512})


def describe_gemma4_unified(config: HFConfig) -> ModelSpec:
    return _describe(
        config, {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}
    )


def _describe(config: HFConfig, defaults: dict[str, Any]) -> ModelSpec:
    config = gemma_config(
        config, {"vocab_size": 262_144, "num_hidden_layers": 30, "rope_parameters": _ROPES} | defaults
    )
    if config.get("use_bidirectional_attention") == "all":
        raise NotNativeError("bidirectional attention")
    # transformers makes the last layer a global one, whatever the config says.
    windows = [*read_windows(config, all_but_every(config, "sliding_window_pattern", 6))[:-1], None]
    own_caches = len(windows) - config.count("num_kv_shared_layers", 0, least=0, most=len(windows) - 1)
    if set(windows[:own_caches]) != set(windows):
        raise config.invalid("num_kv_shared_layers", "small enough to leave a cache of each kind")
    latest = {window: index for index, window in enumerate(windows[:own_caches])}
    per_layer_embedding, per_layer_input = _per_layer_inputs(config)

    layers = []
    for index, window in enumerate(windows):
        shares = index >= own_caches
        mixer = _attention(config, latest[window] if shares else index, window)
        if shares:
            queries = replace(mixer.qkv, projections=mixer.qkv.projections[:1])
            mixer = replace(mixer, qkv=queries, k_norm=None, kv_sharing_layer=latest[window])
        layer = gemma_layer(config, mixer, _ffn(config, shares and config.flag("use_double_wide_mlp")), 0)
        layers.append(replace(layer, per_layer_input=per_layer_input, scalar=Parameter("layer_scalar", (1,))))
    return replace(gemma_model(config, layers), per_layer_embedding=per_layer_embedding)


def _attention(config: HFConfig, index: int, window: int | None) -> AttentionSpec:
    keys_as_values = not window and config.flag("attention_k_eq_v")
    # The published configs have keys for the global layers. transformers saves a table of exceptions instead.
    exceptions = HFConfig({key.lstrip("0"): value for key, value in config.section("per_layer_config").items()})
    own = exceptions.section(str(index).lstrip("0"))
    if not window and "per_layer_config" not in config.values:
        own = {"head_dim": config.count("global_head_dim", 512)}
        if keys_as_values and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    rope = HFConfig(config.section("rope_parameters")).section("sliding_attention" if window else "full_attention")
    mixer = gemma_attention(HFConfig({**config.values, **own}), rope, 0)
    qkv = replace(mixer.qkv, projections=mixer.qkv.projections[: 2 if keys_as_values else 3])
    return replace(mixer, qkv=qkv, window=window, scale=1.0, v_norm=True)


def _ffn(config: HFConfig, doubled: bool) -> AnyFFNSpec:
    mlp = gated_mlp(
        HFConfig({**config.values, "intermediate_size": config.count("intermediate_size") * (2 if doubled else 1)})
    )
    if not config.flag("enable_moe_block"):
        return mlp
    expert = gated_mlp(config, "moe_intermediate_size", prefix="experts.{}.", dim=EXPERT_INTERMEDIATE)
    experts = moe(config, "router.proj", expert, renormalize=True, top_k_key="top_k_experts")
    branches = MoEBranches(
        router_norm=replace(gemma_norm(config, "router"), stored_as="scale"),
        experts_norm=gemma_norm(config, "pre_feedforward_layernorm_2"),
        experts_out_norm=gemma_norm(config, "post_feedforward_layernorm_2"),
        shared_out_norm=gemma_norm(config, "post_feedforward_layernorm_1"),
        expert_scales=Parameter("router.per_expert_scale", (experts.num_experts,)),
    )
    return replace(experts, shared_expert=mlp, branches=branches)


def _per_layer_inputs(config: HFConfig) -> tuple[PerLayerEmbeddingSpec | None, PerLayerInputSpec | None]:
    if not (width := config.count("hidden_size_per_layer_input", least=0)):
        return None, None
    hidden, vocabulary, columns = config.count("hidden_size"), config.count("vocab_size"), width * config.layer_count()
    if config.count("vocab_size_per_layer_input", 262_144) != vocabulary:
        raise NotNativeError("embeddings with different vocabularies")
    table = PerLayerEmbeddingSpec(
        merged_column_parallel(["model.embed_tokens_per_layer"], [(VOCAB, vocabulary, 1)], columns, bias=False),
        LinearSpec((Projection("model.per_layer_model_projection", columns, hidden),)),
        NormSpec("model.per_layer_projection_norm", width, config.number("rms_norm_eps")),
    )
    return table, PerLayerInputSpec(
        LinearSpec((Projection("per_layer_input_gate", width, hidden),)),
        read_activation(config),
        LinearSpec((Projection("per_layer_projection", hidden, width),)),
        gemma_norm(config, "post_per_layer_input_norm"),
    )
