"""The conversation: what has been said, and the box to type in."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar

from markdown_it import MarkdownIt
from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.message import Message
from textual.widgets import Markdown, Static, TextArea

from tplocal.app.plan_view import plain
from tplocal.app.tui.background import in_background
from tplocal.app.wording import reply_figures
from tplocal.core.errors import TplocalError
from tplocal.core.generation import Generation
from tplocal.core.session import Session
from tplocal.core.text.printable import printable

# Tokens gather for this long between redraws, so that typing stays smooth under a fast stream.
_REDRAW_SECONDS = 0.05


class ChatInput(TextArea):
    @dataclass
    class Sent(Message):
        text: str

    async def _on_key(self, event: events.Key) -> None:
        if event.key in ("enter", "ctrl+j", "shift+enter"):
            event.stop()
            event.prevent_default()
            if event.key != "enter":
                self.insert("\n")
            elif self.text.strip():
                self.post_message(self.Sent(self.text))


class ChatPanel(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "Stop reply"),
        Binding("ctrl+n", "new_chat", "New chat"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._generation: Generation | None = None
        self._answering = self._cancelled = False
        self.history: list[dict[str, str]] = []

    def compose(self) -> ComposeResult:
        self._transcript = VerticalScroll(id="messages", classes="panel")
        self._transcript.border_title = "Chat"
        yield self._transcript
        yield ChatInput(
            placeholder="Enter sends, Ctrl+J starts a new line", classes="panel", highlight_cursor_line=False
        )

    def note(self, text: str, style: str = "figures") -> None:
        self._transcript.mount(Static(plain(text), classes=style))

    @on(ChatInput.Sent)
    def _send(self, message: ChatInput.Sent) -> None:
        if self._answering:
            self.notify("Wait for the reply, or stop it with Esc.")
            return
        self._answering, self._cancelled = True, False
        self.query_one(ChatInput).clear()
        self.note(message.text, "question")
        self._transcript.anchor()
        self._answer(message.text)

    @work
    async def _answer(self, question: str) -> None:
        turn = {"role": "user", "content": question}
        self._generation = None
        try:
            # A question typed while the model loads waits for it.
            generation = await in_background(
                lambda: self._session.wait_until_ready().converse([*self.history, turn], {})
            )
            self._generation = generation
            if self._cancelled:
                generation.cancel()
            await self._stream(generation)
            self.note(reply_figures(generation))
        except TplocalError as error:
            full = error.code == "context_length_exceeded" and self.history
            self.note(f"{error.message} Ctrl+N starts a new chat." if full else str(error), "failure")
            box = self.query_one(ChatInput)
            if not box.text:
                box.insert(question)
        finally:
            # Many templates refuse two user turns in a row, so a question without an answer is dropped.
            if self._generation and self._generation.text:
                self.history += [turn, {"role": "assistant", "content": self._generation.text}]
            self._answering = False

    async def _stream(self, generation: Generation) -> None:
        # With HTML on, a tag in the answer would vanish from the screen.
        reply = Markdown(open_links=False, parser_factory=lambda: MarkdownIt("gfm-like", {"html": False}))
        await self._transcript.mount(reply)
        async for text in generation:
            await reply.append(printable(text))
            await asyncio.sleep(_REDRAW_SECONDS)

    def action_cancel(self) -> None:
        self._cancelled = True
        if self._generation:
            self._generation.cancel()

    def action_new_chat(self) -> None:
        if self._answering:
            self.notify("Stop the reply first, with Esc.")
            return
        self.history = []
        self._transcript.remove_children()
