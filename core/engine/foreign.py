"""The compatibility runner: transformers computes the logits, behind our scheduler and sampler.

Architectures differ in how they keep their state, and `generate` is the one interface that they all
share. So each sequence gets a `generate` of its own on a thread, which pauses at every token.
"""

import queue
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from tplocal.core.checkpoint.matching import MISMATCH_REMEDY
from tplocal.core.engine.batching import Uploader
from tplocal.core.engine.group import Group
from tplocal.core.engine.preflight import check_card
from tplocal.core.engine.sampler import Sampler
from tplocal.core.errors import InputError, MachineError
from tplocal.core.kernels import plain
from tplocal.core.messages import LAST_SAMPLED, ForeignAssignment, Measure, Progress, Report, Step
from tplocal.core.plan.capacity import FOREIGN_CHUNK_TOKENS

_HEARTBEAT_SECONDS = 1.0
_BUSY_PAGE_FAULTS = 64


class _AbandonedError(Exception):
    pass


class _Continuation:
    def __init__(self, model: Any, prompt: list[int], context: int, chunked: bool = False) -> None:
        self._tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._logits: queue.SimpleQueue[Tensor | Exception] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._generate, args=(model, prompt, context, chunked), daemon=True)
        self._thread.start()

    def logits(self, after: int | None = None) -> Tensor:
        if after is not None:
            self._tokens.put(after)
        if isinstance(result := self._logits.get(), Exception):
            raise result
        return result

    def close(self) -> None:
        self._tokens.put(None)
        self._thread.join()

    def _generate(self, model: Any, prompt: list[int], context: int, chunked: bool) -> None:
        try:
            ids = torch.tensor([prompt], device=model.device)
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_length=context,
                logits_processor=[self._exchange],
                prefill_chunk_size=FOREIGN_CHUNK_TOKENS if chunked else None,
            )
            self._logits.put(RuntimeError("transformers ended the sequence by itself"))
        except _AbandonedError:
            pass
        except Exception as error:
            self._logits.put(error)

    def _exchange(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Hand the logits over, and return scores under which greedy search takes the token that we chose."""
        self._logits.put(scores[0])
        if (token := self._tokens.get()) is None:
            raise _AbandonedError
        forced = torch.zeros_like(scores)
        forced[0, token] = 1
        return forced


def _keeps_only_keys_and_values(model: Any) -> bool:
    """Only then is a prompt read in chunks. A recurrent layer may silently start afresh with each."""
    output = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    kinds = {type(layer).__name__ for layer in getattr(getattr(output, "past_key_values", None), "layers", ())}
    return bool(kinds) and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


class ForeignRunner:
    def __init__(self, model: Any, assignment: ForeignAssignment, device: torch.device) -> None:
        self._model = model
        self._assignment = assignment
        self._device = device
        self._resumable = _keeps_only_keys_and_values(model)
        self._prompts: dict[int, list[int]] = {}
        self._running: dict[int, _Continuation] = {}
        self._last_sampled: dict[int, int] = {}

    def logits(self, step: Step, score: object = None) -> Tensor | None:
        """The launcher sends no request whose prompt is to be scored."""
        for slot in step.vacated_slots:
            self._prompts.pop(slot, None)
            if slot in self._running:
                self._running.pop(slot).close()
        rows = []
        for piece in step.pieces:
            if piece.slot in self._running:
                token = self._last_sampled[piece.slot] if piece.tokens[0] == LAST_SAMPLED else piece.tokens[0]
                rows.append(self._running[piece.slot].logits(after=token))
                continue
            self._prompts.setdefault(piece.slot, []).extend(piece.tokens)
            if piece.samples:
                prompt = self._prompts.pop(piece.slot)
                chunked = self._resumable and len(prompt) > FOREIGN_CHUNK_TOKENS
                self._running[piece.slot] = _Continuation(
                    self._model, prompt, self._assignment.capacity.context, chunked
                )
                rows.append(self._running[piece.slot].logits())
        return torch.stack(rows)[:, : self._assignment.vocabulary].to(self._device) if rows else None

    def share_tokens(self, step: Step, tokens: Tensor | None) -> None:
        slots = [piece.slot for piece in step.pieces if piece.samples]
        self._last_sampled.update(zip(slots, [] if tokens is None else tokens.tolist(), strict=True))


class ForeignEngine:
    def __init__(self, assignment: ForeignAssignment, report: Callable[[Report], None]) -> None:
        self.assignment = assignment
        torch.set_grad_enabled(False)
        torch.set_num_threads(assignment.threads)
        report(Progress("checking"))
        cards = [check_card(index, uuid) for index, uuid in enumerate(assignment.gpu_uuids)]
        device = cards[0] if cards else torch.device("cpu")

        report(Progress("loading"))
        with _heartbeat(report):
            model = _load(assignment)
        self.group = Group(0, 1, device)
        report(Progress("warming up"))
        self.runner = ForeignRunner(model, assignment, device)
        trial = _Continuation(model, [0], 2)
        width = min(len(trial.logits()), assignment.vocabulary)
        trial.close()
        self.sampler = Sampler(assignment.capacity.max_batch, width, Uploader(device, assignment.pinned_memory), plain)
        self.drafter = None

    def measure(self, order: Measure) -> float:
        raise InputError("Only the native families can be benchmarked.")


@contextmanager
def _heartbeat(report: Callable[[Report], None]) -> Iterator[None]:
    """transformers reports no progress, but a process that is reading weights keeps faulting pages in."""
    done = threading.Event()

    def watch() -> None:
        faults = 0
        while not done.wait(_HEARTBEAT_SECONDS):
            usage = resource.getrusage(resource.RUSAGE_SELF)
            if usage.ru_minflt + usage.ru_majflt >= faults + _BUSY_PAGE_FAULTS:
                faults = usage.ru_minflt + usage.ru_majflt
                report(Progress("loading", done=1))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _load(assignment: ForeignAssignment) -> Any:
    transformers.utils.logging.disable_progress_bar()
    placement: dict[str, Any] = {}
    if len(assignment.gpu_uuids) > 1:
        placement = {"device_map": "sequential", "max_memory": dict(enumerate(assignment.weight_limits))}
    elif assignment.gpu_uuids:
        placement = {"device_map": {"": 0}}
    model, findings = transformers.AutoModelForCausalLM.from_pretrained(
        assignment.folder,
        dtype=getattr(torch, assignment.dtype),
        trust_remote_code=False,
        weights_only=True,
        local_files_only=True,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        output_loading_info=True,
        **placement,
    )
    if unfilled := sorted([*findings["missing_keys"], *(entry[0] for entry in findings["mismatched_keys"])]):
        raise InputError(
            f"The checkpoint has no weights of the right shape for {unfilled[0]}.",
            MISMATCH_REMEDY,
            code="bad-checkpoint",
        )
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise MachineError(
            "The layers do not fit the cards as planned.", "Add a card, or lower --context.", code="does-not-fit"
        )
    # Sampling and stopping are ours, so none of the model's own settings may act a second time.
    model.generation_config = transformers.GenerationConfig(do_sample=False, disable_compile=True)
    return model
