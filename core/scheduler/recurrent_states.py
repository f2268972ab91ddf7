"""The manager of the cache group of recurrent states. A `point` is as in cache_groups.py."""

from typing import NamedTuple

from tplocal.core.protocol.steps import CacheUpdate
from tplocal.core.scheduler.cache_groups import CacheGroupManager
from tplocal.core.scheduler.page_pool import Retention
from tplocal.core.scheduler.sequence import Sequence
from tplocal.core.spec.cache import CHECKPOINT_PAGES, PADDING_PAGE, PAGE_TOKENS, CacheGroup, Snapshot
from tplocal.core.units import ceil_div


class _OpenSnapshot(NamedTuple):
    """A held page, which the device overwrites if a round passes the start of a page of tokens."""

    page: int
    page_hash: bytes | None  # of the snapshot that it holds until then


class RecurrentStateManager(CacheGroupManager):
    """Every token overwrites a sequence's state, so a prefix can be resumed only from a snapshot of it.

    A snapshot is an evictable page, under the hash of the last page of tokens that it has seen. The pool has a page
    for each slot, so a sequence that gets a slot gets a state, once the others have been paused. The kernels start
    position 0 from zeros.
    """

    def __init__(self, group: CacheGroup) -> None:
        super().__init__(group)
        self._in_step: list[tuple[int, Retention]] = []  # snapshots that the step being scheduled writes
        self._open: dict[int, _OpenSnapshot] = {}  # by slot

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
        self.pause(sequence)
        self._snapshot(sequence)

    def snapshot_within(self, sequence: Sequence, num_new_tokens: int) -> Snapshot | None:
        point = sequence.next_resume_point(sequence.num_computed_tokens)
        offset = point * PAGE_TOKENS - sequence.num_computed_tokens
        if offset >= num_new_tokens or not (page := self._new_snapshot(sequence, point)):
            return None
        self._in_step.append((page, _retention(sequence, point)))
        self._write_through(sequence, [point - 1])
        return Snapshot(offset, page)

    def pause(self, sequence: Sequence) -> None:
        """No round of its own is in flight, so an open snapshot is still what it was."""
        if unwritten := self._open.pop(sequence.slot, None):
            if unwritten.page_hash:
                self.pool.publish(unwritten.page, unwritten.page_hash)
            self.pool.release([unwritten.page])

    def begin_round(self, sequence: Sequence, num_tokens: int) -> int:
        """Only the device knows which round will pass the start of a page, so each that might gets the same page.

        That is the latest snapshot's own, which is so neither lost early nor kept at the cost of another. Two rounds
        have no more tokens than a page, so the one queued after that which writes it cannot write it again.
        """
        start = sequence.num_computed_tokens
        if sequence.slot not in self._open and _point_within(range(start, start + num_tokens)):
            page_hash = sequence.page_hash(sequence.latest_snapshot - 1) if sequence.latest_snapshot else b""
            latest = self.pool.lookup(page_hash)
            self.pool.evict(page_hash)
            if self.pool.num_available:
                page = self.cache.allocate()
                self._open[sequence.slot] = _OpenSnapshot(page, page_hash if page == latest else None)
        return self._open[sequence.slot].page if sequence.slot in self._open else PADDING_PAGE

    def end_round(self, sequence: Sequence, computed: range, snapshot_page: int) -> None:
        if snapshot_page == PADDING_PAGE or not (point := _point_within(computed)):
            return
        del self._open[sequence.slot]
        self.pool.publish(snapshot_page, sequence.page_hash(point - 1))
        self.pool.release([snapshot_page], _retention(sequence, point))
        if _is_resume_point(sequence, point):
            sequence.latest_snapshot = 0
            self._write_through(sequence, [point - 1])
        else:
            sequence.latest_snapshot = point

    def publish(self, sequence: Sequence, index: int) -> None:
        """The state has moved on by now. `_snapshot` copies it in time."""

    def free(self, sequence: Sequence) -> None:
        self.pause(sequence)
        if page_hash := _hash_up_to(sequence, sequence.num_computed_tokens):
            self.pool.publish(self._state(sequence), page_hash)
            self._write_through(sequence, [sequence.num_computed_tokens // PAGE_TOKENS - 1])
        elif sequence.latest_snapshot:
            self._write_through(sequence, [sequence.latest_snapshot - 1])
        super().free(sequence)

    def _state(self, sequence: Sequence) -> int:
        return self._block_tables[sequence.slot][0]

    def _snapshot(self, sequence: Sequence) -> None:
        """At resume points. Nobody knows where an output will end, so also at its latest full page."""
        position = sequence.num_computed_tokens
        page_hash = _hash_up_to(sequence, position)
        if page_hash is None or self.pool.lookup(page_hash):
            return
        point = position // PAGE_TOKENS
        at_resume_point = _is_resume_point(sequence, point)
        if not at_resume_point:
            if position < len(sequence.request.prompt):
                return
            if sequence.latest_snapshot:
                self.pool.evict(sequence.page_hash(sequence.latest_snapshot - 1))
            sequence.latest_snapshot = point
        if page := self._new_snapshot(sequence, point):
            self.cache.copies.append((self._state(sequence), page))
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


def _point_within(positions: range) -> int:
    """The point at which one of them lies, or 0."""
    point = ceil_div(positions.start, PAGE_TOKENS)
    return point if point * PAGE_TOKENS in positions else 0


def _is_resume_point(sequence: Sequence, point: int) -> bool:
    return sequence.next_resume_point(point * PAGE_TOKENS - 1) == point


def _retention(sequence: Sequence, point: int) -> Retention:
    return "usual" if point % CHECKPOINT_PAGES or point in sequence.resume_points else "checkpoint"


def _hash_up_to(sequence: Sequence, position: int) -> bytes | None:
    """None unless a page ends there, and its tokens are known."""
    at_page_end = position % PAGE_TOKENS == 0 and 0 < position <= len(sequence.token_ids)
    return sequence.page_hash(position // PAGE_TOKENS - 1) if at_page_end else None
