"""The scheduler's bounds on waiting, counted in steps."""

from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.pretend_ranks import NinesRanks, PretendEngine, cache_of
from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.requests import Request
from tplocal.core.protocol.sampling_params import SamplingParams
from tplocal.core.scheduler.fair_share import AGEING_PERIOD, MAX_OVERTAKES

CHUNK = 256
BATCH = 6
pools = st.sampled_from([{}, {"states": 20}, {"window": 128, "window_pages": 150}])
examples = settings(max_examples=20)


class Engine(PretendEngine):
    def __init__(self, overlapped, pages=4000, tokens_per_unit=16, **cache):
        config = SchedulerConfig(
            max_model_len=16_384, max_num_seqs=BATCH, max_num_batched_tokens=CHUNK, cache=cache_of(pages, **cache)
        )
        super().__init__(config, overlapped, NinesRanks(), tokens_per_unit)
        self._ids = count()

    def add(self, prompt_tokens, max_tokens=1, **fields):
        own = next(self._ids)
        self.scheduler.add_request(
            Request(own, [own] * prompt_tokens, SamplingParams(), 0, max_tokens, frozenset(), **fields)
        )
        return own

    def steps_until_answered(self, request_id):
        """Yields each batch."""
        for _ in range(20_000):
            if self.answers[request_id]:
                return
            if batch := self.step():
                yield batch
        pytest.fail("it starves")


def served(batch):
    return {batch.by_slot[each.slot].request.id: each.num_tokens for each in batch.scheduler_output.sequences}


@examples
@given(
    st.lists(st.integers(5000, 9000), min_size=1, max_size=4),
    st.integers(0, 9),
    st.integers(2, 99),
    pools,
    st.booleans(),
)
def test_a_short_request_waits_for_at_most_one_chunk_of_long_prompts(long, delay, short, cache, overlapped):
    engine = Engine(overlapped, **cache)
    for tokens in long:
        engine.add(tokens)
    for _ in range(delay):
        engine.step()
    request_id = engine.add(short)
    steps = [served(engine.step()) for _ in range(2)]
    assert {request_id: short} in steps


@examples
@given(st.lists(st.integers(1000, 4000), min_size=1, max_size=3), st.integers(130, 700), pools, st.booleans())
def test_no_prompt_starves_under_a_flood_of_shorter_ones(long, short, cache, overlapped):
    engine = Engine(overlapped, **cache)
    turns = {engine.add(tokens): [0] for tokens in long}
    for step in range(1, 3000):
        if not engine.scheduler.stats().waiting:
            engine.add(short)
        if batch := engine.step():
            for request_id in served(batch).keys() & turns.keys():
                turns[request_id].append(step)
        if all(engine.answers[request_id] for request_id in turns):
            break
    assert all(engine.answers[request_id] for request_id in turns)
    assert max(later - earlier for own in turns.values() for earlier, later in pairwise(own)) <= BATCH * AGEING_PERIOD


@examples
@given(st.integers(1, 4), st.integers(4, 32), pools, st.booleans())
def test_time_is_shared_between_streams_and_a_prompt_by_cost(num_streams, tokens_per_unit, cache, overlapped):
    def prompt_beside(num_streams):
        engine = Engine(overlapped, tokens_per_unit=tokens_per_unit, **cache)
        streams = [engine.add(10, 5000) for _ in range(num_streams)]
        batches = [engine.step() for _ in range(5)]
        seconds = sum(map(engine.seconds, engine.steps_until_answered(engine.add(12_000))))
        return seconds, [len(engine.answers[each]) / seconds * engine.seconds(batches[-1]) for each in streams]

    seconds, shares = prompt_beside(num_streams)
    assert min(shares) >= 0.25
    assert seconds <= 1.6 * prompt_beside(0)[0]


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_answer_under_a_grammar_gets_every_step(overlapped):
    engine = Engine(overlapped)
    free, constrained = engine.add(10, 500), engine.add(10, 500, grammar_bitmask=b"1")
    engine.add(2000)
    steps = []
    for _ in range(300):
        num_tokens = len(engine.answers[constrained])
        if batch := engine.step():
            steps.append(served(batch))
        if len(engine.answers[constrained]) > num_tokens:
            engine.scheduler.set_grammar_bitmask(constrained, b"1")
    assert len(steps) >= 150
    assert all({free, constrained} <= step.keys() for step in steps)


def test_a_slow_grammar_holds_nobody_up():
    engine = Engine(overlapped=True)
    free, constrained = engine.add(10, 500), engine.add(10, 500, grammar_bitmask=b"1")
    for _ in range(20):
        engine.step()
    assert len(engine.answers[constrained]) == 1
    assert len(engine.answers[free]) >= 18


def test_a_request_without_room_is_overtaken_only_so_often():
    engine = Engine(overlapped=True, pages=101)
    holder = engine.add(800, 200)
    large = engine.add(1400)
    small = [engine.add(20) for _ in range(3 * MAX_OVERTAKES)]
    while len(engine.answers[holder]) < 200:
        engine.step()
    assert sum(bool(engine.answers[each]) for each in small) == MAX_OVERTAKES
    assert len(list(engine.steps_until_answered(large))) < 20


@pytest.mark.parametrize("cache", [{}, {"states": 20}, {"window": 128, "window_pages": 150}], ids=str)
def test_a_cached_prompt_does_not_wait_for_others_that_read_it_again(cache):
    engine = Engine(overlapped=True, **cache)
    opening = [7] * 3000
    engine.reused(opening)
    engine.scheduler.add_request(Request(1, opening, SamplingParams(prompt_logprobs=1), 0, 1, frozenset()))
    engine.step()
    engine.scheduler.add_request(Request(2, [*opening, 8, 8], SamplingParams(), 0, 1, frozenset()))
    assert 2 in served(engine.step())
