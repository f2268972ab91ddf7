"""Move one rank's part of each page between its device and its file in host RAM (protocol/host_cache.py).

Stores run in order on a thread and a stream of their own, beside the steps. A load holds up the step that needs it.
The file is not pinned, so that it takes RAM only as it fills and can give it back. Bytes pass through bounce buffers.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tplocal.core.protocol.host_cache import KEY, HostEntry, HostTransfer, file_layout
from tplocal.core.spec.cache import PADDING_PAGE, CacheConfig, CacheKind
from tplocal.core.spec.limits import BOUNCE_BYTES, BOUNCE_THREADS
from tplocal.core.worker.arena import Caches
from tplocal.core.worker.forward_batch import HostDeviceCopier

_WORD_BYTES = 8  # of the elements of `Caches.pages`


class _Piece(NamedTuple):
    """What one bounce buffer carries: the same part of several pages."""

    view: Tensor  # [the device's pages, tensors, words]
    pages: list[int]
    offsets: list[int]  # in the file

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pages), *self.view.shape[1:]


class HostCache:
    def __init__(self, fd: int, config: CacheConfig, caches: Sequence[Caches], copier: HostDeviceCopier) -> None:
        """`caches` are the model's and any draft model's, which share their page numbers."""
        self._fd = fd
        self._caches = caches
        self._copier = copier
        self._views = {
            group.kind: [part for each in caches for view in each.pages[group.kind] for part in _split(view)]
            for group in config.groups
        }
        self._regions = file_layout(config, {kind: sum(map(_page_bytes, views)) for kind, views in self._views.items()})
        device = copier.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staging = torch.empty(BOUNCE_BYTES // _WORD_BYTES, dtype=torch.int64, device=device)
        self._staging_lock = threading.Lock()
        num_threads = BOUNCE_THREADS if self._stream else 1  # CPU ranks have no core to spare
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(num_threads):
            self._buffers.put(torch.empty_like(self._staging, device="cpu", pin_memory=copier.pinned_memory))
        self._loaders = ThreadPoolExecutor(num_threads, "tplocal-load")
        self._storer = ThreadPoolExecutor(1, "tplocal-store")
        self._stores: deque[tuple[int, Future[None]]] = deque()

    def warm_up(self) -> None:
        """CUDA loads a kernel at its first launch, which would otherwise stall a request."""
        self._follow_steps()
        for views in self._views.values():
            for view in views[:1]:
                piece = _Piece(view, [PADDING_PAGE], [0])
                with self._bounce_buffer(piece) as buffer:
                    self._download(piece, buffer)
                    self._upload(piece, buffer)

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
            computed = torch.cuda.current_stream(self._copier.device).record_event() if self._stream else None
            self._stores.append((transfer.store_id, self._storer.submit(self._store, transfer.stores, computed)))
        if transfer.clear:
            self._await_store(None)
            os.ftruncate(self._fd, 0)

    def _await_store(self, store_id: int | None) -> None:
        """None waits for all. The error of any that has ended is raised here."""
        while self._stores and (store_id is None or self._stores[0][0] <= store_id or self._stores[0][1].done()):
            self._stores.popleft()[1].result()

    def _load(self, kind: CacheKind, host_pages: dict[int, int]) -> None:
        self._await_store(None)
        self._follow_steps()  # those still queued may use the pages
        for _ in self._loaders.map(self._load_piece, self._pieces(kind, host_pages.items())):
            pass

    def _load_piece(self, piece: _Piece) -> None:
        with self._bounce_buffer(piece) as buffer:
            self._each_page(os.preadv, piece, buffer)
            self._upload(piece, buffer)

    def _store(self, stores: dict[CacheKind, list[tuple[int, HostEntry]]], computed: torch.cuda.Event | None) -> None:
        if self._stream and computed:
            self._stream.wait_event(computed)
        for kind, pages in stores.items():
            key_offsets = [self._regions[kind].keys + entry.host_page * KEY.size for _, entry in pages]
            for offset in key_offsets:
                os.pwrite(self._fd, bytes(KEY.size), offset)
            for piece in self._pieces(kind, ((page, entry.host_page) for page, entry in pages)):
                with self._bounce_buffer(piece) as buffer:
                    self._download(piece, buffer)
                    self._each_page(os.pwritev, piece, buffer)
            for offset, (_, entry) in zip(key_offsets, pages, strict=True):
                os.pwrite(self._fd, KEY.pack(entry.page_hash, entry.page_index), offset)

    def _pieces(self, kind: CacheKind, pairs: Iterable[tuple[int, int]]) -> Iterator[_Piece]:
        """Each pair is a page of the device and one of the host."""
        region = self._regions[kind]
        pages, host_pages = map(list, zip(*pairs, strict=True))
        start = region.pages
        for view in self._views[kind]:
            count = BOUNCE_BYTES // _page_bytes(view)
            for first in range(0, len(pages), count):
                offsets = [start + host_page * region.page_bytes for host_page in host_pages[first : first + count]]
                yield _Piece(view, pages[first : first + count], offsets)
            start += _page_bytes(view)

    def _each_page(self, move: Callable[[int, list[memoryview], int], int], piece: _Piece, buffer: Tensor) -> None:
        for row, offset in zip(buffer.flatten(1).numpy(), piece.offsets, strict=True):
            if move(self._fd, [row.data], offset) != row.nbytes:
                raise OSError("a page of the host cache was copied only in part")

    def _download(self, piece: _Piece, buffer: Tensor) -> None:
        with self._staged(piece) as (staging, pages):
            torch.ops.aten.index.Tensor_out(piece.view, [pages], out=staging)
            buffer.copy_(staging, non_blocking=self._copier.pinned_memory)

    def _upload(self, piece: _Piece, buffer: Tensor) -> None:
        with self._staged(piece) as (staging, pages):
            piece.view[pages] = staging.copy_(buffer, non_blocking=self._copier.pinned_memory)

    @contextmanager
    def _staged(self, piece: _Piece) -> Iterator[tuple[Tensor, Tensor]]:
        """Waits for what the block queues. The stream orders the uses of the one staging buffer."""
        on_stream: AbstractContextManager[object] = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        done = torch.cuda.Event(blocking=True) if self._stream else None  # the thread sleeps, and does not spin
        with self._staging_lock, on_stream:
            yield _shaped(self._staging, piece), self._copier.to_device(piece.pages, torch.int64)
            if done:
                done.record()
        if done:
            done.synchronize()

    @contextmanager
    def _bounce_buffer(self, piece: _Piece) -> Iterator[Tensor]:
        buffer = self._buffers.get()
        try:
            yield _shaped(buffer, piece)
        finally:
            self._buffers.put(buffer)

    def _follow_steps(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._copier.device))


def _page_bytes(view: Tensor) -> int:
    return view.shape[1] * view.shape[2] * _WORD_BYTES


def _split(view: Tensor) -> Iterator[Tensor]:
    """Into parts of which a bounce buffer holds at least one page."""
    if _page_bytes(view):
        for columns in view.split(BOUNCE_BYTES // _WORD_BYTES, dim=2):
            yield from columns.split(BOUNCE_BYTES // (columns.shape[2] * _WORD_BYTES), dim=1)


def _shaped(buffer: Tensor, piece: _Piece) -> Tensor:
    return buffer[: len(piece.pages) * _page_bytes(piece.view) // _WORD_BYTES].view(piece.shape)
