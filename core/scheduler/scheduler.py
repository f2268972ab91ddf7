"""Continuous batching with chunked prefill, prefix caching, and preemption by recomputation. It handles no tensors.

`schedule` may run before the previous step's tokens are known (async scheduling). That is safe because ranks run
steps in order: a page or slot freed now can only be reused by a later step. A step that verifies draft tokens is the
exception: they follow from the latest token, and the step after them from how many were accepted.
"""

from collections import deque
from dataclasses import dataclass

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.reports import RequestOutput, SampledToken, SchedulerStats
from tplocal.core.protocol.requests import Request
from tplocal.core.protocol.steps import LAST_SAMPLED, ScheduledSequence, SchedulerOutput
from tplocal.core.scheduler.kv_cache_manager import TEMPLATE_TAIL_TOKENS, KVCacheManager
from tplocal.core.scheduler.sequence import Sequence
from tplocal.core.scheduler.spec_decode import SpecDecodeState
from tplocal.core.spec.cache import PAGE_TOKENS

# Beside decodes, prefill gets the token budget divided by this, so that their tokens keep flowing.
_MIXED_BUDGET_DIVISOR = 4


@dataclass(frozen=True)
class ScheduledBatch:
    """A step, with what only rank 0 needs to know about it."""

    scheduler_output: SchedulerOutput
    sampling_seqs: list[Sequence]  # those that sample, in the step's order
    grammar_bitmasks: list[bytes | None]  # for each of those
    by_slot: dict[int, Sequence]
    admitted: list[Sequence]  # these took a new slot
    num_draft_tokens: int  # the cache has room for so many after the step's only token; a proposer makes them


