"""A checkpoint's side of a conversation: its tokenizer, chat template, stop tokens and defaults."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.files import read_optional_json, read_text
from tplocal.core.errors import InputError, Problem
from tplocal.core.sampling import model_defaults
from tplocal.core.text.template import MAX_TEMPLATE_BYTES, ChatTemplate
from tplocal.core.text.tokenizer_file import load_tokenizer

Message = Mapping[str, Any]


class Codec:
    def __init__(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.folder
        config = read_optional_json(folder / "tokenizer_config.json")
        generation = read_optional_json(folder / "generation_config.json")
        special = _special_tokens(read_optional_json(folder / "special_tokens_map.json")) | _special_tokens(config)
        self._tokenizer = load_tokenizer(folder, config)
        source = _template_source(folder, config)
        self._template = ChatTemplate(source, special) if source else None
        self.sampling_defaults = model_defaults(generation)

        # Each of the three files may know a stop token that the others lack.
        stops = [*_ids(checkpoint.config.get("eos_token_id")), *_ids(generation.get("eos_token_id"))]
        if self._tokenizer and "eos_token" in special:
            stops += _ids(self._tokenizer.token_to_id(special["eos_token"]))
        self.stop_tokens = frozenset(stops)

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    def problems(self) -> Iterator[Problem]:
        if self._tokenizer is None:
            yield Problem(
                "no-tokenizer", "warning", "The model has no tokenizer, so it takes and gives token ids only."
            )
        elif self._template is None:
            message = "The model has no chat template, so it continues text instead of answering."
            yield Problem(
                "no-chat-template", "warning", message, "For a conversation, choose its Instruct or Chat release."
            )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InputError(
                "The model has no tokenizer.", "Send token ids, or add its tokenizer.json.", code="no-tokenizer"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode text.") from None
        # The batch form releases the GIL, so a long prompt does not hold up other streams.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not messages:
            raise InputError("A conversation needs at least one message.")
        if self._template is None:
            raise InputError("The model has no chat template.", "Use plain completion.", code="no-chat-template")
        # The template writes its own BOS.
        return self.encode(self._template.render(messages), add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)) if self._tokenizer else ""


def _ids(value: object) -> list[int]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is int and 0 <= item < 2**31]


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in contents.items() if name.endswith("_token") and isinstance(value, str)}


def _template_source(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja", MAX_TEMPLATE_BYTES)
    source = config.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    return source if isinstance(source, str) else None
