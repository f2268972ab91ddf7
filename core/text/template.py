"""Chat templates, rendered as transformers renders them, by a pool of processes with limits (`template_worker`)."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tplocal.core.checkpoint.files import MAX_TEMPLATE_BYTES, read_text
from tplocal.core.errors import InputError, MachineError, StoppedError
from tplocal.core.fs import expanded, is_file
from tplocal.core.parent_process import own_import_path
from tplocal.core.protocol.channel import Channel, PeerGoneError
from tplocal.core.text.template_worker import RenderJob, RenderResult
from tplocal.core.units import format_bytes

# In CPU time. Most templates run for milliseconds, but some look through the whole conversation for each message:
# Gemma 4's takes seconds for 2,000 of them. So the allowance grows with the square of their number.
BASE_RENDER_SECONDS = 3.0
MAX_RENDER_SECONDS = 120.0
_SECONDS_PER_MESSAGE_PAIR = 1e-5
MAX_WORKERS = 4
# Only a worker that is frozen, or starved of the CPU, meets the deadline by the clock.
_CLOCK_SECONDS_PER_CPU_SECOND = 20
_DEFAULT_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}

# Takes messages and variables, and returns None where the template raises.
TryRender = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any]], str | None]


class ConversationRefusedError(InputError):
    """The template works, and has raised on this conversation or these variables."""


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tplocal.core.text.template_worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": own_import_path()},
                start_new_session=True,  # Ctrl+C is for the launcher alone
            )
        self._channel: Channel[RenderResult] = Channel(ours, RenderResult)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: RenderJob) -> RenderResult:
        self._channel.connection.settimeout(max(job.cpu_seconds, BASE_RENDER_SECONDS) * _CLOCK_SECONDS_PER_CPU_SECOND)
        try:
            self._channel.send(job)
            return self._channel.receive()
        except PeerGoneError:
            self.close()
        if self._process.returncode == -signal.SIGPROF:
            return RenderResult("exceeded", f"it ran for more than {job.cpu_seconds:.3g} s".encode())
        message = f"The process that runs the chat template was lost, with status {self._process.returncode}."
        raise MachineError(message, "Try again, and check that the host has free memory.", code="template-lost")

    def kill(self) -> None:
        """From any thread."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._channel.connection.close()


