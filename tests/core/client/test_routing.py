"""Which replica gets a request."""

from collections import Counter
from types import SimpleNamespace

from tplocal.core.client.routing import Router

SYSTEM = list(range(8000))


def send(router, prompt, *, ends, candidates=(0, 1, 2)):
    ticket = router.choose(candidates, prompt, len(prompt))
    router.submitted(ticket, SimpleNamespace(tokens=[1], finish_reason="stop" if ends else None, failure=None))
    return ticket.replica


def test_a_burst_with_one_system_prompt_is_spread_evenly():
    router = Router([100_000] * 3)
    send(router, SYSTEM, ends=True)
    chosen = Counter(send(router, SYSTEM + [user] * 40, ends=False) for user in range(12))
    assert chosen == {0: 4, 1: 4, 2: 4}


def test_conversations_under_one_system_prompt_spread_out_and_stay():
    router = Router([100_000] * 3)
    homes = [send(router, SYSTEM + [user] * 40, ends=True) for user in range(12)]
    assert set(homes) == {0, 1, 2}
    for turn in range(2, 9):
        assert [send(router, SYSTEM + [user] * 40 * turn, ends=True) for user in range(12)] == homes


def test_a_long_history_outweighs_some_work_and_a_short_one_does_not():
    router = Router([100_000] * 3)
    for prompt in (SYSTEM, [7] * 64):
        send(router, prompt, ends=True, candidates=[1])
    for user in range(3):
        send(router, [user], ends=False, candidates=[1])
    assert send(router, [*SYSTEM, 1], ends=True) == 1
    assert send(router, [7] * 80, ends=True) != 1


def test_what_has_left_a_cache_draws_nothing():
    router = Router([1024] * 3)
    assert send(router, [1] * 512, ends=True) == send(router, [1] * 600, ends=True) == 0
    send(router, [2] * 1024, ends=True, candidates=[0])
    assert send(router, [1] * 700, ends=True) == 1
