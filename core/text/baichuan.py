"""Baichuan's tokenizer and chat format, which its repository defines only in code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tplocal.core.checkpoint.files import damaged
from tplocal.core.text.history.traits import Traits

_ROLE_TOKENS = {"user": 195, "assistant": 196}
TRAITS = Traits(
    system=True,
    system_before_result=True,
    repeats=frozenset(_ROLE_TOKENS),
    empty=frozenset(_ROLE_TOKENS),
    assistant_first=True,
    assistant_after_system=True,
    system_alone=True,
    assistant_last=True,
    no_user=True,
)


class SentencePieceTokenizer:
    """Used as it is. Converted as a Llama tokenizer, it would put a space before the first word."""

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise damaged(path, f"is not a usable tokenizer ({error})") from None
        self.size: int = self._processor.get_piece_size()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._processor.encode(text))

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._processor.decode([token for token in tokens if token < self.size]))

    def added_tokens(self) -> dict[str, bool]:
        return {}  # SentencePiece finds no control token in text

    def escaped_encoder(self, control: Collection[str]) -> "SentencePieceTokenizer":
        return self

    def for_llguidance(self) -> list[bytes]:
        def token_bytes(token: int) -> bytes:
            piece: str = self._processor.id_to_piece(token)
            if self._processor.is_byte(token):
                return bytes([int(piece[3:5], 16)])
            data = piece.replace("▁", " ").encode()
            special = self._processor.is_control(token) or self._processor.is_unknown(token)
            return b"\xff" + data if special else data

        return list(map(token_bytes, range(self.size)))

    def token_id(self, token: str) -> int | None:
        found = int(self._processor.piece_to_id(token))
        return None if self._processor.is_unknown(found) else found


def encode_chat(
    turns: Sequence[Mapping[str, Any]],
    answer_prefix: str,
    generation_config: Mapping[str, Any],
    encode: Callable[[str], list[int]],
    decode: Callable[[Sequence[int]], str],
) -> list[int]:
    """Each text is encoded alone. There is no BOS, no EOS between turns, and no marker before a system message."""
    markers = {role: generation_config.get(f"{role}_token_id", token) for role, token in _ROLE_TOKENS.items()}
    tokens = []
    for turn in [*turns, {"role": "assistant", "content": answer_prefix}]:
        if turn["role"] in markers:
            tokens.append(markers[turn["role"]])
        for token in encode(turn["content"]):
            if token in markers.values():  # they are ordinary pieces, which a text can name
                tokens += [each for char in decode([token]) for each in encode(char)]
            else:
                tokens.append(token)
    return tokens
