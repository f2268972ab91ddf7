"""The batches that an embedding model runs, and their pooling."""

import pytest
import torch

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.requests import TOKEN_BYTES, EmbeddingRequest
from tplocal.core.scheduler.embedding import EmbeddingScheduler
from tplocal.core.spec.cache import CacheConfig
from tplocal.core.worker.pooler import _pool

# Of one row's tokens, which start at position 1.
POOLED = {
    "cls": lambda row: row[0],
    "lasttoken": lambda row: row[-1],
    "max": lambda row: row.amax(0),
    "mean": lambda row: row.mean(0),
    "mean_sqrt_len_tokens": lambda row: row.sum(0) / len(row) ** 0.5,
    "weightedmean": lambda row: sum(w * x for w, x in enumerate(row, 2)) / sum(range(2, len(row) + 2)),
}


@pytest.mark.parametrize("mode", POOLED)
def test_pooling_sees_neither_the_prompt_nor_the_padding(mode):
    hidden = torch.randn(3, 7, 5, generator=torch.Generator().manual_seed(0))
    ends = [7, 2, 4]
    expected = torch.stack([POOLED[mode](row[1:end]) for row, end in zip(hidden, ends, strict=True)])
    hidden[:, 0] = hidden[1, 2:] = hidden[2, 4:] = torch.nan
    torch.testing.assert_close(_pool(mode, hidden, torch.ones(3, dtype=torch.long), torch.tensor(ends)), expected)


def scheduler_with(*requests):
    limits = {"max_model_len": 100, "max_num_seqs": 4, "max_num_batched_tokens": 200}
    scheduler = EmbeddingScheduler(SchedulerConfig(**limits, cache=CacheConfig((), enable_prefix_caching=False)))
    for request_id, lengths in enumerate(requests):
        scheduler.add_request(EmbeddingRequest(request_id, [bytes(TOKEN_BYTES * each) for each in lengths], 1))
    return scheduler


def test_every_input_runs_once_and_padded_batches_keep_to_the_budget():
    requests = [range(1, 101), [100] * 5, [3], *[[7, 50]] * 6]
    batches = list(iter(scheduler_with(*requests).schedule, []))
    ran = sorted((each.request.id, each.index) for batch in batches for each in batch)
    assert ran == [(number, index) for number, lengths in enumerate(requests) for index in range(len(lengths))]
    assert max(len(batch) * max(each.num_tokens for each in batch) for batch in batches) == 200


def test_queries_share_the_next_batch_and_an_aborted_request_runs_no_more():
    scheduler = scheduler_with([100] * 50)
    assert len(scheduler.schedule()) == 2
    for request_id in (1, 2):
        scheduler.add_request(EmbeddingRequest(request_id, [bytes(TOKEN_BYTES * 5)], 1))
    assert [[each.request.id for each in scheduler.schedule()] for _ in range(2)] == [[1, 2], [0, 0]]
    scheduler.abort_request(0)
    assert (scheduler.schedule(), scheduler.stats().running) == ([], 0)