class Scheduler:
    def __init__(self, scheduler_config: SchedulerConfig) -> None:
        self._config = scheduler_config
        self._kv_cache = KVCacheManager(scheduler_config.cache)
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._free_slots = list(reversed(range(scheduler_config.max_num_seqs)))
        self._freed_slots: set[int] = set()  # since the last step
        self._verifying = False
        self._num_preemptions = 0
        self._num_drafted = 0
        self._num_accepted = 0

    def stats(self) -> SchedulerStats:
        held_pages, total_pages = self._kv_cache.usage()
        return SchedulerStats(
            running=len(self._running),
            waiting=len(self._waiting),
            held_pages=held_pages,
            total_pages=total_pages,
            preemptions=self._num_preemptions,
            drafted=self._num_drafted,
            accepted=self._num_accepted,
        )

    def add_request(self, request: Request) -> None:
        """The prompt and `max_tokens` must fit the context, and so the cache: the oldest always finishes."""
        sequence = Sequence(request, SpecDecodeState(self._config, request))
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)

    def abort_request(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._finish(sequence)

    def set_grammar_bitmask(self, request_id: int, bitmask: bytes | None) -> None:
        if sequence := self._sequences.get(request_id):
            sequence.grammar_bitmask = bitmask
            if bitmask is None:
                sequence.constrained_from = None

    def awaits_grammar(self, request_id: int) -> bool:
        return request_id in self._sequences and self._sequences[request_id].awaits_grammar

    def schedule(self) -> ScheduledBatch | None:
        """None if there is nothing to do, or nothing until the step in flight has been recorded."""
        num_draft_tokens = self._num_draft_tokens()
        if self._verifying or (num_draft_tokens and self._running[0].num_in_flight):
            return None
        budget = self._config.max_num_batched_tokens
        scheduled: list[ScheduledSequence] = []
        admitted: list[Sequence] = []
        earlier_preemptions = self._num_preemptions

        # Only the newest running sequence can be far from its prompt's end, so going from the
        # oldest serves every decode before any of the budget goes to a prefill.
        index = 0
        while budget:
            if index == len(self._running):
                if self._num_preemptions > earlier_preemptions or not self._admit_next():
                    break
                admitted.append(self._running[-1])
            sequence = self._running[index]
            index += 1
            if sequence.num_output_tokens >= sequence.request.max_tokens or sequence.awaits_grammar:
                continue
            if not self._make_room_or_preempt(sequence):
                break
            if _is_prefill_beside_decodes(sequence, scheduled):
                budget = min(budget, max(1, self._config.max_num_batched_tokens // _MIXED_BUDGET_DIVISOR))
            if num_draft_tokens and not self._kv_cache.make_room(sequence, num_draft_tokens):
                num_draft_tokens = 0
            scheduled.append(self._schedule_tokens(sequence, budget, num_draft_tokens))
            budget -= scheduled[-1].num_tokens
            if _is_far_from_prompt_end(sequence):
                break

        return self._batch(scheduled, admitted, num_draft_tokens) if scheduled else None

    def record(
        self, batch: ScheduledBatch, sampled: list[SampledToken], draft_token_ids: list[int]
    ) -> list[RequestOutput]:
        """`sampled` has a token for each of `batch.sampling_seqs`, and one more for each draft token."""
        if draft_token_ids:
            self._verifying = False
            return self._append(batch.sampling_seqs[0], sampled, draft_token_ids)
        pairs = zip(batch.sampling_seqs, sampled, strict=True)
        return [output for sequence, token in pairs for output in self._append(sequence, [token], [])]

    def _num_draft_tokens(self) -> int:
        """Only a lone sequence speculates: several already share each reading of the weights."""
        if len(self._running) != 1 or self._waiting:
            return 0
        [sequence] = self._running
        if sequence.num_uncomputed_tokens != 1 or not sequence.num_output_tokens:
            return 0
        # The launcher says what a grammar allows only once it has the token before, so drafts stop short of that.
        return sequence.spec_decode.num_draft_tokens(sequence.token_ids, sequence.num_unconstrained_tokens)

    def _admit_next(self) -> bool:
        if not self._waiting or not self._free_slots:
            return False
        sequence = self._waiting[0]
        if (
            sequence.num_in_flight
            or sequence.awaits_grammar
            or not self._kv_cache.admit(sequence, self._free_slots[-1])
        ):
            return False
        self._free_slots.pop()
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        self._running.append(self._waiting.popleft())
        return True

    def _make_room_or_preempt(self, sequence: Sequence) -> bool:
        """Preempt from the newest on until its next token has a page. False if it was preempted itself."""
        while not self._kv_cache.make_room(sequence):
            newest = self._running[-1]
            self._free(newest)
            self._waiting.appendleft(newest)
            self._num_preemptions += 1
            if newest is sequence:
                return False
        return True

    def _schedule_tokens(self, sequence: Sequence, budget: int, num_draft_tokens: int) -> ScheduledSequence:
        start = sequence.num_computed_tokens
        limit = min(budget, self._kv_cache.max_new_tokens(sequence))
        # Under async scheduling, a decode's token has been sampled but not yet read back.
        token_ids = sequence.token_ids[start : start + limit] or [LAST_SAMPLED]
        self._kv_cache.allocate(sequence, len(token_ids), num_draft_tokens)
        samples = sequence.num_uncomputed_tokens == 0
        if samples:
            sequence.num_in_flight += 1
        missing = sequence.missing_prompt_logprobs
        num_prompt_logprobs = max(0, min(len(token_ids), missing.stop - start)) if missing else 0
        return ScheduledSequence(sequence.slot, start, token_ids, samples, num_prompt_logprobs)

    def _batch(
        self, scheduled: list[ScheduledSequence], admitted: list[Sequence], num_draft_tokens: int
    ) -> ScheduledBatch:
        scheduled.sort(key=lambda each: not each.is_decode)
        step = SchedulerOutput(scheduled, self._kv_cache.take_updates(), tuple(self._freed_slots))
        self._freed_slots.clear()
        self._verifying = num_draft_tokens > 0
        by_slot = {sequence.slot: sequence for sequence in self._running}
        sampling_seqs = [by_slot[each.slot] for each in scheduled if each.samples]
        bitmasks = [sequence.grammar_bitmask for sequence in sampling_seqs]
        for sequence in sampling_seqs:
            sequence.grammar_bitmask = None
        return ScheduledBatch(step, sampling_seqs, bitmasks, by_slot, admitted, num_draft_tokens)

    def _append(
        self, sequence: Sequence, sampled: list[SampledToken], draft_token_ids: list[int]
    ) -> list[RequestOutput]:
        """Verification by exact match, in place of rejection sampling.

        The sampler's noise is keyed by position, so each token is the one that a plain step would have sampled,
        provided that the draft tokens before it were. The first that differs from its draft is the last one kept.
        """
        if sequence.finished:
            return []
        sequence.num_in_flight -= 1
        request = sequence.request
        outputs = []
        for token, draft_token_id in zip(sampled, [*draft_token_ids, None], strict=True):
            prompt_logprobs = sequence.prompt_logprobs if len(sequence.token_ids) == len(request.prompt) else None
            finish = sequence.append(token.token)
            outputs.append(RequestOutput(request.id, token, finish, sequence.num_cached_tokens or 0, prompt_logprobs))
            if finish or token.token != draft_token_id:
                break
        if draft_token_ids:
            num_accepted = len(outputs) - 1
            self._kv_cache.accept(sequence, num_accepted)
            sequence.spec_decode.acceptance.record(len(draft_token_ids), num_accepted)
            self._num_drafted += len(draft_token_ids)
            self._num_accepted += num_accepted
            outputs[0].num_drafted = len(draft_token_ids)
            outputs[0].num_accepted = num_accepted
        if outputs[-1].finish:
            self._finish(sequence)
        if outputs[-1].finish == "error":
            self._kv_cache.evict_computed(sequence)
        return outputs

    def _free(self, sequence: Sequence) -> None:
        self._kv_cache.free(sequence)
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._freed_slots.add(sequence.slot)
        sequence.slot = -1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._sequences[sequence.request.id]
        if sequence.slot >= 0:
            self._free(sequence)
        else:
            self._waiting.remove(sequence)


def _is_prefill_beside_decodes(sequence: Sequence, scheduled: list[ScheduledSequence]) -> bool:
    return bool(scheduled) and scheduled[0].is_decode and sequence.num_uncomputed_tokens > 1


def _is_far_from_prompt_end(sequence: Sequence) -> bool:
    """Nothing is admitted behind it, even where its chunk ended early at a resume point and left some budget."""
    return sequence.num_uncomputed_tokens > TEMPLATE_TAIL_TOKENS + PAGE_TOKENS
