"""Record what the speculators library's DFlash2 and DSpark draft, since it needs an older transformers than the tests.

    pip install --target /tmp/speculators speculators==0.9.0
    PYTHONPATH=/tmp/speculators:tests python -m support.record_speculators

For each case it keeps the config and the shapes that the library saves, and a greedy answer of the target with the
logits of every block along it. Weights follow from their names, and so need no file.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from speculators import DFlash2DraftModel, DSparkDraftModel

from support.dflash import RECORDS, TINY_LAYERS, named_weight, save_recorded_target, vocabulary_maps
from support.reference import load_reference, random_prompt

PROMPT_TOKENS = 28
NUM_BLOCKS = 13
# It trains with a window that starts from the newest token for the whole block, and is served with one for each row.
# The two agree while the text fits in the window.
LAYERS = TINY_LAYERS | {"sliding_window": 80}
CASES = {
    "dflash2": (DFlash2DraftModel, {"block_size": 8, "conv_group_size": 8, "selector_rank": 12}),
    "dspark-pruned": (DSparkDraftModel, {"block_size": 7, "markov_rank": 12, "draft_vocab_size": 64}),
    "dspark-masks": (DSparkDraftModel, {"block_size": 4, "markov_rank": 12, "sample_from_anchor": False}),
}


def build(model_class, options, target, target_folder):
    vocab_size = target.config.vocab_size
    layers = transformers.AutoConfig.for_model(**LAYERS, hidden_size=target.config.hidden_size, vocab_size=vocab_size)
    options = {"draft_vocab_size": vocab_size} | options
    return model_class.from_training_args(
        layers,
        verifier_name_or_path=str(target_folder),
        target_layer_ids=[1, 2],
        mask_token_id=250,
        draft_attn_impl="eager",
        **vocabulary_maps(options["draft_vocab_size"], vocab_size),
        **options,
    ).eval()


def saved_layout(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text())
        shapes = {name: list(each.shape) for name, each in load_file(Path(folder, "model.safetensors")).items()}
    config["speculators_config"]["verifier"]["name_or_path"] = "tiny/qwen3"
    return {"config": config, "shapes": shapes}


def drafted(model, target, tokens):
    """[blocks, draft tokens, ...]. Each position is corrected for the likeliest token of the one before."""
    input_ids = torch.tensor([tokens + [0] * model.block_size])
    states = target(input_ids, output_hidden_states=True).hidden_states
    taps = torch.cat([states[index] for index in model.target_layer_ids], dim=2)
    is_anchor = torch.zeros_like(input_ids)
    is_anchor[:, PROMPT_TOKENS : PROMPT_TOKENS + NUM_BLOCKS] = 1
    outputs = model._backbone_forward(
        taps, input_ids, is_anchor, states[-1], torch.zeros_like(input_ids), max_anchors=NUM_BLOCKS
    )
    first = 0 if model.config.sample_from_anchor else 1
    hidden_states, logits = (each.view(NUM_BLOCKS, model.block_size, -1)[:, first:] for each in outputs[:2])
    previous = input_ids[is_anchor.bool()]
    scores, candidates = [], []
    for hidden, unary in zip(hidden_states.unbind(1), logits.unbind(1), strict=True):
        if isinstance(model, DFlash2DraftModel):
            columns, score = model.candidate_selector.select(unary, hidden, previous)
            previous = columns.gather(1, score.argmax(1, keepdim=True))[:, 0]
            candidates.append(columns.short())
        else:
            bias = model.markov_head.block_bias(prev_token_ids=previous[:, None], hidden_states=hidden[:, None])
            score = unary + bias[:, 0]
            previous = score.argmax(1)
            previous += model.d2t[previous] if model.use_draft_vocab else 0
        scores.append(score)
    record = {"tokens": torch.tensor(tokens), "logits": torch.stack(scores, dim=1)}
    return record | ({"columns": torch.stack(candidates, dim=1)} if candidates else {})


@torch.no_grad()
def main(target_folder):
    target = load_reference(save_recorded_target(target_folder))
    tokens = random_prompt(PROMPT_TOKENS, 0)
    for _ in range(NUM_BLOCKS + 1):
        tokens.append(int(target(torch.tensor([tokens])).logits[0, -1].argmax()))
    for name, (model_class, options) in CASES.items():
        model = build(model_class, options, target, target_folder)
        layout = saved_layout(model)
        for key, parameter in model.named_parameters():
            if key in layout["shapes"]:
                parameter.copy_(named_weight(key, parameter.shape))
        (RECORDS / f"{name}.json").write_text(json.dumps(layout) + "\n")
        save_file(drafted(model, target, tokens), RECORDS / f"{name}.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
