"""A checkpoint's side of a conversation: its tokenizer, chat format, stop tokens and defaults."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.files import read_optional_json, read_text
from tplocal.core.checkpoint.text_files import MAX_TEMPLATE_BYTES, template_source
from tplocal.core.errors import InputError
from tplocal.core.paths import expanded, is_file
from tplocal.core.sampling import model_defaults
from tplocal.core.text import baichuan
from tplocal.core.text.template import ChatTemplate, ConversationRefusedError
from tplocal.core.text.tokenizer_file import load_tokenizer, special_tokens

Message = Mapping[str, Any]


class Codec:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        """`chat_template` is a template's text, and replaces the model's own."""
        folder, family = checkpoint.folder, checkpoint.model.family
        special = special_tokens(folder, family)
        self._generation = read_optional_json(folder / "generation_config.json")
        self._tokenizer = load_tokenizer(folder, family)
        source = chat_template or template_source(folder)
        self._template = ChatTemplate(source, special) if source else None
        self.can_chat = self._template is not None or family == "baichuan"
        self.sampling_defaults = model_defaults(self._generation)
        if self._template:
            # A template that cannot run is refused now, not after the model has loaded.
            with suppress(ConversationRefusedError):
                self._template.render([{"role": "user", "content": "Hello"}])

        # Each of these may know a stop token that the others lack.
        configs = (checkpoint.config, checkpoint.config.get("text_config"), self._generation)
        stops = [token for each in configs if isinstance(each, dict) for token in _ids(each.get("eos_token_id"))]
        if self._tokenizer and "eos_token" in special:
            stops += _ids(self._tokenizer.token_id(special["eos_token"]))
        self.stop_tokens = frozenset(stops)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InputError(
                "The model has no tokenizer.", "Add its tokenizer.json to its folder.", code="no-tokenizer"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode text.") from None
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not messages:
            raise InputError("A conversation needs at least one message.")
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError("Every message needs a role and a content, both of them text.")
        if not self.can_chat:
            remedy = "Use plain completion, or launch with --chat-template FILE."
            raise InputError("The model has no chat template.", remedy, code="no-chat-template")
        pieces = (
            [self._template.render(messages)] if self._template else baichuan.chat_pieces(messages, self._generation)
        )
        # A chat format writes its own BOS.
        parts = (self.encode(each, add_special_tokens=False) if isinstance(each, str) else [each] for each in pieces)
        return [token for part in parts for token in part]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""


def given_template(option: str) -> str:
    if "{{" in option or "{%" in option:
        return option
    if not is_file(path := expanded(option)):
        raise InputError(
            f"There is no file named {option}.", "Give --chat-template a Jinja file, or a template's text."
        )
    return read_text(path, MAX_TEMPLATE_BYTES)


def _ids(value: object) -> list[int]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is int and 0 <= item < 2**31]
