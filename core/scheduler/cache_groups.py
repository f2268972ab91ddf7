"""A manager for each kind of cache group: full attention, sliding windows and recurrent states.

A `point` is a number of whole pages, after which a sequence could resume from the prefix cache.
"""

from tplocal.core.protocol.steps import CacheUpdate
from tplocal.core.scheduler.page_pool import Retention
from tplocal.core.scheduler.prefix_cache import PrefixCache
from tplocal.core.scheduler.sequence import Sequence
from tplocal.core.spec.cache import (
    CHECKPOINT_PAGES,
    PAGE_TOKENS,
    TRAILING_PAGES,
    CacheGroup,
    CacheKind,
    Snapshot,
    max_window_pages,
)
from tplocal.core.units import ceil_div, round_up


class CacheGroupManager:
    """It keeps the block tables, and collects their changes for the next step."""

    def __init__(self, group: CacheGroup) -> None:
        self.group = group
        self.cache = PrefixCache(group.num_pages)
        self.pool = self.cache.pool
        self._block_tables: dict[int, dict[int, int]] = {}  # by slot: from an index to its page, in order
        # By slot and index. A slot may change hands before a step goes out, and then only the last entry counts.
        self._new_pages: dict[int, dict[int, int]] = {}

    def take_update(self) -> CacheUpdate | None:
        """Once a step's tokens are all allocated."""
        if not (self._new_pages or self.cache.copies):
            return None
        new_pages = [(slot, index, page) for slot, pages in self._new_pages.items() for index, page in pages.items()]
        self._new_pages = {}
        return CacheUpdate(new_pages, self.cache.take_copies())

    def longest_cache_hit(self, sequence: Sequence, max_point: int) -> int:
        """The latest point, up to `max_point`, from which this group can resume."""
        raise NotImplementedError

    def touch(self, sequence: Sequence, point: int) -> None:
        """Count what a resumption at that point needs as just used."""

    def supersede(self, sequence: Sequence, point: int) -> None:
        """It resumes there, so what its earlier turns left in the host cache is the first to go, unless touched."""
        self.cache.host.demote(sequence.page_hashes(range(point)))

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        return True

    def admit(self, sequence: Sequence, point: int) -> None:
        raise NotImplementedError

    def make_room(self, sequence: Sequence, num_draft_tokens: int) -> bool:
        """For its next token, and for so many after it. False if that needs another sequence's pages."""
        return True

    def max_new_tokens(self, sequence: Sequence) -> int:
        """The most that its next chunk may have."""
        return sequence.num_tokens

    def allocate(self, sequence: Sequence, num_new_tokens: int) -> None:
        """Just before so many tokens are scheduled, draft tokens included."""

    def snapshot_within(self, sequence: Sequence, num_new_tokens: int) -> Snapshot | None:
        """One for the forward pass to take in that chunk."""
        return None

    def pause(self, sequence: Sequence) -> None:
        """Between two chunks of a prefill, which may lie far apart."""

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        """Just before so many draft tokens count as computed."""

    def publish(self, sequence: Sequence, index: int) -> None:
        """That page is full: enter it in the prefix cache."""
        self.pool.publish(self._block_tables[sequence.slot][index], sequence.page_hash(index))

    def write_through(self, sequence: Sequence, indices: range) -> None:
        """A prefill has just published those pages."""

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self._block_tables.pop(sequence.slot).values())

    def _write_through(self, sequence: Sequence, indices: range | list[int]) -> None:
        """Tails first, since a tail is useless without its head."""
        page_hashes = sequence.page_hashes(range(max(indices, default=-1) + 1))
        self.cache.write_through((index, page_hashes[index]) for index in reversed(indices))

    def _assign(self, sequence: Sequence, index: int, page: int) -> None:
        self._block_tables.setdefault(sequence.slot, {})[index] = page
        self._new_pages.setdefault(sequence.slot, {})[index] = page

    def _cached_pages(self, sequence: Sequence, indices: range) -> dict[int, int]:
        pages = self.pool.lookup_all(sequence.page_hashes(indices))
        return {index: page for index, page in zip(indices, pages, strict=True) if page is not None}

    def _acquire(self, sequence: Sequence, indices: range) -> None:
        """Those on the device are held first, so that no load from the host evicts one."""
        cached = self._cached_pages(sequence, indices)
        self.pool.acquire(cached.values())
        if len(cached) < len(indices):
            cached = {index: cached.get(index) or self._load(sequence.page_hash(index)) for index in indices}
        self._block_tables[sequence.slot] = cached
        self._new_pages[sequence.slot] = dict(cached)

    def _load(self, page_hash: bytes) -> int:
        page = self.cache.load(page_hash)
        self.pool.publish(page, page_hash)
        return page


