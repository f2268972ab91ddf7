"""Tiny random checkpoints, saved by transformers, with sizes that divide by nothing."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 331
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('No tools here.') }}{% endif %}"
    "<|start|>{{ message.role }}: {{ message.content }}<|end|>{% endfor %}<|start|>assistant: "
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 203,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
TINY = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3 | _TRAINED},
    "mistral": {"sliding_window": 21, "head_dim": 20, "num_attention_heads": 8, "num_key_value_heads": 4},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 33,
        "max_window_layers": 1,
        "num_key_value_heads": 1,
    },
    "qwen3": {
        "head_dim": 32,
        "num_attention_heads": 10,
        "num_key_value_heads": 5,
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | _TRAINED,
    },
}


def tiny_config(family, **changes):
    settings = json.loads(json.dumps(_COMMON | TINY[family] | changes))
    return transformers.AutoConfig.for_model(family, **settings)


def save_tiny(folder, family, *, dtype=torch.bfloat16, shard_size="1GB", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(mean=0.0 if name.endswith("bias") else 1.0, std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    return folder


def save_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE}))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
