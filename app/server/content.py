"""A message's content as text. Clients send their history again with each request, so no part of it is refused."""

from typing import Any

import msgspec

from tplocal.app.server.bodies import Json

Content = str | list[Json | str] | Json | None

# By a word in a part's type, as in `input_image`, `image_url` and `computer_screenshot`.
_MEDIA = {
    "image": "An image",
    "screenshot": "An image",
    "audio": "An audio clip",
    "video": "A video",
    "file": "A file",
    "upload": "A file",
    "document": "A document",
}
_TEXT_KEYS = ("title", "url", "context", "text", "refusal", "content", "stdout", "stderr", "error_code")
# Claude Code opens with this line, which is not for the model and changes so often that no prefix would be reused.
_BILLING_LINE = "x-anthropic-billing-header:"


def text_of(content: Any) -> str:
    """Media become a short note. Of a part of an unknown type, whatever text it has is kept."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict) and isinstance(content.get("type"), str):
        return _part_text(content)
    return json_text(content)


def result_text(content: Any) -> str:
    """A tool's result that is one object is its data, although that may have a key named type."""
    is_data = isinstance(content, dict) and not content.keys() & {"text", "image_url", "source", "data"}
    return json_text(content) if is_data else text_of(content)


def system_text(content: Any) -> str:
    text = text_of(content)
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _part_text(part: Json) -> str:
    values = [part.get(key) for key in _TEXT_KEYS]
    if isinstance(resource := part.get("resource"), dict):  # MCP's, which has either a text or a blob
        values += [resource.get("uri"), resource.get("text")]
    if part.get("json") is not None:  # data, even if it has a key named type
        values.append(json_text(part["json"]))
    source = part.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):  # Anthropic's plain document
        return text_of([*values, source.get("data"), source.get("content")])
    medium = next((_MEDIA[word] for word in part["type"].split("_") if word in _MEDIA), None)
    if medium is None or part.get("text"):
        return text_of(values)
    file = part["file"] if isinstance(part.get("file"), dict) else part
    name = text_of(file.get("filename") or file.get("title"))
    label = f"{medium} ({name})" if name else medium
    return f"[{label} was left out: this model reads only text.]"