class FullAttentionManager(CacheGroupManager):
    """Pages for the whole prompt are allocated on admission, so that a prefill is never abandoned for want of them."""

    def longest_cache_hit(self, sequence: Sequence, max_point: int) -> int:
        page_hashes = sequence.page_hashes(range(max_point))
        pages = self.pool.lookup_all(page_hashes)
        misses = (index for index, page in enumerate(pages) if not page and page_hashes[index] not in self.cache)
        return next(misses, max_point)

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        cached = self._cached_pages(sequence, range(point)).values()
        return self.pool.can_take(ceil_div(sequence.num_tokens, PAGE_TOKENS) - len(cached), cached)

    def supersede(self, sequence: Sequence, point: int) -> None:
        """Every page is still needed."""

    def admit(self, sequence: Sequence, point: int) -> None:
        self._acquire(sequence, range(point))
        for index in range(point, ceil_div(sequence.num_tokens, PAGE_TOKENS)):
            self._assign(sequence, index, self.cache.allocate())

    def make_room(self, sequence: Sequence, num_draft_tokens: int) -> bool:
        # A draft is shorter than a page, so one more is enough.
        num_pages = len(self._block_tables[sequence.slot])
        if sequence.num_tokens + num_draft_tokens > num_pages * PAGE_TOKENS:
            if not self.pool.num_available:
                return False
            self._assign(sequence, num_pages, self.cache.allocate())
        return True

    def write_through(self, sequence: Sequence, indices: range) -> None:
        self._write_through(sequence, indices)

    def free(self, sequence: Sequence) -> None:
        self._write_through(sequence, range(sequence.num_published_pages))
        super().free(sequence)


