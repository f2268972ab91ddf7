"""Draft tokens change how many steps an answer takes, and nothing else."""

from collections import Counter

import pytest
import torch

import tplocal
from support.checkpoints import save_tiny
from support.drafted_launches import start_drafted
from support.machines import card, machine
from support.reference import FLOAT32_TOLERANCE, load_reference, logprobs_of, random_prompt, reference_logprobs, start
from support.shapes import SHAPES, write_config
from support.shards import ThreadedModel, cpu_plan
from tplocal.core.bench.workloads import Workload, run_bench
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.errors import InputError
from tplocal.core.plan.planner import make_plan
from tplocal.core.scheduler.spec_decode import Drafting, DraftPolicy
from tplocal.core.settings import parse_settings

ON_GPU = pytest.mark.gpu


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize(
    ("family", "tp"),
    [
        *(("llama", 3), ("opt", 1), ("baichuan", 1), ("gemma4", 2), ("gpt_oss", 1), ("qwen3_5_moe", 2)),
        *(pytest.param(family, 2, marks=pytest.mark.thorough) for family in ("mistral3", "muse_glimmer")),
    ],
)
def test_right_and_wrong_drafts_leave_the_logits_alone(tiny, monkeypatch, family, tp, device):
    prompt, plan = random_prompt(41, 0), cpu_plan(tiny(family), tp=tp, speculate="off")
    text = prompt + start(ThreadedModel(plan, device), prompt, 0, tokens=45).wait().tokens

    def choose(self, sequences, limits, longest):
        [sequence] = sequences
        places = range(len(sequence.token_ids), len(sequence.token_ids) + 4)
        if places.stop < len(text):
            return Drafting(4, False, [[(text[place] + (place % 7 == 0)) % 256 for place in places]])
        return None

    monkeypatch.setattr(DraftPolicy, "choose", choose)
    model, reference = ThreadedModel(cpu_plan(tiny(family), tp=tp), device), load_reference(tiny(family))
    # The second resumes from a page and a state that were made of drafts.
    for known, cached in ((41, 0), (84, 80)):
        answer = start(model, text[:known], 0, tokens=len(text) - known).wait()
        assert (answer.tokens, answer.cached_tokens) == (text[known:], cached)
        expected = reference_logprobs(reference, text[:known], answer.tokens)
        torch.testing.assert_close(logprobs_of(answer), expected, atol=FLOAT32_TOLERANCE, rtol=0)
    assert 0 < model.scheduler.stats().accepted < model.scheduler.stats().drafted


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3_5", "cpu", 1),
        pytest.param(("gemma3", "cpu", 1), marks=pytest.mark.thorough),
        pytest.param(("qwen3_5", "0", 1), marks=ON_GPU),
        pytest.param(("gemma3", "0", 2), marks=ON_GPU),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def drafted(request, tiny, tmp_path_factory):
    """Real ranks, whose draft model is the large one with noise in its weights."""
    from safetensors.torch import load_file, save_file

    family, gpus, tp = request.param
    draft = save_tiny(tmp_path_factory.mktemp("draft"), family)
    weights, noise = load_file(path := draft / "model.safetensors"), torch.Generator().manual_seed(0)
    save_file(
        {name: each * (1 + torch.randn(each.shape, generator=noise) / 50) for name, each in weights.items()}, path
    )
    options = {"gpus": gpus, "tp": tp, "share_gpu": gpus != "cpu", "dtype": "float32", "max_batch": 4}
    with pytest.MonkeyPatch.context() as patch:
        # Tiny steps on two threads are slow while another test has one of the cores.
        patch.setattr("tplocal.core.launch.spawn.rank_threads", lambda plan, rank: 1)
        model = tplocal.launch(tiny(family), draft=str(draft), **options)
    with model:
        yield model._session.engine_client, tiny(family)


def answer(engine_client, prompt, drafts, **options):
    return start_drafted(engine_client, prompt, drafts, **options).wait()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.9, "top_p": 0.9, "seed": 1},
        {"temperature": 0.5, "top_k": 4, "seed": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
    ],
)
def test_a_draft_model_changes_no_token(drafted, options):
    (engine_client, _), prompt = drafted, random_prompt(30, len(options))
    plain, before = answer(engine_client, prompt, 0, max_tokens=50, **options), engine_client.stats
    assert answer(engine_client, prompt, 4, max_tokens=50, **options).tokens == plain.tokens
    assert 5 < engine_client.stats.accepted - before.accepted < engine_client.stats.drafted - before.drafted


@pytest.mark.thorough
def test_a_draft_model_that_agrees_stays_in_step_through_a_long_answer(tiny):
    with tplocal.launch(tiny("qwen3_5"), draft=str(tiny("qwen3_5")), gpus="cpu", tp=2) as model:
        engine_client, prompt = model._session.engine_client, random_prompt(30, 0)
        for _ in range(2):
            prompt += answer(engine_client, prompt, 4, max_tokens=41, temperature=1, seed=5).tokens
        assert engine_client.stats.accepted == engine_client.stats.drafted == 64
        result = run_bench(engine_client, Workload(prompt_tokens=4, output_tokens=21, runs=1, guesses=4))
        assert result.step_seconds == pytest.approx(5 / result.tokens_per_second)


