"""The box to type in."""

from dataclasses import dataclass

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from tplocal.core.text.printable import printable


class LiteralArea(TextArea):
    async def _on_paste(self, event: events.Paste) -> None:
        # Terminals send a pasted line break as a carriage return. Textual runs TextArea's handler next.
        event.text = printable(event.text.replace("\r\n", "\n").replace("\r", "\n"))


class ChatInput(LiteralArea):
    @dataclass
    class Sent(Message):
        text: str

    def __init__(self) -> None:
        placeholder = "Type a message. Enter sends, Ctrl+J starts a new line"
        super().__init__(placeholder=placeholder, classes="panel", highlight_cursor_line=False)

    async def _on_key(self, event: events.Key) -> None:
        if event.key in ("enter", "ctrl+j", "shift+enter", "alt+enter"):
            event.stop()
            event.prevent_default()
            if event.key != "enter":
                self.insert("\n")
            elif self.text.strip():
                self.post_message(self.Sent(self.text))
