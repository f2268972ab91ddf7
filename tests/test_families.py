"""Every family against transformers, on real CPU ranks."""

from itertools import product

import pytest
import torch

import tplocal
from support.checkpoints import TINY, VOCABULARY
from support.reference import (
    FLOAT32_TOLERANCE,
    assert_matches_in_16_bits,
    assert_matches_in_float32,
    load_reference,
    logprobs_of,
    random_prompt,
    reference_logprobs,
    start,
)
from tplocal.core.families.registry import FAMILIES


def test_every_family_has_a_tiny_checkpoint():
    assert TINY.keys() >= FAMILIES.keys()


# Five ranks deal out the first four families as they do their relatives, so those stop at three.
@pytest.mark.parametrize(("family", "tp"), [*product(TINY, [1, 2, 3]), *product(list(TINY)[4:], [5])])
def test_logits_match_transformers(tiny, family, tp):
    with tplocal.launch(tiny(family), gpus="cpu", tp=tp) as model:
        assert_matches_in_float32(model, tiny(family))


def test_bfloat16_with_a_manual_split(tiny):
    with tplocal.launch(tiny("qwen3"), gpus="cpu", split="3,1", dtype="bfloat16") as model:
        assert_matches_in_16_bits(model, tiny("qwen3"), torch.bfloat16)


@pytest.mark.parametrize("gpus", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_preemption_changes_nothing(tiny, gpus):
    prompts = [random_prompt(20 + seed, seed) for seed in range(5)]
    sampled = {"temperature": 1.0, "seed": 7, "frequency_penalty": 0.8, "repetition_penalty": 1.3, "max_tokens": 80}
    with tplocal.launch(tiny(), gpus=gpus, dtype="float32", context=128, cache=160) as model:
        alone = model.complete(prompts[0][::-1], ignore_eos=True, **sampled).wait()
        generations = [start(model, prompt, VOCABULARY, tokens=80) for prompt in prompts]
        crowded = model.complete(prompts[0][::-1], ignore_eos=True, **sampled)
        reference = load_reference(tiny())
        for prompt, generation in zip(prompts, generations, strict=True):
            actual = logprobs_of(generation)
            expected = reference_logprobs(reference, prompt, generation.tokens)
            torch.testing.assert_close(actual, expected, atol=FLOAT32_TOLERANCE, rtol=0)
        assert crowded.wait().tokens == alone.tokens
        assert model._session.requests.load.preemptions > 0
