"""OPT: learned positions, LayerNorm, biases everywhere, and an MLP without a gate."""

from tplocal.core.models.blocks import attention, merged_column_parallel, read_activation, read_head_dim, vocab_parallel
from tplocal.core.spec.decoder_layer import DecoderLayerSpec
from tplocal.core.spec.hf_config import HFConfig, NotNativeError
from tplocal.core.spec.mlp import INTERMEDIATE, MLPSpec
from tplocal.core.spec.model import LearnedPositions, ModelSpec
from tplocal.core.spec.weights import LinearSpec, NormSpec, Projection, RowParallel

_POSITION_OFFSET = 2


def describe_opt(config: HFConfig) -> ModelSpec:
    hidden, intermediate_size = config.count("hidden_size"), config.count("ffn_dim")
    context, bias = config.count("max_position_embeddings", 2048), config.flag("enable_bias", True)
    # Of the published sizes, only the 350M is built otherwise.
    usual_norms = config.flag("do_layer_norm_before", True) and config.flag("layer_norm_elementwise_affine", True)
    if (
        not usual_norms
        or config.flag("_remove_final_layer_norm")
        or config.count("word_embed_proj_dim", hidden) != hidden
    ):
        raise NotNativeError("this arrangement of norms and embeddings")

    def norm(name: str) -> NormSpec:
        return NormSpec(name, hidden, 1e-5, is_layer_norm=True)

    mlp = MLPSpec(
        intermediate_size=intermediate_size,
        up=merged_column_parallel(["fc1"], [(INTERMEDIATE, intermediate_size, 1)], hidden, bias),
        down=LinearSpec((Projection("fc2", hidden, intermediate_size, RowParallel(INTERMEDIATE)),), bias),
        activation=read_activation(config, "activation_function", "relu"),
    )
    mixer = attention(config, read_head_dim(config), None, out="out_proj", qkv_bias=bias, out_bias=bias)
    positions = Projection("model.decoder.embed_positions", context + _POSITION_OFFSET, hidden)
    return ModelSpec(
        family="opt",
        hidden_size=hidden,
        vocab_size=config.count("vocab_size"),
        embedding=vocab_parallel("model.decoder.embed_tokens", config),
        positions=LearnedPositions(LinearSpec((positions,)), _POSITION_OFFSET),
        layer_prefix="model.decoder.layers.{}.",
        layers=(DecoderLayerSpec(norm("self_attn_layer_norm"), mixer, norm("final_layer_norm"), mlp),)
        * config.layer_count(),
        final_norm=norm("model.decoder.final_layer_norm"),
        head=None if config.flag("tie_word_embeddings", True) else vocab_parallel("lm_head", config),
        native_context=context,
        max_context=context,
        dtype=config.dtype(),
    )
