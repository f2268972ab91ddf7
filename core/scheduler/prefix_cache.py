"""One cache group's cached prefixes, in both tiers: its pages on the device, and their copies in host RAM."""

from collections.abc import Iterable

from tplocal.core.protocol.host_cache import HostEntry
from tplocal.core.scheduler.host_pool import HostPool
from tplocal.core.scheduler.page_pool import PagePool


class PrefixCache:
    """Pages are written through to the host soon after they are computed, so an eviction has nothing to copy."""

    def __init__(self, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self.host = HostPool()
        self.copies: list[tuple[int, int]] = []  # due before the next step, in order; see `HostTransfer`
        self.await_store = 0  # likewise
        self._unstored: dict[bytes, int] = {}  # from a hash to its page's index, tails first
        self._store_ids: dict[int, int] = {}  # by page of the device: the latest store that reads it

    def __contains__(self, page_hash: bytes) -> bool:
        return self.pool.lookup(page_hash) is not None or self.host.lookup(page_hash) is not None

    def allocate(self) -> int:
        page = self.pool.allocate()
        self.await_store = max(self.await_store, self._store_ids.pop(page, 0))
        return page

    def load(self, page_hash: bytes) -> int:
        """A new page, filled from the host."""
        host_page = self.host.lookup(page_hash)
        assert host_page is not None
        page = self.allocate()
        self.copies.append((~host_page, page))
        return page

    def touch(self, page_hash: bytes) -> None:
        self.pool.touch(page_hash)
        self.host.touch(page_hash)

    def write_through(self, pages: Iterable[tuple[int, bytes]]) -> None:
        """Each by its index and hash. The last will be kept longest."""
        if self.host.capacity:
            for index, page_hash in pages:
                self._unstored.pop(page_hash, None)
                self._unstored[page_hash] = index

    def take_copies(self) -> list[tuple[int, int]]:
        copies = self.copies
        self.copies = []
        return copies

    def take_stores(self, store_id: int) -> list[tuple[int, HostEntry]]:
        """Only between steps: the pages have then been computed, or will be by what is already queued."""
        wanted = list(self._unstored.items())[-self.host.capacity :] if self.host.capacity else []
        self._unstored = {}
        # Those already there come first, so that the new ones do not displace them.
        for page_hash, _ in wanted:
            self.host.touch(page_hash)
        stores = []
        for page_hash, index in wanted:
            page = self.pool.lookup(page_hash)
            if page is not None and self.host.lookup(page_hash) is None:
                stores.append((page, HostEntry(self.host.allocate(page_hash), page_hash, index)))
                self._store_ids[page] = store_id
            self.host.touch(page_hash)
        return stores
