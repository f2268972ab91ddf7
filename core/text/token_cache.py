"""Tokenize only the new turns of a conversation. All of an agent's prompt would take longer than its prefill does.

A tokenizer cuts its text at special tokens before anything else, so what lies between two of them is encoded alone.
"""

import re
from array import array
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import pairwise
from threading import Lock

from tplocal.core.errors import ContextOverflowError
from tplocal.core.text.prompt_limit import MAX_CHARS_PER_TOKEN
from tplocal.core.text.tokenizer import Encoder
from tplocal.core.units import MIB

# About a million tokens. An entry's own objects count as so many characters.
_MAX_CHARS = 4 * MIB
_ENTRY_CHARS = 100
# A token may be set to swallow the space before it, or to match only as a whole word.
_PROBES = ("a", "a \n ")


def can_cut_before(encoder: Encoder, text: str, token: int) -> bool:
    alone = encoder.encode(f"{text}b", False)
    return alone[:1] == [token] and all(
        encoder.encode(f"{before}{text}b", False) == encoder.encode(before, False) + alone for before in _PROBES
    )


class TokenCache:
    """An LRU cache of segments, each from one delimiter up to the next. Any thread may call it."""

    def __init__(self, delimiters: Mapping[str, int], encode: Callable[[str, int], list[int]]) -> None:
        """`encode` takes a text and a limit, as `encode_within` does."""
        self._pattern = re.compile("|".join(map(re.escape, delimiters))) if delimiters else None
        self._delimiter_ids = frozenset(delimiters.values())
        self._encode = encode
        self._segments: OrderedDict[str, array[int]] = OrderedDict()
        self._num_chars = 0
        self._lock = Lock()

    def encode(self, text: str, limit: int) -> list[int]:
        if self._pattern is None or len(text) > limit * MAX_CHARS_PER_TOKEN:
            return self._encode(text, limit)
        starts = [match.start() for match in self._pattern.finditer(text)]
        segments = [text[start:stop] for start, stop in pairwise([0, *starts, len(text)]) if start < stop]
        with self._lock:
            known = {segment: self._segments[segment] for segment in segments if segment in self._segments}
        new = [segment for segment in dict.fromkeys(segments) if segment not in known]
        try:
            encoded = self._split(self._encode("".join(new), limit))
        except ContextOverflowError:  # its figures must be those of the whole prompt
            return self._encode(text, limit)
        if len(encoded) != len(new):  # a longer token took in a delimiter, or a first segment gave no token
            return self._encode(text, limit)
        known.update(zip(new, encoded, strict=True))
        self._remember(known)
        tokens = array("i")
        for segment in segments:
            tokens += known[segment]
        return tokens.tolist()

    def _split(self, tokens: list[int]) -> list["array[int]"]:
        starts = [index for index, token in enumerate(tokens) if token in self._delimiter_ids]
        return [array("i", tokens[start:stop]) for start, stop in pairwise([0, *starts, len(tokens)]) if start < stop]

    def _remember(self, segments: Mapping[str, "array[int]"]) -> None:
        with self._lock:
            for segment, tokens in segments.items():
                if self._segments.pop(segment, None) is None:
                    self._num_chars += len(segment) + _ENTRY_CHARS
                self._segments[segment] = tokens
            while self._num_chars > _MAX_CHARS:
                oldest, _ = self._segments.popitem(last=False)
                self._num_chars -= len(oldest) + _ENTRY_CHARS
