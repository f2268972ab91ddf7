"""Mistral: Llama with an optional sliding window."""

from tplocal.core.families.config import Config
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.llama import llama_like, read_windows


def describe_mistral(config: Config) -> ModelDescription:
    context = config.count("max_position_embeddings", 131_072)
    return llama_like(config, context=context, windows=read_windows(config))
