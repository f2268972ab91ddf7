"""Tokenize a prompt in bounded memory. A tokenizer takes up to 400 bytes for each byte that it is given at once."""

import threading

from tplocal.core.errors import ContextOverflowError, InputError
from tplocal.core.text.tokenizer import Encoder
from tplocal.core.units import MIB

# Real text averages 2 to 6 characters a token. Only runs of spaces or dashes pack more.
MAX_CHARS_PER_TOKEN = 16
MIN_CHAR_LIMIT = MIB
_SHORT_TEXT_BYTES = 64 * 1024
_PIECE_CHARS = 16 * 1024
# A cut changes the tokens only next to it. With this margin, a text that fits is never refused by its pieces' count,
# and one that barely does not is refused later, with its exact count.
_MARGIN = 1.25
_TOKENS_PER_CUT = 8

# Long texts take turns, so that their memory does not add up. Short ones never wait.
_LONG_TEXT_LOCK = threading.Lock()


def encode_within(tokenizer: Encoder, text: str, limit: int, *, add_special_tokens: bool) -> list[int]:
    """Raises as soon as the text's start is clearly past `limit` tokens. The result may still be a little longer."""
    if len(text) > max(limit * MAX_CHARS_PER_TOKEN, MIN_CHAR_LIMIT):
        message = f"The text has {len(text)} characters, far more than fit into {limit} tokens."
        raise _too_long(message, max(limit + 1, len(text) // MAX_CHARS_PER_TOKEN), limit)
    try:
        num_bytes = len(text.encode())
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid Unicode text.") from None
    if num_bytes <= _SHORT_TEXT_BYTES:
        return tokenizer.encode(text, add_special_tokens)
    if num_bytes > limit:
        _check_by_pieces(tokenizer, text, limit)
    with _LONG_TEXT_LOCK:
        return tokenizer.encode(text, add_special_tokens)


def _check_by_pieces(tokenizer: Encoder, text: str, limit: int) -> None:
    num_tokens = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        num_tokens += len(tokenizer.encode(piece, False)) - _TOKENS_PER_CUT
        if num_tokens > limit * _MARGIN:
            estimate = num_tokens * len(text) // (start + len(piece))
            message = f"The text has {len(text)} characters, about {estimate} tokens, and only {limit} fit."
            raise _too_long(message, estimate, limit)


def _too_long(message: str, num_tokens: int, limit: int) -> InputError:
    return ContextOverflowError(message, "Shorten it.", prompt_tokens=num_tokens, context=limit)
