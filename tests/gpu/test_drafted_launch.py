"""Rounds as users get them: 16 bits, CUDA graphs, a drafter in 4 bits and a reduced head. Ranks share card 0."""

import pytest
import torch

import tplocal
from support.drafted_launches import save_drafted, start_drafted
from support.reference import load_reference, random_prompt, reference_logprobs

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 65_536}


def assert_rounds_match_in_16_bits(engine_client, folder):
    """On the likeliest tokens, our distance from float32 may be at most 1.5 times that of transformers in bfloat16."""
    exact, rounded = load_reference(folder), load_reference(folder, torch.bfloat16)
    prompts = [random_prompt(length, length) for length in (9, 30, 75)]
    started = [start_drafted(engine_client, each, 4, temperature=0, max_tokens=30, logprobs=256) for each in prompts]
    ours, theirs = [], []
    for prompt, answer in zip(prompts, started, strict=True):
        token_ids = torch.tensor([list(row) for row in answer.wait().logprobs])
        expected = reference_logprobs(exact, prompt, answer.tokens).gather(1, token_ids)
        ours.append(torch.tensor([list(row.values()) for row in answer.logprobs]) - expected)
        theirs.append(reference_logprobs(rounded, prompt, answer.tokens).gather(1, token_ids) - expected)
    assert torch.cat(ours).norm() <= 1.5 * torch.cat(theirs).norm()


@pytest.mark.parametrize(("kind", "tp"), [("mtp", 1), ("mtp", 2), ("dflash2", 1), ("dspark", 1), ("assistant", 1)])
def test_rounds_replay_graphs_and_compile_nothing(tmp_path, monkeypatch, kind, tp):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    folder, options = save_drafted(tmp_path, kind, **WIDE)
    (folder / "tokenizer.json").unlink()  # which would leave most of the vocabulary unused
    options |= {"gpus": "0", "tp": tp, "share_gpu": True, "dtype": "bfloat16", "max_batch": 8}
    samplings = [{"temperature": 0}, {"temperature": 3, "top_p": 0.9}, {"top_k": 20, "presence_penalty": 1}]
    with tplocal.launch(folder, **options) as model:
        engine_client = model._session.engine_client
        assert engine_client.plan.parallel.scheduler_config.draft_vocab or kind == "assistant"
        compiled = {*cache.rglob("*.cubin"), *cache.glob("tplocal/kernels-*/*")}
        for streams, drafts in ((1, 1), (1, 7), (2, 4), (3, 4), (7, 2), (3, None)):
            started = [
                start_drafted(engine_client, random_prompt(20 + index, streams), drafts, max_tokens=16, **sampling)
                for index, sampling in enumerate((samplings * 3)[:streams])
            ]
            assert all(len(each.wait().tokens) == 16 for each in started)
        assert {*cache.rglob("*.cubin"), *cache.glob("tplocal/kernels-*/*")} == compiled
        assert engine_client.stats.drafted > 100
        assert engine_client.stats.accepted > 0 or kind != "mtp"
        assert engine_client.stats.cuda_graph_replays > 30
        assert_rounds_match_in_16_bits(engine_client, folder)
