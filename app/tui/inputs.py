"""Text boxes that a paste cannot fill with control characters. Textual's own handler then inserts the cleaned text."""

from textual import events
from textual.widgets import Input, TextArea

from tplocal.core.text.printable import printable


def _clean(event: events.Paste) -> None:
    # Terminals send a pasted line break as a carriage return.
    event.text = printable(event.text.replace("\r\n", "\n").replace("\r", "\n"))


class LiteralInput(Input):
    def _on_paste(self, event: events.Paste) -> None:
        _clean(event)


class LiteralArea(TextArea):
    async def _on_paste(self, event: events.Paste) -> None:
        _clean(event)
