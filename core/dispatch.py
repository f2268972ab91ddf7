"""The launcher's end of the requests: check them, send them to rank 0, and route the tokens back."""

import itertools
import queue
import secrets
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from tplocal.core.errors import InputError, TplocalError
from tplocal.core.events import Listener, LoadChanged
from tplocal.core.generation import Generation
from tplocal.core.launch.process import RankProcess
from tplocal.core.messages import Bandwidth, Cancel, Load, MeasureBandwidth, StepDone, Submit
from tplocal.core.plan.plan import Plan
from tplocal.core.sampling import parse_sampling
from tplocal.core.text.codec import Codec, Message
from tplocal.core.text.streaming import StopScanner, TextStream

# Enough of the prompt's end for the decoder to know whether the first word takes a space.
_PRECEDING_TOKENS = 8
# No tokenizer packs more into a token, on average, so longer text is refused without being encoded.
_CHARACTERS_PER_TOKEN = 256


class Dispatcher:
    def __init__(self, plan: Plan, codec: Codec, emit: Listener) -> None:
        self.plan = plan
        self.codec = codec
        self.load = Load(0, 0, 0, plan.layout.capacity.pages - 1, 0)
        self.healthy = True  # False from the first sign of trouble, before its cause is known
        self.generated_tokens = 0
        self.first_token_seconds: float | None = None  # of the latest request to get one
        self._emit = emit
        self._leader: RankProcess | None = None
        self._ids = itertools.count()
        self._open: dict[int, Generation] = {}
        self._lock = threading.Lock()
        self._ended: TplocalError | None = None
        self._bandwidths: queue.SimpleQueue[tuple[int, float] | TplocalError] | None = None

    def complete(self, prompt: str | Sequence[int], options: Mapping[str, Any]) -> Generation:
        if isinstance(prompt, str):
            self._check_length(len(prompt) // _CHARACTERS_PER_TOKEN, "more than ")
            prompt = self.codec.encode(prompt)
        return self._submit(
            [int(token) if isinstance(token, Integral) else token for token in prompt], options, continues=True
        )

    def chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Generation:
        return self._submit(self.codec.encode_chat(messages), options, continues=False)

    def converse(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Generation:
        """A chat, or for a model without a template, a continuation of the last message."""
        if self.codec.can_chat:
            return self.chat(messages, options)
        return self.complete(messages[-1]["content"], options)

    def measure_bandwidth(self) -> list[float]:
        """Each rank's read rate, in bytes a second."""
        self._bandwidths = queue.SimpleQueue()
        with self._lock:
            self._ready_leader().send(MeasureBandwidth())
        rates: dict[int, float] = {}
        while len(rates) < self.plan.layout.tp:
            if isinstance(answer := self._bandwidths.get(), TplocalError):
                raise answer
            rates[answer[0]] = answer[1]
        self._bandwidths = None
        return [rates[rank] for rank in sorted(rates)]

    def _check_length(self, tokens: int, qualifier: str = "") -> None:
        if tokens >= (context := self.plan.layout.context):
            longer = ", or launch with a larger --context" if context < self.plan.checkpoint.model.max_context else ""
            raise InputError(
                f"The prompt has {qualifier}{tokens} tokens, which leaves no room for an answer "
                f"in the context of {context} tokens.",
                f"Shorten it{longer}.",
                code="context_length_exceeded",
            )

    def _submit(self, prompt: list[int], options: Mapping[str, Any], *, continues: bool) -> Generation:
        sampling = parse_sampling(options, self.codec.sampling_defaults)
        if not prompt:
            raise InputError("The prompt is empty.")
        self._check_length(len(prompt))
        vocabulary = self.plan.checkpoint.model.vocabulary
        for token in prompt:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise InputError(
                    f"The prompt holds the token id {token!r}; this model's run from 0 to {vocabulary - 1}."
                )
        room = self.plan.layout.context - len(prompt)
        request = Submit(
            id=next(self._ids),
            prompt=prompt,
            sampling=sampling,
            seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
            max_tokens=min(sampling.max_tokens or room, room),
            stop_tokens=frozenset() if sampling.ignore_eos else self.codec.stop_tokens,
        )
        stream = TextStream(self.codec.decode, prompt[-_PRECEDING_TOKENS:] if continues else ())
        generation = Generation(len(prompt), stream, StopScanner(sampling.stop), partial(self._release, request.id))
        generation._prompt_end = self.codec.decode(prompt[-_PRECEDING_TOKENS:])
        with self._lock:
            self._ready_leader().send(request)
            self._open[request.id] = generation
        return generation

    def _ready_leader(self) -> RankProcess:
        if self._ended or not self._leader:
            raise self._ended or InputError("The model is still starting.", code="not-ready")
        return self._leader

    def _release(self, request_id: int) -> None:
        with self._lock:
            if self._open.pop(request_id, None) and self._leader:
                self._leader.send(Cancel(request_id))

    # The supervisor's side.

    @property
    def working(self) -> bool:
        return bool(self._open or self._bandwidths or self.load.running or self.load.waiting)

    def attach(self, leader: RankProcess) -> None:
        self._leader = leader

    def deliver(self, rank: int, report: StepDone | Bandwidth) -> None:
        if isinstance(report, Bandwidth):
            if self._bandwidths:
                self._bandwidths.put((rank, report.bytes_per_second))
            return
        changed, self.load = report.load != self.load, report.load
        for output in report.outputs:
            with self._lock:
                # Rank 0 has already forgotten a finished request, so it needs no cancel.
                generation = self._open.pop(output.id, None) if output.finish else self._open.get(output.id)
            if generation:
                generation._receive(output)
                self.generated_tokens += 1
                if len(generation.tokens) == 1:
                    self.first_token_seconds = generation.first_token_seconds
        if changed:
            self._emit(LoadChanged(report.load))

    def end(self, cause: TplocalError) -> None:
        with self._lock:
            self._ended, abandoned, self._open = cause, self._open, {}
        for generation in abandoned.values():
            generation._finish(cause)
        if self._bandwidths:
            self._bandwidths.put(cause)
