"""Move one rank's part of each page between its device and its file in host RAM (protocol/host_cache.py).

Stores run in order on a thread and a stream of their own, beside the steps. A load holds up the step that needs it.
The file is not pinned, so that it takes RAM only as it fills and can give it back. Bytes pass through bounce buffers.
"""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from tplocal.core.protocol.host_cache import KEY, HostEntry, HostTransfer, file_layout
from tplocal.core.spec.cache import PADDING_PAGE, CacheConfig, CacheKind
from tplocal.core.spec.limits import BOUNCE_BYTES
from tplocal.core.worker.arena import Caches
from tplocal.core.worker.forward_batch import HostDeviceCopier
from tplocal.core.worker.page_movers import WORD_BYTES, CpuMover, CudaMover, Piece, page_bytes, shaped


class HostCache:
    def __init__(self, fd: int, config: CacheConfig, caches: Sequence[Caches], copier: HostDeviceCopier) -> None:
        """`caches` are the model's and any draft model's, which share their page numbers."""
        self._fd = fd
        self._caches = caches
        self._mover = CudaMover(copier) if copier.device.type == "cuda" else CpuMover()
        self._views = {
            group.kind: [part for each in caches for view in each.pages[group.kind] for part in _split(view)]
            for group in config.groups
        }
        self._regions = file_layout(config, {kind: sum(map(page_bytes, views)) for kind, views in self._views.items()})
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(self._mover.num_threads):
            buffer = torch.empty(BOUNCE_BYTES // WORD_BYTES, dtype=torch.int64, pin_memory=copier.pinned_memory)
            self._buffers.put(buffer)
        self._loaders = ThreadPoolExecutor(self._mover.num_threads, "tplocal-load")
        self._storer = ThreadPoolExecutor(1, "tplocal-store")
        self._stores: deque[tuple[int, Future[None]]] = deque()

    def warm_up(self) -> None:
        """CUDA loads a kernel at its first launch, which would otherwise stall a request. No step may be running."""
        for views in self._views.values():
            for view in views[:1]:
                piece = Piece(view, [PADDING_PAGE], [0])
                with self._bounce_buffer(piece) as buffer:
                    self._mover.download(piece, buffer)
                    self._mover.upload(piece, buffer)

    def run(self, transfer: HostTransfer) -> None:
        self._await_store(transfer.await_store)
        for kind, copies in transfer.copies.items():
            for is_load, run in groupby(copies, key=lambda copy: copy[0] < 0):
                if is_load:
                    self._load(kind, {page: ~source for source, page in run})
                    continue
                for source, target in run:
                    for caches in self._caches:
                        caches.states[target] = caches.states[source]
        if transfer.stores:
            self._storer.submit(self._mover.mark_steps())
            self._stores.append((transfer.store_id, self._storer.submit(self._store, transfer.stores)))
        if transfer.clear:
            self._await_store(None)
            os.ftruncate(self._fd, 0)

    def _await_store(self, store_id: int | None) -> None:
        """None waits for all. The error of any that has ended is raised here."""
        while self._stores and (store_id is None or self._stores[0][0] <= store_id or self._stores[0][1].done()):
            self._stores.popleft()[1].result()

    def _load(self, kind: CacheKind, host_pages: dict[int, int]) -> None:
        self._await_store(None)
        follow_steps = self._mover.mark_steps()  # those still queued may use the pages
        follow_steps()
        for _ in self._loaders.map(self._load_piece, self._pieces(kind, host_pages.items())):
            pass

    def _load_piece(self, piece: Piece) -> None:
        with self._bounce_buffer(piece) as buffer:
            self._each_page(os.preadv, piece, buffer)
            self._mover.upload(piece, buffer)

    def _store(self, stores: dict[CacheKind, list[tuple[int, HostEntry]]]) -> None:
        for kind, pages in stores.items():
            key_offsets = [self._regions[kind].keys + entry.host_page * KEY.size for _, entry in pages]
            for offset in key_offsets:
                os.pwrite(self._fd, bytes(KEY.size), offset)
            for piece in self._pieces(kind, ((page, entry.host_page) for page, entry in pages)):
                with self._bounce_buffer(piece) as buffer:
                    self._mover.download(piece, buffer)
                    self._each_page(os.pwritev, piece, buffer)
            for offset, (_, entry) in zip(key_offsets, pages, strict=True):
                os.pwrite(self._fd, KEY.pack(entry.page_hash, entry.page_index), offset)

    def _pieces(self, kind: CacheKind, pairs: Iterable[tuple[int, int]]) -> Iterator[Piece]:
        """Each pair is a page of the device and one of the host."""
        region = self._regions[kind]
        pages, host_pages = map(list, zip(*pairs, strict=True))
        start = region.pages
        for view in self._views[kind]:
            count = BOUNCE_BYTES // page_bytes(view)
            for first in range(0, len(pages), count):
                offsets = [start + host_page * region.page_bytes for host_page in host_pages[first : first + count]]
                yield Piece(view, pages[first : first + count], offsets)
            start += page_bytes(view)

    def _each_page(self, move: Callable[[int, list[memoryview], int], int], piece: Piece, buffer: Tensor) -> None:
        for row, offset in zip(buffer.flatten(1).numpy(), piece.offsets, strict=True):
            if move(self._fd, [row.data], offset) != row.nbytes:
                raise OSError("a page of the host cache was copied only in part")

    @contextmanager
    def _bounce_buffer(self, piece: Piece) -> Iterator[Tensor]:
        buffer = self._buffers.get()
        try:
            yield shaped(buffer, piece)
        finally:
            self._buffers.put(buffer)


def _split(view: Tensor) -> Iterator[Tensor]:
    """Into parts of which a bounce buffer holds at least one page."""
    if page_bytes(view):
        for columns in view.split(BOUNCE_BYTES // WORD_BYTES, dim=2):
            yield from columns.split(BOUNCE_BYTES // (columns.shape[2] * WORD_BYTES), dim=1)