@pytest.mark.thorough
def test_sampling_keeps_its_distribution(drafted):
    """Pearson's test on the 16 answers of 4 tokens that top-k 2 allows. The second step verifies 2 drafts.

    Drafts are drawn without the top-k, so only a family with peaked logits has enough of them accepted.
    """
    (engine_client, folder), prompt, count = drafted, random_prompt(5, 9), 200
    reference, chances = load_reference(folder), {(): 1.0}
    for _ in range(4):
        earlier, chances = chances, {}
        for tokens, chance in earlier.items():
            best = reference_logprobs(reference, prompt, [*tokens, 0])[-1].topk(2)
            shares = zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True)
            chances |= {(*tokens, token): chance * share for token, share in shares}
    before = engine_client.stats
    options = {"temperature": 1, "top_k": 2, "max_tokens": 4}
    seen = Counter(tuple(answer(engine_client, prompt, 2, seed=seed, **options).tokens) for seed in range(count))
    assert count / 2 < engine_client.stats.accepted - before.accepted < engine_client.stats.drafted - before.drafted
    assert seen.keys() <= chances.keys()
    # 37.7 is exceeded once in 1,000 with 15 degrees of freedom.
    assert sum((seen[tokens] - count * chance) ** 2 / (count * chance) for tokens, chance in chances.items()) < 37.7


@pytest.fixture
def plan(tmp_path):
    def planned(name, draft=None, cards=("A100", "A100"), **options):
        large, small = (each and str(write_config(tmp_path / each, SHAPES[each])) for each in (name, draft))
        settings = parse_settings({"context": 2048, "cache": 8192, "draft": small, **options})
        return make_plan(resolve(large, settings.used_draft), machine(*cards), settings)

    return planned


def test_a_draft_model_is_planned_on_the_first_rank(plan):
    alone = plan("Llama-3.2-1B", tp=1).parallel.ranks[0].memory
    halves, drafted = (plan("Llama-3.1-8B", draft, split="1,1").parallel.ranks for draft in (None, "Llama-3.2-1B"))
    assert drafted[0].memory.weights == halves[0].memory.weights + alone.weights
    assert drafted[0].memory.cache == halves[0].memory.cache + alone.cache
    assert (drafted[1].memory.weights, drafted[1].memory.cache) == (halves[1].memory.weights, halves[1].memory.cache)


@pytest.mark.parametrize(
    ("draft", "speculate", "codes"),
    [("Llama-3.2-1B", "on", []), ("Llama-3.1-8B", "on", ["slow-draft"]), ("Llama-3.2-1B", "off", ["draft-unused"])],
)
def test_a_draft_model_that_will_not_help_is_pointed_out(plan, draft, speculate, codes):
    problems = plan("Llama-3.1-8B", draft, speculate=speculate, tp=1).problems
    assert [problem.code for problem in problems if "draft" in problem.code] == codes


@pytest.mark.parametrize(("used_mib", "code"), [(2000, "context-reduced"), (6000, "does-not-fit")])
def test_when_memory_is_short_speculation_is_the_first_thing_to_give_up(plan, used_mib, code):
    cards = [card(0, "3090", used_mib=used_mib)]
    short = plan("Llama-3.1-8B", "Llama-3.2-1B", cards, context=32_768, cache=32_768, offload="off")
    assert [dict(problem.fix) for problem in short.problems if problem.code == code] == [{"speculate": "off"}]


def test_a_draft_model_with_other_tokens_or_none_at_all_is_refused(plan, tiny, tmp_path):
    with pytest.raises(InputError, match="vocabulary of 49,152, not 128,256"):
        plan("Llama-3.1-8B", "SmolLM2-135M")
    with pytest.raises(InputError, match=r"The draft model .*absent cannot be used"):
        resolve(str(tiny()), str(tmp_path / "absent"))


def test_a_real_model_copies_in_few_steps_and_still_stops_in_the_middle_of_its_drafts(two_ranks):
    engine_client, line = (
        two_ranks.engine_client,
        "The keeper climbed ninety steps, wiped the salt from the glass and sat down.\n",
    )
    prompt, before = engine_client.codec.encode(line * 3), engine_client.stats
    plain, speculated = (
        answer(engine_client, prompt, drafts, temperature=0, stop=["glass"], logprobs=1) for drafts in (0, None)
    )
    assert speculated.text == plain.text == line.partition("glass")[0]
    assert speculated.tokens == plain.tokens
    assert [each.logprob for each in speculated.choices] == pytest.approx(
        [each.logprob for each in plain.choices], abs=1e-4
    )
    assert engine_client.stats.accepted > before.accepted
