"""A tiny random Gemma 4 assistant for a tiny Gemma 4, saved by transformers, and transformers' drafts from it."""

import inspect
import json
from copy import deepcopy

import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from support.checkpoints import random_weight
from support.reference import load_reference

_NARROW = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
}


def assistant_config(target_config, text_changes=None, **changes):
    text = target_config["text_config"]
    return {
        "model_type": target_config["model_type"] + "_assistant",
        "backbone_hidden_size": text["hidden_size"],
        "text_config": text | _NARROW | (text_changes or {}),
    } | changes


def save_tiny_assistant(folder, target_folder, text_changes=None, **changes):
    """`target_folder` has `save_tiny`'s "gemma4", "gemma4-experts" or "gemma4_unified"."""
    torch.manual_seed(1)
    config = assistant_config(json.loads((target_folder / "config.json").read_text()), text_changes, **changes)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**deepcopy(config)))
    for key, tensor in model.state_dict().items():
        tensor.copy_(torch.randperm(len(tensor)) if key.endswith("ordering") else random_weight(key, tensor.shape))
        if key.endswith("q_norm.weight"):  # Gemma does not scale its scores, and every key is to matter
            tensor *= len(tensor) ** -0.5
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class AssistantOracle:
    def __init__(self, folder, target_folder):
        self.assistant = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._target = load_reference(target_folder)

    @torch.no_grad()
    def draft_logits(self, tokens, num_drafts):
        """[num_drafts, vocabulary] after `tokens`, of which the target has read all but the last."""
        read = self._target(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        self.assistant.generation_config.num_assistant_tokens = num_drafts
        # Older releases of transformers ask for these as well.
        accepted = inspect.signature(SinglePositionMultiTokenCandidateGenerator).parameters
        inputs = {"input_ids": torch.tensor([tokens]), "model_kwargs": {}}
        generator = SinglePositionMultiTokenCandidateGenerator(
            **{name: value for name, value in inputs.items() if name in accepted},
            assistant_model=self.assistant,
            target_model_input_embeddings=self._target.get_input_embeddings(),
            generation_config=transformers.GenerationConfig(max_length=4096),
        )
        _, logits = generator.get_candidates(torch.tensor([tokens]), {}, read, False, len(tokens) - 2)
        return logits[0]
