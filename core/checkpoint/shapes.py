"""Models that are only a config: to plan without the network, and to run with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_TIED = {"tie_word_embeddings": True}
_SMOL = {"model_type": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192} | _TIED
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_QWEN2 = {"model_type": "qwen2", "vocab_size": 152_064, "max_position_embeddings": 32_768}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "mtp_num_hidden_layers": 1,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
}
_QWEN3_5_EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# For each name: the values of `_SIZE_KEYS`, and the rest of its config.
_SHAPES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "SmolLM2-135M": ((30, 576, 1536, 9, 3), _SMOL),
    "SmolLM2-360M": ((32, 960, 2560, 15, 5), _SMOL),
    "Llama-3.1-8B": ((32, 4096, 14_336, 32, 8), _LLAMA),
    # One rank's share at TP 8.
    "Llama-3.1-70B-eighth": ((80, 8192, 3584, 8, 1), _LLAMA | {"vocab_size": 16_032, "head_dim": 128}),
    "Qwen3-1.7B": ((28, 2048, 6144, 16, 8), _QWEN3 | _TIED),
    "Qwen3-4B": ((36, 2560, 9728, 32, 8), _QWEN3 | _TIED),
    "Qwen3-8B": ((36, 4096, 12_288, 32, 8), _QWEN3),
    "Qwen3-14B": ((40, 5120, 17_408, 40, 8), _QWEN3),
    "Qwen3-32B": ((64, 5120, 25_600, 64, 8), _QWEN3),
    "Qwen3-30B-A3B": ((48, 2048, 6144, 32, 4), _QWEN3 | _EXPERTS),
    "Qwen3.5-27B": ((64, 5120, 17_408, 24, 4), _QWEN3_5 | {"linear_num_value_heads": 48}),
    "Qwen3.5-35B-A3B": ((40, 2048, 512, 16, 2), _QWEN3_5 | _QWEN3_5_EXPERTS),
    "Qwen2.5-72B": ((80, 8192, 29_568, 64, 8), _QWEN2),
    # Small, with a head for each of 64 ranks.
    "probe": ((2, 1024, 1024, 64, 16), _LLAMA | _TIED | {"vocab_size": 1024}),
    # Small, with heads of the usual size and widths that no usual number of ranks divides.
    "selftest": ((2, 1024, 2944, 16, 8), _LLAMA | {"vocab_size": 4160, "head_dim": 128}),
}


SHAPE_NAMES = tuple(name for name in _SHAPES if name not in ("probe", "selftest"))


def shape_config(name: str) -> dict[str, Any]:
    sizes, rest = _SHAPES[name]
    return dict(zip(_SIZE_KEYS, sizes, strict=True)) | rest


@contextmanager
def shape_folder(name: str) -> Iterator[Path]:
    """A temporary model folder that holds only the shape's config.json."""
    with tempfile.TemporaryDirectory(prefix="tplocal-") as scratch:
        folder = Path(scratch) / f"{name}-shape"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(shape_config(name)))
        yield folder