class _WorkerPool:
    """A worker takes a tenth of a second to start, so one stays between jobs. More serve only while it is busy."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, threading.Event] = {}  # with the event that cancels its job
        self._lock = threading.Lock()
        self._places = threading.Semaphore(MAX_WORKERS)
        self._num_jobs = 0  # running, or waiting for a place

    @property
    def in_use(self) -> bool:
        with self._lock:
            return bool(self._idle or self._num_jobs)

    def run(self, job: RenderJob, cancelled: threading.Event) -> RenderResult:
        with self._lock:
            self._num_jobs += 1
        try:
            with self._places:
                return self._run_in_place(job, cancelled)
        finally:
            with self._lock:
                self._num_jobs -= 1
            self.shrink(to=self._num_jobs + 1)

    def _run_in_place(self, job: RenderJob, cancelled: threading.Event) -> RenderResult:
        if cancelled.is_set():
            raise StoppedError
        try:
            worker = self._take_idle() or _Worker()
        except OSError as error:
            message = f"The process that runs the chat template cannot start: {error.strerror}."
            raise MachineError(message, "Try again, or raise the limit with ulimit.", code="template-lost") from None
        try:
            with self._lock:
                self._busy[worker] = cancelled
            self.kill_cancelled()  # in case it was cancelled just now
            result = worker.run(job)
        except BaseException:  # also Ctrl+C, after which the next job would read this one's result
            worker.close()
            if cancelled.is_set():
                raise StoppedError from None
            raise
        finally:
            with self._lock:
                self._busy.pop(worker, None)
        if result.outcome != "exceeded" and not cancelled.is_set():
            with self._lock:
                self._idle.append(worker)
        else:
            worker.close()
        return result

    def _take_idle(self) -> _Worker | None:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.alive:
                    return worker
                worker.close()
        return None

    def kill_cancelled(self) -> None:
        with self._lock:
            for worker, cancelled in self._busy.items():
                if cancelled.is_set():
                    worker.kill()

    def shrink(self, to: int) -> None:
        with self._lock:
            while len(self._idle) > to:
                self._idle.pop(0).close()


_POOL = _WorkerPool()


def end_idle_workers() -> None:
    """A later render starts a new one."""
    _POOL.shrink(to=0)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        encoded = source.encode(errors="replace")
        if len(encoded) > MAX_TEMPLATE_BYTES:
            raise _unusable(f"it is larger than the limit of {format_bytes(MAX_TEMPLATE_BYTES)}")
        self.source = encoded.decode()
        self._defaults: dict[str, Any] = {**special_tokens, **_DEFAULT_VARIABLES}
        self._closed = threading.Event()

    def close(self) -> None:
        """Renders that run, wait or come later raise `StoppedError`."""
        self._closed.set()
        _POOL.kill_cancelled()

    @contextmanager
    def probing(self) -> Iterator[TryRender]:
        """Raises if the template cannot run. It leaves no new process behind, since there may never be a chat.

        All probes share one render's CPU time. Those that come after it is spent count as refused.
        """
        was_in_use = _POOL.in_use
        seconds_left = BASE_RENDER_SECONDS

        def try_render(messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str | None:
            nonlocal seconds_left
            if not seconds_left:
                return None
            job = self._job(messages, variables)
            job.cpu_seconds = min(job.cpu_seconds, seconds_left)
            result = _POOL.run(job, self._closed)
            seconds_left = 0 if result.outcome == "exceeded" else min(seconds_left, result.cpu_seconds_left)
            return result.text.decode(errors="surrogatepass") if result.outcome == "rendered" else None

        try:
            self._check()
            yield try_render
        finally:
            if not was_in_use:
                end_idle_workers()

    def _check(self) -> None:
        """Some templates run only with a list of parts as content, and some only with a list of tools."""
        reason = None
        for content, tools in (("Hello", None), ([{"type": "text", "text": "Hello"}], None), ("Hello", ())):
            result = _POOL.run(self._job([{"role": "user", "content": content}], {"tools": tools}), self._closed)
            if result.outcome in ("rendered", "refused"):
                self._defaults["tools"] = tools
                return
            reason = reason or result.text.decode()
            if result.outcome == "exceeded":
                break
        raise _unusable(reason)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        """The template has passed its check at launch, so what goes wrong here is due to the request."""
        result = _POOL.run(self._job(messages, variables or {}), self._closed)
        text = result.text.decode(errors="surrogatepass")
        if result.outcome == "exceeded":
            message = f"This request is too large to be written as a prompt: {text}."
            raise InputError(message, "Shorten the conversation.", code="template-refused")
        if result.outcome != "rendered":
            message = f"This request cannot be written as a prompt: {text}"
            remedy = "Check its chat_template_kwargs and its messages."
            raise ConversationRefusedError(message, remedy, code="template-refused")
        return text

    def _job(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> RenderJob:
        try:
            encoded = json.dumps({**self._defaults, **variables, "messages": messages}, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"A conversation may hold only text, numbers, lists and mappings: {error}.") from None
        cpu_seconds = BASE_RENDER_SECONDS + _SECONDS_PER_MESSAGE_PAIR * len(messages) ** 2
        return RenderJob(self.source, encoded, min(cpu_seconds, MAX_RENDER_SECONDS))


def _plain(value: object) -> object:
    """The Python API takes any mapping and any sequence."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def template_from_option(option: str) -> str:
    """--chat-template takes a template's source, or the path of a file that holds one."""
    if "{{" in option or "{%" in option:
        return option
    path = expanded(option)
    if not is_file(path):
        remedy = "Give --chat-template a Jinja file, or a template's text."
        raise InputError(f"There is no file named {option}.", remedy)
    return read_text(path, MAX_TEMPLATE_BYTES)


def _unusable(reason: object) -> InputError:
    return InputError(
        f"The model's chat template cannot be used: {reason}.",
        "Restore it from the model's publisher, or give another with --chat-template FILE.",
        code="bad-template",
    )
