"""Compare a launched model with transformers."""

import importlib
import json
import random
from functools import cache, partial

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.baichuan import PlainBaichuan
from support.ties import error_with_ties_settled

NEW_TOKENS = 12
FLOAT32_TOLERANCE = 2e-4


def load_reference(folder, dtype=torch.float32):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    if family == "baichuan":
        return PlainBaichuan(folder, dtype)
    if family.startswith("qwen4"):
        _let_the_earliest_block_win_ties(family.removesuffix("_text"))
    is_causal = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager").eval()


@cache
def _let_the_earliest_block_win_ties(family):
    """As ours does. By default, transformers' indexer leaves them to `torch.topk`, which promises no order."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)


def vocabulary_of(reference):
    return getattr(reference.config, "text_config", reference.config).vocab_size


def random_prompt(length, seed):
    numbers = random.Random(seed)
    return [numbers.randrange(256) for _ in range(length)]


def start(model, prompt, vocabulary, tokens=NEW_TOKENS):
    return model.complete(prompt, temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=vocabulary)


def logprobs_of(generation):
    """[generated tokens, vocabulary]"""
    return torch.tensor([[row[token] for token in range(len(row))] for row in generation.wait().logprobs])


@torch.no_grad()
def reference_logprobs(reference, prompt, generated):
    logits = reference(torch.tensor([prompt + generated[:-1]], device=reference.device)).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


def exercise(model, vocabulary, long_prompt):
    """Prompts and their generations: alone, batched with one that needs several chunks, and after prefix hits."""
    alone = random_prompt(37, 0)
    runs = [(alone, start(model, alone, vocabulary).wait())]
    follow_up = alone + runs[0][1].tokens + random_prompt(9, 1)
    runs.append((follow_up, start(model, follow_up, vocabulary, 2).wait()))
    assert runs[-1][1].cached_tokens == 48
    batched = [random_prompt(length, length) for length in (1, 16, long_prompt, 50, 2)]
    runs += [(prompt, start(model, prompt, vocabulary, 5)) for prompt in batched]
    for _, generation in runs:
        generation.wait()
    # As when a template drops the reasoning, and the tags that opened it.
    reworded = batched[2][:-3] + random_prompt(20, 2)
    runs.append((reworded, start(model, reworded, vocabulary, 2).wait()))
    assert runs[-1][1].cached_tokens > long_prompt - 32
    return runs


def assert_matches_in_float32(model, folder, long_prompt=600):
    reference = load_reference(folder)
    for prompt, generation in exercise(model, vocabulary_of(reference), long_prompt):
        expected = reference_logprobs(reference, prompt, generation.tokens)
        torch.testing.assert_close(logprobs_of(generation), expected, atol=FLOAT32_TOLERANCE, rtol=0)
        assert generation.tokens == expected.argmax(-1).tolist()


def assert_matches_under_pressure(model, folder):
    """For a model with room for little more than one of these, so that they pre-empt each other."""
    reference, prompts = load_reference(folder), [random_prompt(44 + seed, seed) for seed in range(3)]
    generations = [start(model, prompt, vocabulary_of(reference), tokens=22) for prompt in prompts]
    for prompt, generation in zip(prompts, generations, strict=True):
        actual = logprobs_of(generation)
        expected = reference_logprobs(reference, prompt, generation.tokens)
        torch.testing.assert_close(actual, expected, atol=FLOAT32_TOLERANCE, rtol=0)


def assert_matches_in_16_bits(model, folder, dtype, long_prompt=600, device="cpu"):
    exact, rounded = load_reference(folder).to(device), load_reference(folder, dtype).to(device)
    ours, theirs = [], []
    for prompt, generation in exercise(model, vocabulary_of(exact), long_prompt):
        exact_pass = partial(reference_logprobs, exact, prompt, generation.tokens)
        ours.append(error_with_ties_settled(logprobs_of(generation), exact_pass, len(prompt) - 1))
        theirs.append(reference_logprobs(rounded, prompt, generation.tokens) - exact_pass())
    assert_as_accurate(torch.cat(ours), torch.cat(theirs))


def assert_as_accurate(ours, theirs):
    """Our errors against float32, [tokens, vocabulary], may be at most 1.5 times transformers' in the same dtype."""
    our_errors, their_errors = (errors.square().mean(1) for errors in (ours, theirs))  # [tokens]
    # A few tokens at which transformers took another expert can swell its mean. The median ignores them.
    for average in (torch.mean, torch.median):
        our_error, their_error = (float(average(errors).sqrt()) for errors in (our_errors, their_errors))
        print(f"RMS error of the {average.__name__} token: ours {our_error:.4f}, transformers' {their_error:.4f}")
        assert our_error <= 1.5 * their_error
