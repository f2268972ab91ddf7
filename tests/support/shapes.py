"""The dimensions of published models, and checkpoints of any size written without torch."""

import itertools
import json
import math

import numpy

from tplocal.core.checkpoint.matching import expected_tensors
from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.models.registry import describe


def _shape(family, layers, hidden, channels, heads, kv_heads, vocabulary, context, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": channels,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **more,
    }


def _built_in(name, without=None):
    return {key: value for key, value in shape_config(name).items() if key != without} | {"torch_dtype": "bfloat16"}


SHAPES = {
    "SmolLM2-135M": _built_in("SmolLM2-135M"),
    "Llama-3.2-1B": _shape("llama", 16, 2048, 8192, 32, 8, 128_256, 131_072, tie_word_embeddings=True),
    "Llama-3.1-8B": _built_in("Llama-3.1-8B"),
    "Llama-3.1-70B": _shape("llama", 80, 8192, 28_672, 64, 8, 128_256, 131_072),
    "Llama-2-70B": _shape("llama", 80, 8192, 28_672, 64, 8, 32_000, 4096),
    "Mistral-7B": _shape("mistral", 32, 4096, 14_336, 32, 8, 32_000, 32_768),
    "Qwen2.5-7B": _shape("qwen2", 28, 3584, 18_944, 28, 4, 152_064, 32_768),
    "opt-13b": _shape("opt", 40, 5120, 20_480, 40, 40, 50_272, 2048, ffn_dim=20_480, torch_dtype="float16"),
    "Baichuan2-13B": _shape("baichuan", 40, 5120, 13_696, 40, 40, 125_696, None, model_max_length=4096),
    "Qwen2-57B-A14B": _shape(
        "qwen2_moe",
        28,
        3584,
        18_944,
        28,
        4,
        151_936,
        32_768,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=2560,
        shared_expert_intermediate_size=20_480,
    ),
    "Qwen3-30B-A3B": _built_in("Qwen3-30B-A3B"),
    "Qwen3.5-27B": shape_config("Qwen3.5-27B"),
    "gemma-3-27b": _shape("gemma3_text", 62, 5376, 21_504, 32, 16, 262_208, 131_072, head_dim=128, sliding_window=1024),
    "gpt-oss-20b": _shape(
        "gpt_oss", 24, 2880, 2880, 64, 8, 201_088, 131_072, num_local_experts=32, num_experts_per_tok=4
    )
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "Qwen3-8B": _built_in("Qwen3-8B", without="head_dim"),
    "Qwen3-32B": _built_in("Qwen3-32B", without="head_dim"),
}


QWEN3_NEXT_80B = _shape("qwen3_next", 48, 2048, 5120, 16, 2, 151_936, 262_144, head_dim=256) | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, vocabulary):
    """Nonsense of a real tokenizer's size: as many tokens, and twice as many merges."""
    letters = [chr(0x4E00 + index) for index in range(60)]
    words = ["".join(word) for length in (1, 2, 3) for word in itertools.product(letters, repeat=length)][:vocabulary]
    merges = [[word[:cut], word[cut:]] for word in words for cut in range(1, len(word))]
    model = {"type": "BPE", "vocab": {word: index for index, word in enumerate(words)}, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}, ensure_ascii=False))


def write_checkpoint(folder, config, *, sparse=False):
    """bfloat16 weights in one file. They repeat a block of noise, which is quick at any size, or are a hole."""
    write_config(folder, config)
    header, size = {}, 0
    for name, ([shape], _) in expected_tensors(describe(config)).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
        size = header[name]["data_offsets"][1]
    noise = numpy.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(numpy.float32)
    block = (noise.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)
        for start in () if sparse else range(0, size, len(block)):
            file.write(block[: size - start])
    return folder
