"""What a screen may ask of the application."""

from dataclasses import dataclass

from textual.message import Message

from tplocal.core.settings import Settings


@dataclass
class Launch(Message):
    settings: Settings


class ShowSetup(Message):
    pass


class ShowRun(Message):
    pass
