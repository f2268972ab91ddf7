"""Lead Codex to compact its history when a turn runs out of room.

Codex compacts only by the usage in a completed response. An incomplete response ends its turn, and an overflow error
also sets its count of tokens to zero, so that every later request of the thread overflows too. A turn is therefore
told in Codex's own terms: a completed response with the true usage and `end_turn: false`, after which it compacts
and goes on. Its request for the summary still gets the error, at which it drops its oldest item and asks again.
"""

from collections import deque
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

_REMEMBERED_TURNS = 256


class _TurnMetadata(Struct):
    turn_id: Annotated[str, Meta(min_length=1, max_length=128)]
    request_kind: str


def codex_turn(client_metadata: Any) -> str | None:
    """The id of the turn, if the request is an ordinary step of Codex."""
    text = client_metadata.get("x-codex-turn-metadata") if isinstance(client_metadata, dict) else None
    if isinstance(text, str):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            metadata = msgspec.json.decode(text, type=_TurnMetadata)
            return metadata.turn_id if metadata.request_kind == "turn" else None
    return None


class CodexTurns:
    """A turn is sent on once in a row. Where compaction cannot help, it would otherwise ask for ever."""

    def __init__(self) -> None:
        self._out_of_room: deque[str] = deque(maxlen=_REMEMBERED_TURNS)

    def send_on(self, turn: str | None) -> bool:
        """Notes that a step ran out of room, and returns whether to ask for another."""
        if turn is None or turn in self._out_of_room:
            return False
        self._out_of_room.append(turn)
        return True

    def had_room(self, turn: str | None) -> None:
        if turn is not None and turn in self._out_of_room:
            self._out_of_room.remove(turn)
