"""Gemma 3, and what Gemma 4 keeps of it: sliding and global layers, and a norm on both sides of each mixer."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tplocal.core.models.blocks import all_but_every, attention, gated_mlp, read_windows, vocab_parallel
from tplocal.core.spec.attention import AttentionSpec
from tplocal.core.spec.decoder_layer import AnyFFNSpec, DecoderLayerSpec
from tplocal.core.spec.hf_config import HFConfig, NotNativeError
from tplocal.core.spec.model import ModelSpec
from tplocal.core.spec.rope import read_rope
from tplocal.core.spec.weights import NormSpec

# A nested config leaves out whatever has its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
}


def describe_gemma3(config: HFConfig) -> ModelSpec:
    config = gemma_config(config, {"vocab_size": 262_208, "num_hidden_layers": 26})
    if config.get("attn_logit_softcapping") or config.get("use_bidirectional_attention"):
        raise NotNativeError("capped or bidirectional attention")
    stated = HFConfig(config.section("rope_parameters"))
    local = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | stated.section("sliding_attention")
    full = (
        {"rope_theta": config.get("rope_theta", 1e6)}
        | stated.section("full_attention")
        | config.section("rope_scaling")
    )
    scale, mlp = config.number("query_pre_attn_scalar", 256) ** -0.5, gated_mlp(config)
    layers = [
        gemma_layer(
            config, replace(gemma_attention(config, local if window else full, 1), window=window, scale=scale), mlp, 1
        )
        for window in read_windows(config, all_but_every(config, "sliding_window_pattern", 6))
    ]
    return gemma_model(config, layers)


def gemma_config(config: HFConfig, defaults: dict[str, Any]) -> HFConfig:
    config = config.with_defaults(DEFAULTS | defaults)
    return HFConfig({**config.values, "hidden_act": config.get("hidden_activation")})


def gemma_attention(config: HFConfig, rope_parameters: dict[str, Any], norm_offset: float) -> AttentionSpec:
    head_dim, bias = config.count("head_dim"), config.flag("attention_bias")
    rope = read_rope(HFConfig({"rope_parameters": rope_parameters}), head_dim, config.count("max_position_embeddings"))
    norm = NormSpec("", head_dim, config.number("rms_norm_eps"), offset=norm_offset)
    return attention(config, head_dim, rope, qkv_bias=bias, out_bias=bias, head_norm=norm)


def gemma_norm(config: HFConfig, name: str, offset: float = 0) -> NormSpec:
    return NormSpec(name, config.count("hidden_size"), config.number("rms_norm_eps"), offset=offset)


def gemma_layer(config: HFConfig, mixer: AttentionSpec, ffn: AnyFFNSpec, norm_offset: float) -> DecoderLayerSpec:
    return DecoderLayerSpec(
        gemma_norm(config, "input_layernorm", norm_offset),
        mixer,
        gemma_norm(config, "pre_feedforward_layernorm", norm_offset),
        ffn,
        mixer_out_norm=gemma_norm(config, "post_attention_layernorm", norm_offset),
        ffn_out_norm=gemma_norm(config, "post_feedforward_layernorm", norm_offset),
    )


def gemma_model(config: HFConfig, layers: Sequence[DecoderLayerSpec]) -> ModelSpec:
    # The stated context already counts the scaling of the global layers.
    hidden, context = config.count("hidden_size"), config.count("max_position_embeddings")
    return ModelSpec(
        family=config.get("model_type"),
        hidden_size=hidden,
        vocab_size=config.count("vocab_size"),
        embedding=vocab_parallel("model.embed_tokens", config),
        embedding_scale=hidden**0.5,
        layer_prefix="model.layers.{}.",
        layers=tuple(layers),
        final_norm=replace(layers[0].mixer_norm, name="model.norm"),
        head=None if config.flag("tie_word_embeddings", True) else vocab_parallel("lm_head", config),
        logit_softcap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None,
        native_context=context,
        max_context=context,
        dtype=config.dtype(),
        overflows_float16=True,
    )
