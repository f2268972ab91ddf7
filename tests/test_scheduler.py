"""The scheduler alone, against a model of the ranks whose next token is a hash of all it finds in the cache."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tplocal.core.messages import LAST_SAMPLED, Choice, Submit
from tplocal.core.plan.capacity import Capacity
from tplocal.core.sampling import Sampling
from tplocal.core.scheduling.pages import PADDING_PAGE, PAGE_TOKENS
from tplocal.core.scheduling.scheduler import Scheduler

STOP = 0
CONTEXT = 96


def next_token(history):
    return hash(tuple(history)) % 41


def expected_answer(request):
    answer = []
    while len(answer) < request.max_tokens and STOP not in answer:
        answer.append(next_token(request.prompt + answer))
    return answer


class PretendRanks:
    def __init__(self):
        self.cache, self.tables, self.last_sampled = {}, {}, {}

    def _place(self, slot, position):
        page = self.tables[slot, position // PAGE_TOKENS]
        assert page != PADDING_PAGE
        return page, position % PAGE_TOKENS

    def run(self, step):
        for piece in step.pieces:
            self.tables |= {(piece.slot, i): page for i, page in enumerate(piece.new_pages, piece.first_new_page)}
            for position, token in enumerate(piece.tokens, piece.start):
                stored = self.last_sampled[piece.slot] if token == LAST_SAMPLED else token
                self.cache[self._place(piece.slot, position)] = stored
        choices = []
        for piece in step.pieces:
            if piece.samples:
                positions = range(piece.start + len(piece.tokens))
                self.last_sampled[piece.slot] = next_token([self.cache[self._place(piece.slot, p)] for p in positions])
                choices.append(Choice(self.last_sampled[piece.slot]))
        return choices


def submit(request_id, prompt, max_tokens):
    return Submit(request_id, prompt, Sampling(), 0, min(max_tokens, CONTEXT - len(prompt)), frozenset([STOP]))


@st.composite
def workloads(draw):
    """Requests that often share a prefix, each with the turn of its arrival and perhaps of its cancel."""
    return [
        (
            submit(
                index,
                [1] * draw(st.sampled_from([0, 16, 33, 48])) + [draw(st.integers(1, 3))] * draw(st.integers(1, 30)),
                draw(st.integers(1, 70)),
            ),
            draw(st.integers(0, 30)),
            draw(st.none() | st.integers(0, 40)),
        )
        for index in range(draw(st.integers(1, 12)))
    ]


@settings(max_examples=300)
@given(workloads(), st.integers(7, 14), st.integers(1, 5), st.integers(5, 40), st.booleans())
def test_every_request_gets_its_own_answer_and_no_page_leaks(workload, pages, max_batch, chunk, overlapped):
    scheduler = Scheduler(Capacity(context=CONTEXT, pages=pages, max_batch=max_batch, chunk_tokens=chunk))
    ranks, answers, previous = PretendRanks(), {request.id: [] for request, _, _ in workload}, None
    for turn in range(3000):
        for request, arrival, lifetime in workload:
            if turn == arrival:
                scheduler.add(request)
            if lifetime is not None and turn == arrival + lifetime:
                scheduler.cancel(request.id)
        scheduled = scheduler.schedule()
        if scheduled:
            lengths = [len(piece.tokens) for piece in scheduled.step.pieces]
            assert sum(lengths) <= chunk
            assert lengths == sorted(lengths, key=lambda length: length > 1)
        queued = scheduled and (scheduled, ranks.run(scheduled.step))
        finished, previous = (previous, queued) if overlapped else (queued, None)
        for output in scheduler.record(*finished) if finished else []:
            answers[output.id].append(output.choice.token)
        if turn > 30 and scheduler.idle and not previous:
            break

    assert scheduler.idle
    assert scheduler.load().held_pages == 0
    for request, _, lifetime in workload:
        expected = expected_answer(request)
        assert answers[request.id] == (expected if lifetime is None else expected[: len(answers[request.id])])


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler = Scheduler(Capacity(context=CONTEXT, pages=20, max_batch=4, chunk_tokens=16))
    scheduler.add(submit(0, [5], 50))
    scheduler.record(scheduler.schedule(), [Choice(7)])
    scheduler.add(submit(1, [2] * 40, 5))
    steps = [scheduler.schedule().step for _ in range(3)]
    assert [[len(piece.tokens) for piece in step.pieces] for step in steps] == [[1, 4]] * 3


def test_a_repeated_prompt_runs_only_its_last_page():
    scheduler = Scheduler(Capacity(context=CONTEXT, pages=20, max_batch=4, chunk_tokens=96))
    for request_id, start in enumerate([0, 48]):
        scheduler.add(submit(request_id, list(range(64)), 1))
        scheduled = scheduler.schedule()
        assert scheduled.step.pieces[0].start == start
        assert scheduler.record(scheduled, [Choice(7)])[0].reused_tokens == start
