"""Mistral is Llama with an optional sliding window, and Mixtral is Mistral with experts."""

from tplocal.core.families.blocks import attention, gated_mlp, read_head_dim, read_windows
from tplocal.core.families.config import Config
from tplocal.core.families.description import ChannelMixer, ModelDescription
from tplocal.core.families.llama import llama_like
from tplocal.core.families.mixture import mixture
from tplocal.core.families.rope import read_rope


def describe_mistral(config: Config) -> ModelDescription:
    return _describe(config, gated_mlp(config), theta=10_000.0, window=4096, eps=1e-6)


def describe_mixtral(config: Config) -> ModelDescription:
    expert = gated_mlp(
        config, prefix="block_sparse_moe.experts.{}.", up=("w1", "w3"), down="w2", width="expert_channels"
    )
    experts = mixture(config, "block_sparse_moe.gate", expert, renormalise=True)
    return _describe(config, experts, theta=1_000_000.0, window=None, eps=1e-5)


def _describe(config: Config, mixer: ChannelMixer, *, theta: float, window: int | None, eps: float) -> ModelDescription:
    """The keywords are the defaults for what a config leaves out."""
    context, head_dim = config.count("max_position_embeddings", 131_072), read_head_dim(config)
    token_mixer = attention(config, head_dim, read_rope(config, head_dim, context, theta))
    return llama_like(
        config, context, token_mixer, mixer, read_windows(config, range(config.layer_count()), window), eps
    )
