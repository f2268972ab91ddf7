"""From the scheduler in rank 0 to every rank."""

from msgspec import Struct
from msgspec.structs import replace

from tplocal.core.protocol.host_cache import HostTransfer
from tplocal.core.protocol.requests import Measure
from tplocal.core.spec.cache import NO_SNAPSHOT, CacheKind, Snapshot

# A placeholder for the token that the previous step sampled for this slot, which is still on the device.
LAST_SAMPLED = -1


class ScheduledSequence(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence: a prefill chunk, or a decode token with any draft tokens after it."""

    slot: int  # a running sequence's row in the block tables and in the sampler's counts
    start: int  # the position of the first
    token_ids: list[int]
    samples: bool  # it reaches the sequence's end, so a token is sampled after it, and after each draft token
    num_prompt_logprobs: int = 0  # so many of the first tokens need logits too
    draft_token_ids: list[int] = []
    snapshot: Snapshot = NO_SNAPSHOT

    @property
    def is_decode(self) -> bool:
        """So is a verification of draft tokens, and a prefill chunk of one token."""
        return len(self.token_ids) == 1

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + len(self.draft_token_ids)


class CacheUpdate(Struct, frozen=True, array_like=True):
    """What changes in one cache group before the forward pass."""

    new_pages: list[tuple[int, int, int]] = []  # a slot, an index in its block table, and the page
    copies: list[tuple[int, int]] = []  # of recurrent states: from and to, made in this order


class SchedulerOutput(Struct, frozen=True, tag=True):
    """One step. Decodes come first. A sequence with draft tokens is alone in its step."""

    sequences: list[ScheduledSequence]
    cache_updates: dict[CacheKind, CacheUpdate] = {}
    freed_slots: tuple[int, ...] = ()  # since the last step; only the transformers backend has state to drop

    @property
    def draft_token_ids(self) -> list[int]:
        return self.sequences[0].draft_token_ids

    def with_draft_tokens(self, draft_token_ids: list[int]) -> "SchedulerOutput":
        [sequence] = self.sequences
        return replace(self, sequences=[replace(sequence, draft_token_ids=draft_token_ids)])


WorkerCommand = SchedulerOutput | HostTransfer | Measure
