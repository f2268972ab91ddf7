"""What one answer may sample next: its grammar's bitmask, with budget forcing laid over it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tplocal.core.errors import InputError
from tplocal.core.text.codec import Codec
from tplocal.core.text.detokenizer import IncrementalDetokenizer
from tplocal.core.text.parsers.output_parser import OutputParser
from tplocal.core.units import ceil_div

if TYPE_CHECKING:
    from tplocal.core.text.grammar import GrammarMatcher


@dataclass(frozen=True)
class ThinkingBudget:
    num_tokens: int
    new_parser: Callable[[], OutputParser]


class Constraint:
    """The scheduler holds the sequence back until each `bitmask` has arrived, but not for `draft_bitmasks`."""

    def __init__(
        self, codec: Codec, vocab_size: int, grammar: "GrammarMatcher | None", budget: ThinkingBudget | None
    ) -> None:
        self._grammar = grammar
        self._forcing = _BudgetForcing(codec, budget) if budget else None
        self._num_bytes = ceil_div(vocab_size, 8)
        self._num_seen = 0
        self._allowed = b""  # by the grammar, after those tokens
        self._lock = threading.Lock()  # a round that came too late may still be copying the grammar
        # So many output tokens need no bitmask, and run at full speed.
        self.starts_at = budget.num_tokens if budget and not grammar else 0

    def bitmask(self, output_tokens: Sequence[int]) -> bytes | None:
        """For the token after these. None once nothing will be constrained again."""
        with self._lock:
            return self._advance(output_tokens)

    def draft_bitmasks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        """For the token after each draft, as far as the drafts are allowed and no thinking budget could act.

        They follow the tokens of the latest `bitmask`, and are tried on a copy. A rollback would be a little quicker,
        but a matcher never recovers from an error, and a draft must not end an answer that would not have gone there.
        """
        with self._lock:
            if not self._grammar:
                return []
            grammar = self._grammar.copy()
            allowed = self._allowed
            num_seen = self._num_seen
            if self._forcing and not self._forcing.finished:
                draft_tokens = draft_tokens[: max(self._forcing.tokens_left - 1, 0)]
        bitmasks = []
        with suppress(InputError):
            for token in draft_tokens:
                if not _allows(allowed, token) or self._num_seen != num_seen:  # or the round has gone on without them
                    break
                grammar.accept_token(token)
                allowed = self._padded(grammar.bitmask())
                bitmasks.append(allowed)
        return bitmasks

    def _advance(self, output_tokens: Sequence[int]) -> bytes | None:
        for token in output_tokens[self._num_seen :]:
            if self._grammar:
                self._grammar.accept_token(token)
            if self._forcing:
                self._forcing.accept_token(token)
        self._num_seen = len(output_tokens)

        if self._grammar:
            allowed = self._allowed = self._padded(self._grammar.bitmask())
        elif self._forcing and not self._forcing.finished:
            allowed = b"\xff" * self._num_bytes
        else:
            return None
        forced = self._forcing.next_token() if self._forcing else None
        # A grammar refuses the closing marker inside a character. It is then tried again a token later.
        if forced is None or not _allows(allowed, forced):
            return allowed
        return (1 << forced).to_bytes(len(allowed), "little")

    def _padded(self, bitmask: bytes) -> bytes:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return bitmask.ljust(self._num_bytes, b"\0")


def _allows(bitmask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(bitmask) and bool(bitmask[token // 8] >> token % 8 & 1)


class _BudgetForcing:
    """Once the budget is spent, the reasoning's closing marker is forced token by token."""

    def __init__(self, codec: Codec, budget: ThinkingBudget) -> None:
        self._detokenizer = IncrementalDetokenizer(codec.decode)
        self._parser = budget.new_parser()
        self._marker = codec.encode(self._parser.reasoning_end or "", add_special_tokens=False)
        self.tokens_left = budget.num_tokens
        self._pending: deque[int] = deque()  # the rest of a marker that is being forced

    @property
    def finished(self) -> bool:
        return not self._marker or self._parser.in_reasoning is False

    def accept_token(self, token: int) -> None:
        self.tokens_left -= 1
        if self._pending and self._pending.popleft() != token:
            self._pending.clear()
        if not self.finished:
            self._parser.push(self._detokenizer.push(token))

    def next_token(self) -> int | None:
        if not self._pending and self.tokens_left <= 0 and self._parser.in_reasoning:
            self._pending.extend(self._marker)
        return self._pending[0] if self._pending else None