class SlidingWindowManager(CacheGroupManager):
    """A sequence holds only the pages that its next tokens can see."""

    def __init__(self, group: CacheGroup) -> None:
        super().__init__(group)
        self._reserved: dict[int, int] = {}  # by slot: the pages that it will hold at its prompt's end

    def longest_cache_hit(self, sequence: Sequence, max_point: int) -> int:
        def can_resume(point: int) -> bool:
            return all(sequence.page_hash(index) in self.cache for index in reversed(self._visible_from(point)))

        return next(filter(can_resume, range(max_point, 0, -1)), 0)

    def touch(self, sequence: Sequence, point: int) -> None:
        for index in self._visible_from(point):
            self.cache.touch(sequence.page_hash(index))

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        """There must be room for a whole window, so that a sequence is not admitted only to be preempted."""
        cached = self._cached_pages(sequence, self._visible_from(point)).values()
        promised = sum(max(0, pages - len(self._block_tables[slot])) for slot, pages in self._reserved.items())
        return self.pool.can_take(promised + self._num_needed(sequence, point) - len(cached), cached)

    def admit(self, sequence: Sequence, point: int) -> None:
        self._reserved[sequence.slot] = self._num_needed(sequence, point)
        self._acquire(sequence, self._visible_from(point))

    def make_room(self, sequence: Sequence, num_draft_tokens: int) -> bool:
        self._slide(sequence)
        return self.max_new_tokens(sequence) > num_draft_tokens

    def max_new_tokens(self, sequence: Sequence) -> int:
        return (self._next_index(sequence) + self.pool.num_available) * PAGE_TOKENS - sequence.num_computed_tokens

    def allocate(self, sequence: Sequence, num_new_tokens: int) -> None:
        num_pages = ceil_div(sequence.num_computed_tokens + num_new_tokens, PAGE_TOKENS)
        for index in range(self._next_index(sequence), num_pages):
            self._assign(sequence, index, self.cache.allocate())

    def pause(self, sequence: Sequence) -> None:
        self._slide(sequence)

    def write_through(self, sequence: Sequence, indices: range) -> None:
        self._write_through(sequence, [index for index in indices if self._retention(sequence, index) != "expendable"])

    def free(self, sequence: Sequence) -> None:
        self._slide(sequence)
        table = self._block_tables[sequence.slot]
        self._write_through(sequence, [index for index in table if index < sequence.num_published_pages])
        del self._reserved[sequence.slot]
        super().free(sequence)

    def _num_needed(self, sequence: Sequence, point: int) -> int:
        num_pages = ceil_div(sequence.num_tokens, PAGE_TOKENS) - self._visible_from(point).start
        return min(num_pages, max_window_pages(self.group.window))

    def _retention(self, sequence: Sequence, index: int) -> Retention:
        if any(index in self._visible_from(point) for point in sequence.resume_points):
            return "usual"
        return "checkpoint" if index in self._visible_from(round_up(index + 1, CHECKPOINT_PAGES)) else "expendable"

    def _slide(self, sequence: Sequence) -> None:
        """Pages that have left the window stay in the prefix cache, but only those before a resume point for long."""
        table = self._block_tables[sequence.slot]
        first_kept = self._oldest_visible(sequence.num_computed_tokens) - TRAILING_PAGES
        for index in range(next(iter(table), 0), first_kept):
            if (page := table.pop(index, None)) is not None:
                retention = self._retention(sequence, index)
                self.pool.release([page], retention)
                if retention != "expendable" and index < sequence.num_published_pages:
                    self._write_through(sequence, [index])

    def _next_index(self, sequence: Sequence) -> int:
        """Rejected draft tokens may have left the table a page ahead."""
        index = ceil_div(sequence.num_computed_tokens, PAGE_TOKENS)
        return index + 1 if index in self._block_tables[sequence.slot] else index

    def _oldest_visible(self, position: int) -> int:
        return max(0, position + 1 - self.group.window) // PAGE_TOKENS

    def _visible_from(self, point: int) -> range:
        return range(self._oldest_visible(point * PAGE_TOKENS), point)


