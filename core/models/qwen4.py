"""Qwen4: Qwen3.5 with several residual streams, indexed sparse attention, and a table of n-grams."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from tplocal.core.models.blocks import gated_mlp
from tplocal.core.models.ngrams import ngram_layers
from tplocal.core.models.qwen import experts_and_shared
from tplocal.core.models.qwen_hybrid import describe_hybrid
from tplocal.core.models.sparse_attention import sparse_attention
from tplocal.core.spec.decoder_layer import AnyFFNSpec, DecoderLayerSpec
from tplocal.core.spec.hf_config import HFConfig
from tplocal.core.spec.layer import map_projections
from tplocal.core.spec.model import ModelSpec
from tplocal.core.spec.mtp import MTPSpec
from tplocal.core.spec.ngrams import NGramSpec
from tplocal.core.spec.streams import HyperConnectionSpec
from tplocal.core.spec.weights import LinearSpec, NormSpec, Projection

_FINAL_CONNECTION = "hyper_connection_mixer"
_MOST_STREAMS = 16


def describe_qwen4(config: HFConfig) -> ModelSpec:
    return _describe(config.with_defaults({"indexer_n_heads": 16, "indexer_head_dim": 256}), gated_mlp(config), {})


def describe_qwen4_exp(config: HFConfig) -> ModelSpec:
    return _describe(config, experts_and_shared(config.with_defaults({"norm_topk_prob": True})), ngram_layers(config))


def describe_qwen4_moe(config: HFConfig) -> ModelSpec:
    return describe_qwen4_exp(config.with_defaults({"indexer_n_heads": 4, "indexer_head_dim": 256}))


def _describe(config: HFConfig, ffn: AnyFFNSpec, ngrams: Mapping[int, NGramSpec]) -> ModelSpec:
    gate = config.get("output_gate_type") or "silu"
    if gate not in ("silu", "sigmoid"):
        raise config.invalid("output_gate_type", "silu or sigmoid")
    # Published configs say `full_attention` for what transformers saves as `indexed_attention`.
    if isinstance(kinds := config.get("layer_types"), list):
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
        config = HFConfig({**config.values, "layer_types": kinds})
    model = describe_hybrid(
        config,
        ffn,
        refine_attention=partial(sparse_attention, config),
        delta_net_gate="sigmoid" if gate == "sigmoid" else "silu",
    )
    num_streams = config.count("hc_count", 4, least=2, most=_MOST_STREAMS)
    width, rank = num_streams * model.hidden_size, config.count("hc_lowrank", 320)

    def connection(name: str, num_gates: int) -> tuple[NormSpec, HyperConnectionSpec]:
        def linear(*modules: tuple[str, int, int]) -> LinearSpec:
            kept = (module for module in modules if module[1])
            return LinearSpec(tuple(Projection(f"{name}.{own}", n, k, skip_quantization=True) for own, n, k in kept))

        down = linear(("input_mix_weight_down", rank, width), ("block_inject_weight", num_gates, width))
        norm = replace(model.final_norm, name=f"{name}.hc_norm", size=width)
        return norm, HyperConnectionSpec(down, linear(("input_mix_weight_up", width, rank)))

    mixer_norm, mixer_streams = connection("attn_hyper_connection", num_streams)
    ffn_norm, ffn_streams = connection("mlp_hyper_connection", num_streams)
    final_norm, final_streams = connection(f"model.{_FINAL_CONNECTION}", 0)
    layers = tuple(
        DecoderLayerSpec(
            mixer_norm,
            layer.mixer,
            ffn_norm,
            ffn,
            mixer_streams=mixer_streams,
            ffn_streams=ffn_streams,
            ngrams=ngrams.get(index),
        )
        for index, layer in enumerate(model.layers)
    )
    return replace(model, num_streams=num_streams, layers=layers, final_norm=final_norm, final_streams=final_streams)


def stream_mtp_of(model: ModelSpec) -> MTPSpec:
    """As `mtp_of`. transformers normalises each of the target's streams by itself; vLLM and SGLang, all together."""
    # We follow transformers, as llama.cpp does. The choice can change the acceptance rate, and never an answer.
    hidden, norm = model.hidden_size, model.final_norm
    assert model.final_streams

    def inside_mtp(name: str) -> str:
        return name[name.index(_FINAL_CONNECTION) :]

    return MTPSpec(
        hidden_size=hidden,
        num_streams=model.num_streams,
        layers=model.layers,
        embedding_norm=replace(norm, name="pre_fc_norm_embedding", size=hidden),
        hidden_norm=replace(norm, name="pre_fc_norm_hidden"),
        fc=LinearSpec((Projection("fc_hidden", hidden, hidden),)),
        embedding_fc=LinearSpec((Projection("fc_embedding", hidden, hidden),)),
        final_norm=replace(norm, name=inside_mtp(norm.name)),
        final_streams=map_projections(model.final_streams, lambda each: replace(each, name=inside_mtp(each.name))),
    )
