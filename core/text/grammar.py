"""Constrained decoding with llguidance: the vocabulary, and the matchers that give each token's bitmask."""

import copy
import re
from collections.abc import Mapping, Sequence

import llguidance

from tplocal.core.errors import InputError
from tplocal.core.text.parsers.reasoning import TaggedReasoning
from tplocal.core.text.tokenizer import Tokenizer
from tplocal.core.units import ceil_div


class GrammarMatcher:
    """One sequence's position in a grammar. Not thread-safe."""

    def __init__(self, matcher: llguidance.LLMatcher, subject: str = "schema") -> None:
        self._matcher = matcher
        self._subject = subject  # what the request gave, for an error

    @property
    def free_text(self) -> bool:
        """Whether this is a lazy grammar that is waiting for a call, and so allows any token."""
        return False

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._subject)

    def accept_token(self, token: int) -> None:
        self._matcher.consume_token(token)

    def bitmask(self) -> bytes:
        """The tokens that may come next: one bit each, least significant first."""
        mask = self._matcher.compute_bitmask()
        if error := self._matcher.get_error():
            raise unenforceable(self._subject, error)
        return mask


class LazyMatcher(GrammarMatcher):
    """Text is free until a trigger. A grammar then holds the call, and after its end the text is free again.

    Triggers are found in the text, as the parser finds them, whichever tokens spell them. White space is ignored.
    """

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        vocabulary: "Vocabulary",
        entries: Mapping[str, str],
        opener: str,
        reasoning: TaggedReasoning | None,
        prompt_end: str,
    ) -> None:
        """`entries` has each trigger, with the text that selects its alternative of the grammar.

        The trigger `opener` does not count in the reasoning, where a model may only be speaking of it.
        """
        super().__init__(matcher)
        self._at_start = matcher
        self._vocabulary = vocabulary
        self._entries = {_squeezed(trigger): entry for trigger, entry in entries.items()}
        self._triggers = tuple(sorted(self._entries, key=len, reverse=True))
        self._opener = _squeezed(opener)
        self._reasoning_tags = (_squeezed(reasoning.open), _squeezed(reasoning.close)) if reasoning else None
        self._in_reasoning = bool(reasoning and reasoning.is_open(prompt_end))
        self._in_call = False
        self._tail = b""  # the end of the output. Only at its start can this be no more than a tag
        self._tail_bytes = 1 + max(map(len, (*self._triggers, *(self._reasoning_tags or ()))))
        size = vocabulary.trie.vocab_size
        self._any_token = ((1 << size) - 1).to_bytes(ceil_div(size, 8), "little")

    @property
    def free_text(self) -> bool:
        return not self._in_call

    def copy(self) -> "LazyMatcher":
        twin = copy.copy(self)
        twin._at_start = self._at_start.deep_copy()
        twin._matcher = self._matcher.deep_copy()
        return twin

    def bitmask(self) -> bytes:
        return super().bitmask() if self._in_call else self._any_token

    def accept_token(self, token: int) -> None:
        if self._in_call:
            super().accept_token(token)
            self._in_call = not self._matcher.is_accepting()
            self._tail = b"\0"
            return
        text = self._vocabulary.token_bytes(token)
        for end in range(1, len(text) + 1):
            if not (byte := text[end - 1 : end]).isspace():
                self._tail = (self._tail + byte)[-self._tail_bytes :]
                self._follow_reasoning()
                if self._tail.endswith(self._triggers) and self._enter(text[end:]):
                    return

    def _follow_reasoning(self) -> None:
        if self._reasoning_tags:
            opening, closing = self._reasoning_tags
            self._in_reasoning = (self._in_reasoning or self._tail == opening) and not self._tail.endswith(closing)

    def _enter(self, rest: bytes) -> bool:
        """`rest` is what the token has after the trigger. If no call could go on so, this is none."""
        trigger = next(each for each in self._triggers if self._tail.endswith(each))
        if trigger == self._opener and self._in_reasoning:
            return False
        tokens = self._vocabulary.trie.greedy_tokenize(self._entries[trigger] + rest.decode(errors="replace"))
        matcher = self._at_start.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return False
        self._matcher = matcher
        self._in_call = not matcher.is_accepting()
        return True


def _squeezed(text: str) -> bytes:
    return b"".join(text.encode().split())


class Vocabulary:
    """The bytes of each token, in llguidance's trie. Building it takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens = [token for token in stop_tokens if token < size]
        source = tokenizer.for_llguidance()
        try:
            wrapped = source if isinstance(source, str) else llguidance.TokenizerWrapper(_ByteTable(source, tokenizer))
            self.trie = llguidance.LLTokenizer(wrapped, eos_token=self.stop_tokens or None)
        except ValueError as error:
            raise InputError(f"This model's tokenizer allows no schemas, forced calls or logprobs: {error}.") from None

    def token_bytes(self, token: int) -> bytes:
        return self.trie.decode_bytes([token]) if token < self.trie.vocab_size else b""

    def special_id(self, text: str) -> int | None:
        token = self._tokenizer.token_id(text)
        return token if token is not None and self.trie.is_special_token(token) else None


class _ByteTable:
    """What llguidance takes in place of a tokenizer.json."""

    eos_token_id = 0  # the real stop tokens are passed separately
    bos_token_id = None

    def __init__(self, tokens: list[bytes], tokenizer: Tokenizer) -> None:
        self.tokens = tokens
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first")
        return self._tokenizer.encode(text, add_special_tokens=False)


def unenforceable(subject: str, error: str) -> InputError:
    return InputError(f"The {subject} cannot be enforced: {_summarize(error)}.", code="unsupported_schema")


def _summarize(error: str) -> str:
    """One line for the user, from llguidance's report of many."""
    first = re.sub(r"^(at \S+ |failed to compile JSON schema: )+", "", error.partition("\n")[0])
    if first.endswith(":"):  # a regular expression's fault comes after a drawing of its position
        first += " " + " ".join(re.findall(r"(?m)^error: (.*)", error))
    return "no value satisfies it" if first == "NoExtensionBias" else first.partition(". Enable")[0][:300]
