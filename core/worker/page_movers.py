"""Gather pages of the cache into a bounce buffer in host RAM, and scatter them back. Any thread may call these."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tplocal.core.spec.limits import BOUNCE_BYTES, BOUNCE_THREADS
from tplocal.core.worker.forward_batch import HostDeviceCopier

WORD_BYTES = 8  # of the elements of `Caches.pages`


class Piece(NamedTuple):
    """What one bounce buffer carries: the same part of several pages."""

    view: Tensor  # [the device's pages, tensors, words]
    pages: list[int]
    offsets: list[int]  # in the file

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pages), *self.view.shape[1:]


class CpuMover:
    """Between pages and a bounce buffer, in numpy.

    torch would start a second OpenMP team on this thread. With more threads than cores, libgomp then stops spinning
    between the model's operators, for good, and decoding loses up to a third of its speed.
    """

    num_threads = 1  # CPU ranks have no core to spare

    def download(self, piece: Piece, buffer: Tensor) -> None:
        for row, page in zip(buffer.numpy(), piece.pages, strict=True):
            row[...] = piece.view.numpy()[page]

    def upload(self, piece: Piece, buffer: Tensor) -> None:
        piece.view.numpy()[piece.pages] = buffer.numpy()

    def mark_steps(self) -> Callable[[], None]:
        """Returns a call after which later moves follow the steps that are queued now."""
        return lambda: None


class CudaMover:
    """The same on a side stream, through one staging buffer on the card. The stream orders its uses."""

    num_threads = BOUNCE_THREADS

    def __init__(self, copier: HostDeviceCopier) -> None:
        self._copier = copier
        self._stream = torch.cuda.Stream(copier.device)
        self._staging = torch.empty(BOUNCE_BYTES // WORD_BYTES, dtype=torch.int64, device=copier.device)
        self._lock = threading.Lock()

    def download(self, piece: Piece, buffer: Tensor) -> None:
        with self._staged(piece) as (staging, pages):
            torch.ops.aten.index.Tensor_out(piece.view, [pages], out=staging)
            buffer.copy_(staging, non_blocking=self._copier.pinned_memory)

    def upload(self, piece: Piece, buffer: Tensor) -> None:
        with self._staged(piece) as (staging, pages):
            piece.view[pages] = staging.copy_(buffer, non_blocking=self._copier.pinned_memory)

    def mark_steps(self) -> Callable[[], None]:
        return partial(self._stream.wait_event, torch.cuda.current_stream(self._copier.device).record_event())

    @contextmanager
    def _staged(self, piece: Piece) -> Iterator[tuple[Tensor, Tensor]]:
        """Waits for what the block queues."""
        done = torch.cuda.Event(blocking=True)  # the thread sleeps, and does not spin
        with self._lock, torch.cuda.stream(self._stream):
            yield shaped(self._staging, piece), self._copier.to_device(piece.pages, torch.int64)
            done.record()
        done.synchronize()


def page_bytes(view: Tensor) -> int:
    return view.shape[1] * view.shape[2] * WORD_BYTES


def shaped(buffer: Tensor, piece: Piece) -> Tensor:
    return buffer[: len(piece.pages) * page_bytes(piece.view) // WORD_BYTES].view(piece.shape)
