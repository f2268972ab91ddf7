"""Turn a step into tensors on the device, without ever waiting for the device."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tplocal.core.kernels.interface import Batch
from tplocal.core.messages import Piece, Step
from tplocal.core.plan.capacity import Capacity
from tplocal.core.scheduling.pages import PADDING_PAGE
from tplocal.core.units import round_up

# Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_ALIGNED_INTS = 4


class Uploader:
    def __init__(self, device: torch.device, pinned_memory: bool) -> None:
        self.device = device
        self.pinned_memory = pinned_memory

    def __call__(self, values: Sequence[object], dtype: torch.dtype = torch.int32) -> Tensor:
        # torch keeps a pinned buffer alive until the copy that reads it has run.
        return torch.tensor(values, dtype=dtype, pin_memory=self.pinned_memory).to(self.device, non_blocking=True)

    def into(self, target: Tensor, values: Sequence[object]) -> None:
        target.copy_(torch.tensor(values, dtype=target.dtype, pin_memory=self.pinned_memory), non_blocking=True)

    def raw(self, data: bytes) -> Tensor:
        host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return (host.pin_memory() if self.pinned_memory else host).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Valid once the device has come this far."""
        return tensor.to("cpu", non_blocking=self.pinned_memory)


class BatchBuilder:
    """Keeps the tables of pages and states, which have a row for each slot and a last row for padding."""

    def __init__(self, capacity: Capacity, upload: Uploader) -> None:
        self._upload = upload
        self.padding_slot = capacity.max_batch
        shape = (capacity.max_batch + 1, capacity.pages_per_sequence)
        self._page_table = torch.full(shape, PADDING_PAGE, dtype=torch.int32, device=upload.device)
        self._window_table = self._page_table.clone() if capacity.window else self._page_table
        self._slot_states = self._page_table[:, 0].clone()
        self._first_guessed_state = capacity.states

    def padding(self, tokens: int = 1, *, drafts: int = 0, samples: bool = False) -> Piece:
        """A piece that touches no sequence."""
        return Piece(self.padding_slot, 0, [0] * (tokens + drafts), samples, 0, [], drafts=drafts)

    def update_tables(self, step: Step) -> None:
        width = self._page_table.shape[1]
        entries = [
            (piece.slot * width + index, page)
            for piece in step.pieces
            for index, page in enumerate(piece.new_pages, piece.first_new_page)
        ]
        self._enter(self._page_table, entries)
        self._enter(self._window_table, [(slot * width + index, page) for slot, index, page in step.window_pages])
        self._enter(self._slot_states, step.slot_states)

    def _enter(self, table: Tensor, entries: list[tuple[int, int]]) -> None:
        if entries:
            places, values = self._upload(entries).unbind(1)
            table.view(-1).index_copy_(0, places.long(), values)

    def columns(self, pieces: list[Piece]) -> Tensor:
        """[3, rows or a few more]: the tokens, their positions and their slots."""
        return self._upload(self._column_values(pieces))

    def refill(self, columns: Tensor, pieces: list[Piece]) -> None:
        self._upload.into(columns, self._column_values(pieces))

    def _column_values(self, pieces: list[Piece]) -> list[list[int]]:
        tokens = [token for piece in pieces for token in piece.tokens]
        positions = [piece.start + index for piece in pieces for index in range(len(piece.tokens))]
        slots = [piece.slot for piece in pieces for _ in piece.tokens]
        spare = [0] * (round_up(len(tokens), _ALIGNED_INTS) - len(tokens))
        return [tokens + spare, positions + spare, slots + spare]

    def batch(self, pieces: list[Piece], columns: Tensor) -> Batch:
        chunks = [len(piece.tokens) for piece in pieces if not piece.decodes]
        single_rows = len(pieces) - len(chunks) + pieces[0].drafts
        edges = list(accumulate(chunks, initial=single_rows))
        tokens, positions, slots = columns[:, : edges[-1]]
        return Batch(
            tokens=tokens,
            positions=positions,
            slots=slots,
            page_table=self._page_table,
            window_table=self._window_table,
            slot_states=self._slot_states,
            single_rows=single_rows,
            drafts=pieces[0].drafts,
            first_guessed_state=self._first_guessed_state,
            chunk_edges=self._upload(edges),
            longest_chunk=max(chunks, default=0),
            pieces=pieces,
        )
