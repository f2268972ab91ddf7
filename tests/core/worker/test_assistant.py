"""Gemma 4's assistant, against transformers' model of it and the loop that transformers drafts with."""

from collections import defaultdict
from functools import cache
from itertools import pairwise

import pytest
import torch

from support.assistant import AssistantOracle, assistant_config, save_tiny_assistant
from support.checkpoints import save_tiny, tiny_config
from support.quantised import rounded_to_int4
from support.reference import FLOAT32_TOLERANCE, random_prompt
from support.shards import ThreadedModel, cheap_drafter_plan, cpu_plan
from tplocal.core.errors import InputError
from tplocal.core.launch.spawn import worker_config_of
from tplocal.core.models.drafters import describe_drafter
from tplocal.core.models.registry import describe
from tplocal.core.spec.hf_config import HFConfig
from tplocal.core.spec.quant import QuantWeight
from tplocal.core.worker.spec_decode.assistant import AssistantDrafter

NUM_DRAFTS = 3
_CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 21, "centroid_intermediate_top_k": 4}
# The target's family and changes, then the assistant's changes to its text config and to its own.
PAIRS = {
    # As E2B's: the target's last layers share a cache themselves, and the assistant has fewer heads.
    "centroids": (
        "gemma4",
        {"vocab_size": 336, "vocab_size_per_layer_input": 336},
        {"num_attention_heads": 2},
        _CENTROIDS,
    ),
    "unified": ("gemma4_unified", {}, {}, {}),
    "untied": ("gemma4-experts", {}, {}, {"tie_word_embeddings": False}),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @cache
    def folders(name):
        family, target_changes, text_changes, changes = PAIRS[name]
        target = save_tiny(tmp_path_factory.mktemp(family), family, **target_changes)
        return save_tiny_assistant(tmp_path_factory.mktemp(name), target, text_changes, **changes), target

    return folders


def rounded_oracle(folder, target, plan):
    """The matrices that are quantised on load are rounded in the oracle too."""
    oracle = AssistantOracle(folder, target)
    model = worker_config_of(plan, 0, -1, []).model
    quantized = [
        (prefix + part.name).removeprefix("draft.")
        for prefix, weight in model.drafter_weights(model.unsharded())
        for part in weight.parts
        if isinstance(weight, QuantWeight)
    ]
    assert model.drafter.lm_head.projections[0].name in quantized
    for name in quantized:
        weight = oracle.assistant.get_submodule(name).weight
        weight.data = rounded_to_int4(weight.data)
    return oracle


def accept_some(monkeypatch, answer):
    """Random drafts are never right, so between none and all of a round's are replaced by the right ones."""
    propose = AssistantDrafter.propose

    def with_right_drafts(drafter, batch):
        drafts = propose(drafter, batch)
        for row, position in enumerate(batch.positions[0].tolist()):
            right = answer[position + 1 :][: position // 2 % (NUM_DRAFTS + 1)]
            drafts[row, : len(right)] = drafts.new_tensor(right)
        return drafts

    monkeypatch.setattr(AssistantDrafter, "propose", with_right_drafts)


def assert_drafts_match(model, oracle, tokens):
    """Returns the positions that the rounds began at."""
    rounds = defaultdict(list)
    for position, _, logits in model.draft_logits:
        rounds[position].append(logits)
    model.draft_logits.clear()
    for position, rows in rounds.items():
        expected = oracle.draft_logits(tokens[: position + 1], len(rows))
        if oracle.assistant.config.use_ordered_embeddings:  # transformers gives the tokens that are out a low logit
            expected = expected.masked_fill(expected == expected.amin(1, keepdim=True), -torch.inf)
        torch.testing.assert_close(torch.stack(rows), expected, atol=FLOAT32_TOLERANCE, rtol=0)
    assert max(map(len, rounds.values())) == NUM_DRAFTS
    return list(rounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp", "device"),
    [
        ("unified", 1, "cpu"),
        ("centroids", 3, "cpu"),
        pytest.param("untied", 3, "cpu", marks=pytest.mark.thorough),
        pytest.param("centroids", 1, "cuda", marks=pytest.mark.gpu),
        pytest.param("unified", 3, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_drafts_match_after_acceptances_rejections_and_a_prefix_hit(pair, monkeypatch, name, tp, device):
    folder, target = pair(name)
    plan = cheap_drafter_plan(target, draft=str(folder), tp=tp)
    oracle = rounded_oracle(folder, target, plan)
    model = ThreadedModel(plan, device)
    # The answer crosses the end of the first window, which has 37 tokens.
    prompt = random_prompt(33, 0)
    tokens = prompt + ThreadedModel(cpu_plan(target, speculate="off"), device).complete(prompt, 24).wait().tokens
    accept_some(monkeypatch, tokens)

    assert model.complete(prompt, 20, fixed_num_draft_tokens=NUM_DRAFTS).wait().tokens == tokens[33:53]
    positions = assert_drafts_match(model, oracle, tokens)
    advances = {later - earlier for earlier, later in pairwise(positions)}
    assert {1, NUM_DRAFTS + 1} <= advances

    resumed = model.complete(tokens[:49], 8, fixed_num_draft_tokens=NUM_DRAFTS).wait()
    assert (resumed.cached_tokens, resumed.tokens) == (48, tokens[49:])
    assert_drafts_match(model, oracle, tokens)


@pytest.mark.slow
def test_sequences_draft_together(pair):
    """Three are padded to a round of four."""
    folder, target = pair("unified")
    oracle = AssistantOracle(folder, target)
    model = ThreadedModel(cpu_plan(target, draft=str(folder)))
    prompts = [random_prompt(length, length) for length in (1, 20, 45)]
    answers = [model.complete(prompt, 4, fixed_num_draft_tokens=2) for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = prompt + answer.wait().tokens
        rows = [logits for position, _, logits in model.draft_logits if position == len(prompt)]
        expected = oracle.draft_logits(tokens[: len(prompt) + 1], 2)
        torch.testing.assert_close(torch.stack(rows), expected, atol=FLOAT32_TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("family", "text_changes", "changes", "words"),
    [
        ("gemma3", {}, {}, "family gemma3"),
        ("gemma4", {}, {"backbone_hidden_size": 5376}, "hidden size is 5,376, but this one's is 72"),
        ("gemma4", {"vocab_size": 400}, {}, "vocabulary size is 400"),
        ("gemma4", {"num_key_value_heads": 3}, {}, "number of sliding KV heads is 3"),
        ("gemma4", {"global_head_dim": 32}, {}, "size of global heads is 32"),
    ],
)
def test_an_assistant_for_another_model_is_refused(family, text_changes, changes, words):
    config = assistant_config(tiny_config("gemma4"), text_changes, **changes)
    with pytest.raises(InputError, match=words) as refusal:
        describe_drafter(HFConfig(config), describe(tiny_config(family)))
    assert refusal.value.code == "bad-draft"


@pytest.mark.parametrize("changes", [{"text_config": None}, _CENTROIDS, {"backbone_hidden_size": "wide"}])
def test_a_damaged_config_is_named(changes):
    config = assistant_config(tiny_config("gemma4"), **changes)
    with pytest.raises(InputError) as refusal:
        describe_drafter(HFConfig(config), describe(tiny_config("gemma4")))
    assert refusal.value.code == "bad-config"
