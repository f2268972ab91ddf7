"""Llama, and the layout that its relatives share."""

from collections.abc import Sequence

from msgspec.structs import replace

from tplocal.core.families.blocks import attention, gated_mlp, read_head_dim, token_table
from tplocal.core.families.config import Config
from tplocal.core.families.description import Attention, ChannelMixer, Layer, ModelDescription, Norm
from tplocal.core.families.rope import read_rope


def describe_llama(config: Config) -> ModelDescription:
    # The first conversions call it max_sequence_length.
    context = config.count("max_position_embeddings", config.get("max_sequence_length", 2048))
    head_dim, bias = read_head_dim(config), config.flag("attention_bias")
    mixer = attention(config, head_dim, read_rope(config, head_dim, context), qkv_bias=bias, out_bias=bias)
    return llama_like(config, context, mixer, gated_mlp(config, bias=config.flag("mlp_bias")))


def llama_like(
    config: Config,
    context: int,
    token_mixer: Attention,
    channel_mixers: ChannelMixer | Sequence[ChannelMixer],
    windows: Sequence[int | None] = (),
    default_eps: float = 1e-6,
) -> ModelDescription:
    hidden, count, eps = config.count("hidden_size"), config.layer_count(), config.number("rms_norm_eps", default_eps)
    token_norm, channel_norm = Norm("input_layernorm", hidden, eps), Norm("post_attention_layernorm", hidden, eps)
    mixers = channel_mixers if isinstance(channel_mixers, Sequence) else [channel_mixers] * count
    native_context, max_context = token_mixer.rope.contexts(context) if token_mixer.rope else (context, context)
    return ModelDescription(
        family=config.get("model_type"),
        hidden=hidden,
        vocabulary=config.count("vocab_size"),
        embedding=token_table("model.embed_tokens", config),
        layer_prefix="model.layers.{}.",
        layers=tuple(
            Layer(token_norm, replace(token_mixer, window=window), channel_norm, mixer)
            for window, mixer in zip(windows or [None] * count, mixers, strict=True)
        ),
        final_norm=Norm("model.norm", hidden, eps),
        head=None if config.flag("tie_word_embeddings") else token_table("lm_head", config),
        native_context=native_context,
        max_context=max_context,
        dtype=config.dtype(),
    )
