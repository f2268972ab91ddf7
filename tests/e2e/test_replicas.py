"""Two replicas on real ranks. tests/benchmarks/chaos.py strikes them in more ways."""

import signal

import psutil

import tplocal
from support.processes import alive, eventually
from support.reference import assert_matches_in_float32, random_prompt
from tplocal.app.instance.monitor import Monitor
from tplocal.core.client.session import Session
from tplocal.core.errors import RankError
from tplocal.core.settings import parse_settings

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def test_replicas_match_transformers_and_one_is_lost_and_comes_back(tiny):
    monitor = Monitor("tiny")
    options = {"model": str(tiny()), "gpus": "cpu", "dtype": "float32", "replicas": 2, "restart": 1}
    with Session(parse_settings(options), monitor.record) as session:
        session.start()
        model = tplocal.Model(session)
        assert_matches_in_float32(model, tiny())
        expected = model.complete(random_prompt(20, 7), **GREEDY).wait().tokens

        # Both are held, so that each has one of two requests when the second is killed.
        ranks = [psutil.Process(rank.pid) for rank in monitor.status(None).ranks]
        for rank in ranks:
            rank.send_signal(signal.SIGSTOP)
        client = session.engine_client
        eventually(lambda: not client.healthy)
        answers = [client.complete(random_prompt(20, 7), GREEDY) for _ in range(2)]
        ranks[1].kill()
        ranks[0].send_signal(signal.SIGCONT)
        eventually(lambda: all(each.finish_reason or each.failure for each in answers))
        [failure] = [each.failure for each in answers if each.failure]
        assert isinstance(failure, RankError)
        assert failure.message.startswith("Rank 1 was killed by SIGKILL while serving")
        assert [each.tokens for each in answers if not each.failure] == [expected]

        eventually(lambda: "2 replicas (1 lost) of 1 rank" in monitor.status(None).layout)
        assert model.complete(random_prompt(20, 7), **GREEDY).wait().tokens == expected
        eventually(lambda: "replica-back" in [each.code for each in monitor.status(None).notices])
        status = monitor.status(None)
        assert [(rank.replica, rank.phase) for rank in status.ranks] == [(0, "ready"), (1, "ready")]
        assert (status.state, status.ranks[0].pid, "lost" in status.layout) == ("ready", ranks[0].pid, False)
        answers = [model.complete(random_prompt(20, 7), **GREEDY) for _ in range(2)]
        assert [each.wait().tokens for each in answers] == [expected] * 2
        ranks.append(psutil.Process(status.ranks[1].pid))
    assert not any(map(alive, ranks))
