"""A conversation on stdin and stdout."""

import select
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tplocal.app.console import print_failure, say
from tplocal.app.wording import reply_figures
from tplocal.core.errors import InputError
from tplocal.core.generation import Generation
from tplocal.core.session import Session
from tplocal.core.text.printable import printable

_PIPE_SECONDS = 0.5


def piped_text(*, wait: bool) -> str:
    """Without `wait`, a pipe that stays silent is ignored: a parent program may never close it."""
    if sys.stdin.isatty() or not (wait or select.select([sys.stdin], [], [], _PIPE_SECONDS)[0]):
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError("The piped input is not UTF-8 text.") from None


class PlainChat:
    def __init__(self, session: Session, sampling: Mapping[str, Any], system: str | None) -> None:
        self._session = session
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        self._history = list(self._opening)

    def answer(self, question: str) -> Generation:
        turn = {"role": "user", "content": question}
        generation = self._session.requests.converse([*self._history, turn], self._sampling)
        try:
            for text in generation:
                # A pipe gets the exact text; a terminal must not get escape sequences.
                print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        except KeyboardInterrupt:
            generation.cancel()
        finally:
            if generation.text or generation.finish_reason:
                print(flush=True)
        if generation.text:
            self._history += [turn, {"role": "assistant", "content": generation.text}]
        return generation

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)

        say("Ctrl+C stops an answer, /new starts again, Ctrl+D quits.")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while True:
            try:
                question = input("\n> ").strip()
            except (EOFError, KeyboardInterrupt):
                return say("")
            if question == "/new":
                self._history = list(self._opening)
            elif question:
                try:
                    say(f"[{reply_figures(self.answer(question))}]")
                except InputError as error:
                    print_failure(error)