class RecurrentStateManager(CacheGroupManager):
    """Every token overwrites a sequence's state, so a prefix can be resumed only from a snapshot of it.

    A snapshot is an evictable page, under the hash of the last page of tokens that it has seen. The pool has a page
    for each slot, so a sequence that gets a slot gets a state. The kernels start position 0 from zeros.
    """

    def __init__(self, group: CacheGroup) -> None:
        super().__init__(group)
        self._in_step: list[tuple[int, Retention]] = []  # snapshots that the step being scheduled writes

    def take_update(self) -> CacheUpdate | None:
        # They were held until now, so that no two chunks of the step got the same page.
        for page, retention in self._in_step:
            self.pool.release([page], retention)
        self._in_step = []
        return super().take_update()

    def longest_cache_hit(self, sequence: Sequence, max_point: int) -> int:
        hits = (point for point in range(max_point, 0, -1) if sequence.page_hash(point - 1) in self.cache)
        return next(hits, 0)

    def touch(self, sequence: Sequence, point: int) -> None:
        if point:
            self.cache.touch(sequence.page_hash(point - 1))

    def admit(self, sequence: Sequence, point: int) -> None:
        self.touch(sequence, point)
        snapshot = self.pool.lookup(sequence.page_hash(point - 1)) if point else None
        # A new page is the snapshot itself, if no other is left.
        state = self.cache.load(sequence.page_hash(point - 1)) if point and not snapshot else self.cache.allocate()
        self._assign(sequence, 0, state)
        if snapshot and snapshot != state:
            self.cache.copies.append((snapshot, state))

    def max_new_tokens(self, sequence: Sequence) -> int:
        """The forward pass takes one snapshot inside a chunk, and the next step copies the state at its end."""
        inside = sequence.next_resume_point(sequence.num_computed_tokens)
        return sequence.next_resume_point(inside * PAGE_TOKENS) * PAGE_TOKENS - sequence.num_computed_tokens

    def allocate(self, sequence: Sequence, num_new_tokens: int) -> None:
        self._snapshot(sequence, 0)

    def snapshot_within(self, sequence: Sequence, num_new_tokens: int) -> Snapshot | None:
        point = sequence.next_resume_point(sequence.num_computed_tokens)
        offset = point * PAGE_TOKENS - sequence.num_computed_tokens
        if offset >= num_new_tokens or not (page := self._new_snapshot(sequence, point)):
            return None
        self._in_step.append((page, _retention(sequence, point)))
        self._write_through(sequence, [point - 1])
        return Snapshot(offset, page)

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        for num_draft_tokens in range(num_accepted):
            self._snapshot(sequence, num_draft_tokens)
        if num_accepted:
            self.cache.copies.append((self._state_after(sequence, num_accepted), self._state_after(sequence, 0)))

    def publish(self, sequence: Sequence, index: int) -> None:
        """The state has moved on by now. `_snapshot` copies it in time."""

    def free(self, sequence: Sequence) -> None:
        if page_hash := _hash_up_to(sequence, sequence.num_computed_tokens):
            self.pool.publish(self._state_after(sequence, 0), page_hash)
            self._write_through(sequence, [sequence.num_computed_tokens // PAGE_TOKENS - 1])
        elif sequence.latest_snapshot:
            self._write_through(sequence, [sequence.latest_snapshot - 1])
        super().free(sequence)

    def _state_after(self, sequence: Sequence, num_draft_tokens: int) -> int:
        return self.group.num_pages + num_draft_tokens - 1 if num_draft_tokens else self._block_tables[sequence.slot][0]

    def _snapshot(self, sequence: Sequence, num_draft_tokens: int) -> None:
        """At resume points. Nobody knows where an output will end, so also at its latest full page."""
        position = sequence.num_computed_tokens + num_draft_tokens
        page_hash = _hash_up_to(sequence, position)
        if page_hash is None or self.pool.lookup(page_hash):
            return
        point = position // PAGE_TOKENS
        at_resume_point = sequence.next_resume_point(position - 1) == point
        if not at_resume_point:
            if position < len(sequence.request.prompt):
                return
            if sequence.latest_snapshot:
                self.pool.evict(sequence.page_hash(sequence.latest_snapshot - 1))
            sequence.latest_snapshot = point
        if page := self._new_snapshot(sequence, point):
            self.cache.copies.append((self._state_after(sequence, num_draft_tokens), page))
            self.pool.release([page], _retention(sequence, point))
            if at_resume_point:
                self._write_through(sequence, [point - 1])

    def _new_snapshot(self, sequence: Sequence, point: int) -> int | None:
        """A held page, already published. None if there is no room or no need."""
        page_hash = sequence.page_hash(point - 1)
        if self.pool.lookup(page_hash) or not self.pool.num_available:
            return None
        page = self.cache.allocate()
        self.pool.publish(page, page_hash)
        return page


def _retention(sequence: Sequence, point: int) -> Retention:
    return "usual" if point % CHECKPOINT_PAGES or point in sequence.resume_points else "checkpoint"


def _hash_up_to(sequence: Sequence, position: int) -> bytes | None:
    """None unless a page ends there, and its tokens are known."""
    at_page_end = position % PAGE_TOKENS == 0 and 0 < position <= len(sequence.token_ids)
    return sequence.page_hash(position // PAGE_TOKENS - 1) if at_page_end else None


MANAGERS: dict[CacheKind, type[CacheGroupManager]] = {
    "full": FullAttentionManager,
    "window": SlidingWindowManager,
    "state": RecurrentStateManager,
}
