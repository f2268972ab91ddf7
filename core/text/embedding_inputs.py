"""Turn an embedding request's texts into tokens, as sentence-transformers would."""

from functools import cached_property

from tplocal.core.errors import ContextOverflowError, InputError
from tplocal.core.spec.embedder import EmbedderSpec
from tplocal.core.text.codec import Codec
from tplocal.core.text.prompt_limit import MIN_CHAR_LIMIT

# A text up to this length is read whole. Where a longer one is cut, only the tokens of the last word change.
_WHOLE_TEXT_CHARS = 64 * 1024
_TOKENS_PER_CUT = 128
_MAX_BYTES_PER_CHAR = 4


class InputEncoder:
    """For one request. No input leaves it with more than `limit` tokens."""

    def __init__(self, codec: Codec, spec: EmbedderSpec, limit: int, truncate: bool, prompt_name: str | None) -> None:
        prompts = dict(spec.prompts)
        if prompt_name is not None and prompt_name not in prompts:
            remedy = f"Use {' or '.join(map(repr, prompts))}." if prompts else "It has none: leave prompt_name out."
            raise InputError(f"The model has no prompt named {prompt_name[:80]!r}.", remedy)
        self._codec = codec
        self._spec = spec
        self._limit = limit
        self._truncate = truncate
        self._prompt = spec.default_prompt if prompt_name is None else prompts[prompt_name]

    def num_unpooled_tokens(self) -> int:
        """The tokens at a text's start that the pooling leaves out."""
        if self._spec.pools_prompt or not self._prompt:
            return 0
        return len(self._frame[0]) + self._read(self._prompt)[1]

    def encode(self, given: str | list[int], name: str) -> list[int]:
        """Token ids get neither the prompt nor special tokens. `name` begins an error's message."""
        if isinstance(given, str):
            opening, closing = self._frame
            content, num_content_tokens = self._read(self._prompt + given)
            tokens = [*opening, *content, *closing]
            num_tokens = len(opening) + num_content_tokens + len(closing)
        else:
            tokens = given
            num_tokens = len(given)
        if not tokens:
            raise InputError(f"{name} is empty.", "Leave it out.")
        if num_tokens <= self._limit:
            return tokens
        if not self._truncate:
            about = "" if num_tokens == len(tokens) else "about "
            raise ContextOverflowError(
                f"{name} has {about}{num_tokens} tokens, and the model takes {self._limit}.",
                'Split it into shorter texts, or send "truncate": true to embed only its start.',
                prompt_tokens=num_tokens,
                context=self._limit,
            )
        return self._truncated(tokens)

    def _truncated(self, tokens: list[int]) -> list[int]:
        """The closing special tokens stay, since some models pool nothing else."""
        closing = self._frame[1] if self._codec.has_tokenizer else []
        if not 0 < len(closing) < self._limit or tokens[-len(closing) :] != closing:
            closing = []
        return tokens[: self._limit - len(closing)] + closing

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        bare = self._codec.encode("a", add_special_tokens=False)
        framed = self._codec.encode("a")
        start = next((index for index in range(len(framed)) if framed[index : index + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    def _read(self, text: str) -> tuple[list[int], int]:
        """The tokens of as much of the text as can matter, and the whole text's count, which is then an estimate."""
        enough_tokens = self._limit + _TOKENS_PER_CUT
        num_chars = _WHOLE_TEXT_CHARS
        while True:
            start = text[:num_chars].lower() if self._spec.lowercase else text[:num_chars]
            tokens = self._codec.encode(start, add_special_tokens=False, limit=num_chars * _MAX_BYTES_PER_CHAR)
            if num_chars >= len(text):
                return tokens, len(tokens)
            if len(tokens) >= enough_tokens or num_chars >= MIN_CHAR_LIMIT:
                return tokens, max(self._limit + 1, len(tokens) * len(text) // num_chars)
            num_chars *= 4
