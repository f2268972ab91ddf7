"""What one answer may sample next: its grammar's bitmask, with budget forcing laid over it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
    """Not thread-safe, but the scheduler holds the sequence back until each bitmask has arrived."""

    def __init__(
        self, codec: Codec, vocab_size: int, grammar: "GrammarMatcher | None", budget: ThinkingBudget | None
    ) -> None:
        self._grammar = grammar
        self._forcing = _BudgetForcing(codec, budget) if budget else None
        self._num_bytes = ceil_div(vocab_size, 8)
        self._num_seen = 0
        # So many output tokens need no bitmask, and run at full speed.
        self.starts_at = budget.num_tokens if budget and not grammar else 0

    def bitmask(self, output_tokens: Sequence[int]) -> bytes | None:
        """For the token after these. None once nothing will be constrained again."""
        for token in output_tokens[self._num_seen :]:
            if self._grammar:
                self._grammar.accept_token(token)
            if self._forcing:
                self._forcing.accept_token(token)
        self._num_seen = len(output_tokens)

        if self._grammar:
            # A model's vocabulary is often padded beyond its tokenizer's.
            allowed = self._grammar.bitmask().ljust(self._num_bytes, b"\0")
        elif self._forcing and not self._forcing.finished:
            allowed = b"\xff" * self._num_bytes
        else:
            return None
        forced = self._forcing.next_token() if self._forcing else None
        # A grammar refuses the closing marker inside a character. It is then tried again a token later.
        if forced is None or not allowed[forced // 8] >> forced % 8 & 1:
            return allowed
        return (1 << forced).to_bytes(len(allowed), "little")


class _BudgetForcing:
    """Once the budget is spent, the reasoning's closing marker is forced token by token."""

    def __init__(self, codec: Codec, budget: ThinkingBudget) -> None:
        self._detokenizer = IncrementalDetokenizer(codec.decode)
        self._parser = budget.new_parser()
        self._marker = codec.encode(self._parser.reasoning_end or "", add_special_tokens=False)
        self._tokens_left = budget.num_tokens
        self._pending: deque[int] = deque()  # the rest of a marker that is being forced

    @property
    def finished(self) -> bool:
        return not self._marker or self._parser.in_reasoning is False

    def accept_token(self, token: int) -> None:
        self._tokens_left -= 1
        if self._pending and self._pending.popleft() != token:
            self._pending.clear()
        if not self.finished:
            self._parser.push(self._detokenizer.push(token))

    def next_token(self) -> int | None:
        if not self._pending and self._tokens_left <= 0 and self._parser.in_reasoning:
            self._pending.extend(self._marker)
        return self._pending[0] if self._pending else None
