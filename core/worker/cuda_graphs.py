"""CUDA graphs of decode, verify and short prefill steps, collectives included."""

from collections.abc import Callable

import torch
from torch import Tensor

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.steps import ScheduledSequence
from tplocal.core.worker.distributed.communicator import Communicator
from tplocal.core.worker.forward_batch import BatchBuilder, BatchShape, ForwardBatch

# The sequences in a prefill graph, decodes included. Each that is absent still costs its kernels' empty programs.
_PREFILL_GRAPH_CHUNKS = 8


def decode_shapes(config: SchedulerConfig, draft_lengths: tuple[int, ...]) -> list[BatchShape]:
    shapes = [BatchShape(size, size) for size in config.cuda_graph_batch_sizes]
    return shapes + [BatchShape(1 + length, 1 + length, length) for length in draft_lengths]


def prefill_shapes(config: SchedulerConfig) -> list[BatchShape]:
    num_chunks = min(_PREFILL_GRAPH_CHUNKS, config.max_num_seqs)
    return [BatchShape(size, 0, num_chunks=num_chunks, max_query_len=size) for size in config.prefill_graph_sizes]


class GraphSet:
    """One function, captured for several shapes. A step is padded to the smallest that holds it.

    A graph reads and writes fixed addresses, so each has its own batch and all share one output.
    """

    def __init__(
        self, builder: BatchBuilder, forward: Callable[[ForwardBatch], Tensor], communicator: Communicator
    ) -> None:
        self._builder = builder
        self._forward = forward
        self._communicator = communicator
        self._graphs: list[tuple[torch.cuda.CUDAGraph, ForwardBatch]] = []  # the smallest first
        self._output = torch.empty(0)

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, shapes: list[BatchShape], pool: tuple[int, int], on_captured: Callable[[], None]) -> None:
        # Largest first: the smaller graphs then fit in the memory that it left in the pool.
        for shape in sorted(shapes, reverse=True):
            batch = self._builder.build([self._builder.padding(num_draft_tokens=shape.num_draft_tokens)], shape)
            # Compiling kernels and opening connections cannot be captured, so the step first runs eagerly.
            output = self._forward(batch)
            if not self._graphs:
                self._output = output
            graph = torch.cuda.CUDAGraph()
            self._communicator.synchronize()
            # NCCL's watchdog thread queries events, which a global capture would forbid.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            self._output[: shape.num_tokens] = self._forward(batch)
            graph.capture_end()
            graph.replay()
            self._graphs.insert(0, (graph, batch))
            on_captured()

    def replay(self, sequences: list[ScheduledSequence]) -> Tensor | None:
        """A row for each token, valid until the next replay. None if no graph holds the step."""
        num_tokens = sum(sequence.num_tokens for sequence in sequences)
        for graph, batch in self._graphs:
            shape = batch.shape
            has_places = len(sequences) <= shape.num_decode_tokens + shape.num_chunks
            same_drafts = len(sequences[0].draft_token_ids) == shape.num_draft_tokens
            if num_tokens <= shape.num_tokens and has_places and same_drafts:
                self._builder.refill(batch, sequences)
                graph.replay()
                return self._output[:num_tokens]
        return None
