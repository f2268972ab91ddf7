"""Tiny random sentence-transformers checkpoints, and their vectors as transformers and plain torch give them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from support.checkpoints import VOCABULARY, save_byte_tokenizer

HIDDEN = 24
MAX_TOKENS = 48
START, END = 256, 257


def save_embedder(folder, *, dense=0, settings=None):
    """BERT with mean pooling, a Dense module of that width if any, and Normalize. A token is a byte."""
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=64, initializer_range=0.3, **sizes)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special_tokens = [("<|start|>", START), ("<|end|>", END)]
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A <|end|>", special_tokens=special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))

    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    files = {
        "modules.json": [module(kind, path) for kind, path in paths.items() if dense or kind != "Dense"],
        "tokenizer_config.json": {},
        "sentence_bert_config.json": {"max_seq_length": MAX_TOKENS, "do_lower_case": True},
        "config_sentence_transformers.json": settings or {},
        "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": True},
    }
    if dense:
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        files["2_Dense/config.json"] = {"in_features": HIDDEN, "out_features": dense, "bias": True} | activation
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    if dense:
        weights = {"linear.weight": torch.randn(dense, HIDDEN) * 0.2, "linear.bias": torch.randn(dense)}
        save_file(weights, folder / "2_Dense" / "model.safetensors")
    return folder


def module(kind, path=""):
    return {"path": path, "type": kind if "." in kind else f"sentence_transformers.models.{kind}"}


class Reference:
    """One input at a time, so without padding."""

    def __init__(self, folder):
        self._model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        path = folder / "2_Dense" / "model.safetensors"
        self._dense = load_file(path) if path.exists() else None

    def tokens(self, text, limit=MAX_TOKENS):
        self._tokenizer.enable_truncation(limit)
        return self._tokenizer.encode(text.lower()).ids

    @torch.no_grad()
    def vector(self, tokens, unpooled=0):
        vector = self._model(torch.tensor([tokens])).last_hidden_state[0, unpooled:].mean(0)
        if self._dense:
            vector = torch.tanh(self._dense["linear.weight"] @ vector + self._dense["linear.bias"])
        return vector / vector.norm()
