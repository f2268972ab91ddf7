"""The index of one cache group's pages in host RAM: a write-through LRU tier behind its `PagePool`."""

from collections import OrderedDict
from collections.abc import Iterable

from tplocal.core.protocol.host_cache import HostEntry


class HostPool:
    """Nothing is ever held. Ranks run transfers in order, so a page may be reassigned as soon as its load is sent."""

    def __init__(self, capacity: int = 0, entries: Iterable[HostEntry] = ()) -> None:
        """`entries` are already stored, and the least valuable comes first."""
        self.capacity = capacity
        self._page_by_hash = OrderedDict((entry.page_hash, entry.host_page) for entry in entries)
        used = set(self._page_by_hash.values())
        self._free = (page for page in range(capacity) if page not in used)

    def lookup(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def allocate(self, page_hash: bytes) -> int:
        if (page := next(self._free, None)) is None:
            _, page = self._page_by_hash.popitem(last=False)
        self._page_by_hash[page_hash] = page
        return page

    def touch(self, page_hash: bytes) -> None:
        if page_hash in self._page_by_hash:
            self._page_by_hash.move_to_end(page_hash)

    def demote(self, page_hashes: Iterable[bytes]) -> None:
        for page_hash in filter(self._page_by_hash.__contains__, page_hashes):
            self._page_by_hash.move_to_end(page_hash, last=False)
