"""Run steps on one rank: its tensor-parallel shard of its pipeline stage."""

from collections.abc import Callable
from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from tplocal.core.protocol.config import WorkerConfig
from tplocal.core.protocol.steps import LAST_SAMPLED, CacheUpdate, ScheduledSequence, SchedulerOutput
from tplocal.core.spec.cache import PAGE_TOKENS, CacheKind
from tplocal.core.worker.arena import Weights, allocate_caches
from tplocal.core.worker.cuda_graphs import GraphSet, decode_shapes, prefill_shapes
from tplocal.core.worker.distributed.communicator import Communicator
from tplocal.core.worker.forward_batch import BatchBuilder, ForwardBatch, HostDeviceCopier, logits_indices
from tplocal.core.worker.interface import PromptLogitsHandler
from tplocal.core.worker.kernels.interface import Kernels
from tplocal.core.worker.layers.base import LayerContext
from tplocal.core.worker.layers.decoder import Decoder


class ModelRunner:
    """The native `BaseModelRunner`."""

    def __init__(
        self,
        worker_config: WorkerConfig,
        weights: Weights,
        kernels: Kernels,
        communicator: Communicator,
        copier: HostDeviceCopier,
    ) -> None:
        self._config = config = worker_config.scheduler_config
        self._dtype = getattr(torch, worker_config.dtype)
        self._vocab_sizes = worker_config.vocab_sizes
        self._communicator = communicator
        self._copier = copier
        device = communicator.device
        self.caches = allocate_caches(worker_config.model, worker_config.shard, config.cache, self._dtype, device)
        context = LayerContext(weights, kernels, communicator, config.max_model_len)
        self._decoder = Decoder(context, worker_config.model, worker_config.shard, self.caches.layers)
        self._builder = BatchBuilder(config, copier)
        self._last_sampled = torch.zeros(config.max_num_seqs + 1, dtype=torch.int32, device=device)  # by slot
        self._decode_graphs = GraphSet(self._builder, self._forward_to_logits, communicator)
        # These end before the LM head, which most of their tokens do not need.
        self._prefill_graphs = GraphSet(self._builder, self.forward, communicator)
        self.num_graph_replays = 0

    @property
    def num_graphs(self) -> int:
        return len(self._decode_graphs) + len(self._prefill_graphs)

    def execute_model(
        self, step: SchedulerOutput, on_prompt_logits: PromptLogitsHandler | None = None
    ) -> Tensor | None:
        self.update_caches(step.cache_updates)
        all_decode = all(sequence.is_decode and sequence.samples for sequence in step.sequences)
        if all_decode and (logits := self._decode_graphs.replay(step.sequences)) is not None:
            self.num_graph_replays += 1
            return logits

        hidden_states = self._prefill_graphs.replay(step.sequences)
        if hidden_states is None:
            batch = self._builder.build(step.sequences)
            hidden_states = self.forward(batch, None if self._decoder.is_first_stage else self._recv(batch))
        else:
            self.num_graph_replays += 1
        if not self._decoder.is_last_stage:
            self._communicator.send(hidden_states)
            return None
        self._compute_prompt_logits(step.sequences, hidden_states, on_prompt_logits)
        if not (indices := logits_indices(step.sequences)):
            return None
        if len(indices) < len(hidden_states):
            hidden_states = hidden_states.index_select(0, self._copier.to_device(indices))
        return self.compute_logits(hidden_states)

    def update_caches(self, cache_updates: dict[CacheKind, CacheUpdate]) -> None:
        for kind, update in cache_updates.items():
            self._builder.update_block_table(kind, update.new_pages)
            for source, target in update.copies:
                self.caches.states[target] = self.caches.states[source]

    def forward(self, batch: ForwardBatch, hidden_states: Tensor | None = None) -> Tensor:
        """This stage's layers. The first stage starts from the tokens, and a later one from `hidden_states`."""
        if hidden_states is not None:
            return self._decoder.from_previous_stage(hidden_states, batch)
        last_sampled = self._last_sampled.index_select(0, batch.slots)
        input_ids = torch.where(batch.input_ids == LAST_SAMPLED, last_sampled, batch.input_ids)
        return self._decoder.from_tokens(input_ids, batch)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._communicator.all_gather(self._decoder.logits(hidden_states), self._vocab_sizes)

    def broadcast_sampled(self, step: SchedulerOutput, token_ids: Tensor | None) -> None:
        slots = [sequence.slot for sequence in step.sequences if sequence.samples]
        # The step after a verification waits for its result, and so names its own tokens.
        if not slots or step.draft_token_ids:
            return
        indices = self._copier.to_device(slots, torch.int64)
        if token_ids is None:
            token_ids = self._last_sampled.new_empty(len(slots))
        self._communicator.broadcast(token_ids)
        self._last_sampled.index_copy_(0, indices, token_ids)

    def capture_graphs(self, draft_lengths: tuple[int, ...], on_captured: Callable[[], None]) -> None:
        """Only for a single stage."""
        pool = torch.cuda.graph_pool_handle()
        self._prefill_graphs.capture(prefill_shapes(self._config), pool, on_captured)
        self._decode_graphs.capture(decode_shapes(self._config, draft_lengths), pool, on_captured)

    def dummy_step(self, num_tokens: int, num_seqs: int = 1) -> SchedulerOutput:
        """Decodes and one prefill, which touch no real sequence."""
        decodes = [self._builder.padding()] * (num_seqs - 1)
        prefill = self._builder.padding(min(num_tokens - len(decodes), self._config.max_model_len))
        return SchedulerOutput([*decodes, prefill])

    def probe_hidden_states(self) -> Tensor:
        """Of a fixed prompt that fits the padding page. Only for a single stage."""
        prompt = replace(self._builder.padding(), token_ids=list(range(min(PAGE_TOKENS, self._config.max_model_len))))
        return self.forward(self._builder.build([prompt]))

    def _forward_to_logits(self, batch: ForwardBatch) -> Tensor:
        return self.compute_logits(self.forward(batch))

    def _recv(self, batch: ForwardBatch) -> Tensor:
        shape = (len(batch.input_ids), self._decoder.stage_width)
        return self._communicator.recv(torch.empty(shape, dtype=self._dtype, device=self._communicator.device))

    def _compute_prompt_logits(
        self, sequences: list[ScheduledSequence], hidden_states: Tensor, handle: PromptLogitsHandler | None
    ) -> None:
        chunk = self._config.max_num_seqs  # the plan has room for the logits of one batch
        starts = accumulate((sequence.num_tokens for sequence in sequences), initial=0)
        for sequence, start in zip(sequences, starts, strict=False):
            for first in range(0, sequence.num_prompt_logprobs, chunk):
                stop = min(first + chunk, sequence.num_prompt_logprobs)
                logits = self.compute_logits(hidden_states[start + first : start + stop])
                if handle:
                    handle(sequence.slot, sequence.start + first, logits)
                del logits
