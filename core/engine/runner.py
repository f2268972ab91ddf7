"""Run steps on one rank. Every rank makes the same calls in the same order."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from tplocal.core.engine.arena import allocate_caches
from tplocal.core.engine.batching import BatchBuilder, Uploader
from tplocal.core.engine.graphs import DecodeGraphs
from tplocal.core.kernels.interface import Batch
from tplocal.core.layers.decoder import Decoder
from tplocal.core.layers.parts import Parts
from tplocal.core.messages import LAST_SAMPLED, Assignment, Piece, Step

# Takes a slot, a position, and the logits from that position on.
Score = Callable[[int, int, Tensor], None]


class Runner:
    def __init__(self, assignment: Assignment, parts: Parts, upload: Uploader) -> None:
        model, shard, group = assignment.model, assignment.shard, parts.group
        self._capacity = assignment.capacity
        caches = allocate_caches(model, shard, self._capacity, getattr(torch, assignment.dtype), group.device)
        self._states = caches.states
        self._vocabulary_sizes = assignment.vocabulary_sizes
        self._decoder = Decoder(parts, model, shard, caches.layers, self._capacity.context)
        self._group = group
        self._upload = upload
        self._builder = BatchBuilder(self._capacity, upload)
        self._graphs: DecodeGraphs | None = None
        self._last_sampled = torch.zeros(self._capacity.max_batch + 1, dtype=torch.int32, device=group.device)

    def prepare(self, step: Step) -> None:
        self._builder.update_tables(step)
        for source, target in step.state_copies:
            self._states[target] = self._states[source]

    def logits(self, step: Step, score: Score | None = None) -> Tensor | None:
        """A row for each piece that samples, and for each guess. On a GPU this only queues the work."""
        pieces = step.pieces
        self.prepare(step)
        if self._graphs and all(piece.decodes and piece.samples for piece in pieces):
            return self._graphs.replay(pieces)
        hidden_states = self._hidden_states(self._builder.batch(pieces, self._builder.columns(pieces)))
        ends = list(accumulate(len(piece.tokens) for piece in pieces))
        for piece, end in zip(pieces, ends, strict=True):
            scored = hidden_states[end - len(piece.tokens) :][: piece.scored_rows]
            # The plan has room for the logits of one batch.
            for first in range(0, piece.scored_rows, self._capacity.max_batch):
                logits = self._logits(scored[first : first + self._capacity.max_batch])
                if score:
                    score(piece.slot, piece.start + first, logits)
                del logits
        sampling = ((piece, end) for piece, end in zip(pieces, ends, strict=True) if piece.samples)
        rows = [row for piece, end in sampling for row in range(end - 1 - piece.drafts, end)]
        return self._logits(hidden_states.index_select(0, self._upload(rows))) if rows else None

    def share_tokens(self, step: Step, tokens: Tensor | None) -> None:
        """Rank 0 passes the tokens that it sampled and the others pass None. They stay on the device."""
        if step.guesses:  # the next step waits for these tokens, and names its own
            return
        slots = self._upload([piece.slot for piece in step.pieces if piece.samples], torch.int64)
        if tokens is None:
            tokens = self._last_sampled.new_empty(len(slots))
        self._group.broadcast(tokens)
        self._last_sampled.index_copy_(0, slots, tokens)

    def capture_graphs(self, draft_lengths: tuple[int, ...], captured: Callable[[], None]) -> None:
        self._graphs = DecodeGraphs(self._builder, lambda batch: self._logits(self._hidden_states(batch)), self._group)
        shapes = [(count, 0) for count in self._capacity.graph_batches] + [(1, drafts) for drafts in draft_lengths]
        for shape in sorted(shapes, key=sum, reverse=True):
            self._graphs.capture(*shape)
            captured()

    def padding_step(self, tokens: int, pieces: int) -> Step:
        """A step of that size that touches no sequence."""
        singles: list[Piece] = [self._builder.padding(samples=True)] * (pieces - 1)
        length = min(tokens - len(singles), self._capacity.context)
        return Step([*singles, self._builder.padding(length, samples=True)])

    def guessing_step(self, drafts: int) -> Step:
        """As `padding_step`."""
        return Step([self._builder.padding(drafts=drafts, samples=True)])

    def _hidden_states(self, batch: Batch) -> Tensor:
        sampled = self._last_sampled.index_select(0, batch.slots)
        return self._decoder.hidden_states(torch.where(batch.tokens == LAST_SAMPLED, sampled, batch.tokens), batch)

    def _logits(self, hidden_states: Tensor) -> Tensor:
        return self._group.join_columns(self._decoder.logits(hidden_states), self._vocabulary_sizes)
