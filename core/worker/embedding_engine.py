"""The single rank of an embedding model: transformers computes the hidden states, and the pooler makes the vectors."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from tplocal.core.errors import InputError
from tplocal.core.protocol.channel import Channel
from tplocal.core.protocol.config import TransformersWorkerConfig
from tplocal.core.protocol.reports import EmbeddingOutput, EngineOutputs, Progress, Report, WorkerFacts
from tplocal.core.protocol.requests import TOKEN_BYTES, Abort, EmbeddingRequest, EngineCommand
from tplocal.core.scheduler.embedding import EmbeddingScheduler, ScheduledInput
from tplocal.core.worker.pooler import Pooler
from tplocal.core.worker.preflight import check_card
from tplocal.core.worker.step_tracker import StepTracker
from tplocal.core.worker.transformers_backend import heartbeat, load_pretrained

# BERT's own pooling layer. Its output is not used, and many checkpoints leave it out.
_UNUSED_WEIGHTS = ("pooler.",)


class EmbeddingWorker:
    def __init__(self, worker_config: TransformersWorkerConfig, report: Callable[[Report], None]) -> None:
        spec = worker_config.embedder
        assert spec
        self.scheduler_config = worker_config.scheduler_config
        torch.set_grad_enabled(False)
        torch.set_num_threads(worker_config.threads)
        report(Progress("checking"))
        self.device = check_card(0, worker_config.gpu_uuids[0]) if worker_config.gpu_uuids else torch.device("cpu")

        report(Progress("loading"))
        with heartbeat(report):
            self._model = load_pretrained(getattr(transformers, spec.model_class), worker_config, _UNUSED_WEIGHTS)
        self._model.config.use_cache = False
        # The RoBERTa family derives positions from it. Some configs give none, or -1.
        pad_token_id = getattr(self._model.config, "pad_token_id", None) or 0
        self._pad_token_id = pad_token_id if 0 <= pad_token_id < worker_config.vocab_size else 0
        self._pooler = Pooler(spec, Path(worker_config.folder), self.device)

        report(Progress("warming up"))
        trial = EmbeddingRequest(0, [bytes(TOKEN_BYTES)], dimensions=spec.dimensions)
        if (width := self._forward([ScheduledInput(trial, 0)]).shape[1]) != spec.dimensions:
            message = f"The model gives vectors of {width} numbers, and its config promises {spec.dimensions}."
            raise InputError(message, "Choose another embedding model.", code="unsupported-model")
        report(WorkerFacts(kernels="transformers"))

    def embed(self, batch: list[ScheduledInput]) -> list[EmbeddingOutput]:
        outputs = []
        for each, whole in zip(batch, self._forward(batch), strict=True):
            vector = whole[: each.request.dimensions]
            if each.request.normalize:
                vector = normalize(vector, dim=0)
            data = vector.numpy().tobytes() if vector.isfinite().all() else None
            outputs.append(EmbeddingOutput(each.request.id, each.index, data))
        return outputs

    def _forward(self, batch: list[ScheduledInput]) -> Tensor:
        """The vectors, on the host."""
        rows = [torch.frombuffer(bytearray(each.request.inputs[each.index]), dtype=torch.int32) for each in batch]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_token_id).to(self.device, torch.long)
        ends = torch.tensor([each.num_tokens for each in batch], device=self.device)
        starts = torch.tensor([each.request.num_unpooled_tokens for each in batch], device=self.device)
        attention_mask = torch.arange(input_ids.shape[1], device=self.device) < ends[:, None]
        hidden = self._model(input_ids=input_ids, attention_mask=attention_mask.long())[0]
        return self._pooler(hidden, torch.minimum(starts, ends - 1), ends).cpu()


def embedding_loop(worker: EmbeddingWorker, launcher: Channel[EngineCommand]) -> NoReturn:
    """Each batch is reported, which is the watchdog's sign of progress. An idle rank sleeps on its socket."""
    scheduler = EmbeddingScheduler(worker.scheduler_config)
    steps = StepTracker(worker.device)
    steps.report_from_now_on(launcher.send)
    while True:
        commands = [] if scheduler.stats().running else [launcher.receive()]
        for command in (*commands, *launcher.receive_ready()):
            if isinstance(command, EmbeddingRequest):
                scheduler.add_request(command)
            elif isinstance(command, Abort):
                scheduler.abort_request(command.id)
        outputs = []
        if batch := scheduler.schedule():
            steps.start_step()
            outputs = worker.embed(batch)
            steps.end_step(None)
        launcher.send(EngineOutputs([], scheduler.stats(), outputs))
