"""Batch the inputs of embedding requests. Requests take turns, so a query never waits for a whole library's index."""

from collections import OrderedDict
from dataclasses import dataclass

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.reports import SchedulerStats
from tplocal.core.protocol.requests import TOKEN_BYTES, EmbeddingRequest

# A row may be padded by a quarter of the batch's width, and by so many tokens more.
_FREE_PADDING = 8


@dataclass(frozen=True)
class ScheduledInput:
    request: EmbeddingRequest
    index: int

    @property
    def num_tokens(self) -> int:
        return len(self.request.inputs[self.index]) // TOKEN_BYTES


class EmbeddingScheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        # By request, in the order of their turns. Each one's longest input is last.
        self._waiting: OrderedDict[int, list[ScheduledInput]] = OrderedDict()
        self._last_served = -1  # no request has this id

    def add_request(self, request: EmbeddingRequest) -> None:
        inputs = [ScheduledInput(request, index) for index in range(len(request.inputs))]
        self._waiting[request.id] = sorted(inputs, key=lambda each: each.num_tokens)

    def abort_request(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)

    def schedule(self) -> list[ScheduledInput]:
        """The longest input of the request whose turn it is, and then those of any request that need little padding."""
        if not self._waiting:
            return []
        if self._last_served in self._waiting:  # only now, so that it also follows those that came during its batch
            self._waiting.move_to_end(self._last_served)
        self._last_served, first_inputs = next(iter(self._waiting.items()))
        width = first_inputs[-1].num_tokens
        shortest = width - width // 4 - _FREE_PADDING
        max_rows = self._config.max_num_batched_tokens // width
        batch: list[ScheduledInput] = []
        for request_id, inputs in list(self._waiting.items())[: self._config.max_num_seqs]:
            while inputs and len(batch) < max_rows and shortest <= inputs[-1].num_tokens <= width:
                batch.append(inputs.pop())
            if not inputs:
                del self._waiting[request_id]
        return batch

    def stats(self) -> SchedulerStats:
        running = min(len(self._waiting), self._config.max_num_seqs)
        return SchedulerStats(running, len(self._waiting) - running, held_pages=0, total_pages=0, preemptions=0)
