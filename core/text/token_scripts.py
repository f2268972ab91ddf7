"""Sort a vocabulary by writing system, so that a draft head can take in a language's tokens before it has met them."""

import unicodedata

from tplocal.core.text.tokenizer import Tokenizer

_MAX_SCRIPT = 255


def token_scripts(tokenizer: Tokenizer) -> bytes:
    """A byte for each token id. Tokens with equal bytes have the same script, and 0 is ASCII, digits and symbols."""
    numbers = {"": 0}
    names = (_script(tokenizer.decode([token_id])) for token_id in range(tokenizer.size))
    return bytes(min(numbers.setdefault(name, len(numbers)), _MAX_SCRIPT) for name in names)


def _script(text: str) -> str:
    """The first word in the Unicode name of the first letter that is not ASCII, such as CYRILLIC or CJK."""
    for character in "" if text.isascii() else text:
        if character.isalpha() and not character.isascii():
            return unicodedata.name(character, "").partition(" ")[0]
    return ""
