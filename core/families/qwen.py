"""Qwen2 adds biases to Llama's QKV product; Qwen3 drops them and normalises each head instead."""

from tplocal.core.families.config import Config
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.llama import llama_like, read_windows


def describe_qwen2(config: Config) -> ModelDescription:
    return llama_like(config, context=_context(config), qkv_bias=True, windows=_windows(config))


def describe_qwen3(config: Config) -> ModelDescription:
    bias = config.flag("attention_bias")
    return llama_like(
        config,
        context=_context(config),
        qkv_bias=bias,
        out_bias=bias,
        head_norms=True,
        default_head_dim=128,
        windows=_windows(config),
    )


def _context(config: Config) -> int:
    return config.count("max_position_embeddings", 32_768)


def _windows(config: Config) -> list[int | None]:
    # Published configs state a window that they do not use.
    return read_windows(
        config, enabled=config.flag("use_sliding_window"), first_sliding=config.count("max_window_layers", 28, least=0)
    )
