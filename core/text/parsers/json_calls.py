"""Calls and arguments that are written in JSON, or nearly so. Strings stream, and other values wait to be typed.

What is passed on is always the start of a valid JSON object, since some clients parse it as it arrives.
"""

import re
from contextlib import suppress
from typing import Any

from tplocal.core.text.parsers.parts import Call, CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner, Sink
from tplocal.core.text.parsers.schema import Schema
from tplocal.core.text.parsers.values import as_json, conform, json_escaped, read_literal, typed_json

_SCALAR = re.compile(r"""[^\s,:\]}<"]*""")
_PLAIN_KEY = re.compile(r"[\w$.-]+")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")
_END_OF_STATEMENT = re.compile(r"[ );]*")
_QUOTES = ('"', "'")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json(scanner: Scanner) -> Scan[str | None]:
    """One value's text, delimited by its quotes and brackets and not validated.

    Returns None if the input ends inside the value, or a tag interrupts it.
    """
    yield from scanner.skip_space()
    if not (yield from scanner.peek("{", "[", *_QUOTES)):
        word = yield from scanner.read_run(_SCALAR)
        return word if word and scanner.buffer else None
    start = scanner.mark()
    quote = ""
    escaped = False
    depth = 0
    while True:
        for index, character in enumerate(scanner.buffer):
            if quote:
                quote = "" if character == quote and not escaped else quote
                escaped = character == "\\" and not escaped
            elif character == "<":
                scanner.consume(index)
                return None
            elif character in _QUOTES:
                quote = character
            elif character in "{[]}":
                depth += 1 if character in "{[" else -1
            if not (depth or quote):
                scanner.consume(index + 1)
                return scanner.text_since(start)
        scanner.consume(len(scanner.buffer))
        if scanner.at_eof:
            return None
        yield


def _read_key(scanner: Scanner) -> Scan[str | None]:
    """A key in either kind of quotes or in none, and its colon."""
    text = yield from read_json(scanner)
    if text and (yield from scanner.accept(":")):
        if _PLAIN_KEY.fullmatch(text):
            return text
        with suppress(ValueError):
            return key if isinstance(key := read_literal(text), str) else None
    return None


class _ArgumentParser:
    def __init__(self, scanner: Scanner, schema: Schema, sink: Sink, closers: tuple[str, ...]) -> None:
        """One of `closers`, the call's closing tags, stands in for a forgotten brace."""
        self._scanner = scanner
        self._schema = schema
        self._sink = sink
        self._closers = closers

    def parse(self) -> Scan[bool]:
        """Returns whether the object reached its end. A member that cannot be read is left, to come out as text."""
        scanner = self._scanner
        self._sink((yield from scanner.accept("{")))
        separator = ""
        while True:
            yield from scanner.accept_all(",")
            if (yield from scanner.accept_exact("}")) or (yield from scanner.peek(*self._closers)):
                self._sink("}")
                return True
            start = scanner.mark()
            key = yield from _read_key(scanner)
            if key is None:
                break
            self._sink(f"{separator}{as_json(key)}: ")
            separator = ", "
            schema = self._schema.member(key)
            if schema.allows_type_of("") and (yield from scanner.accept('"')):  # it may be a whole file
                if not (yield from self._stream_string()):
                    return False
            elif value := typed_json((yield from read_json(scanner)) or "", schema):
                self._sink(value)
            else:
                break
        yield from scanner.skip_space()
        if scanner.buffer or not scanner.cut_off:
            scanner.rewind(start)
        return False

    def _stream_string(self) -> Scan[bool]:
        """Models write raw line breaks, lone backslashes and unescaped quotes."""
        scanner = self._scanner
        self._sink('"')
        while marker := (yield from scanner.stream_until(lambda text: self._sink(json_escaped(text)), '"', "\\")):
            scanner.consume(1)
            if marker == "\\":
                self._sink((yield from _read_escape(scanner)))
                continue
            start = scanner.mark()
            ends = yield from self._at_end_of_member()
            scanner.rewind(start)
            self._sink('"' if ends else '\\"')
            if ends:
                return True
        return False

    def _at_end_of_member(self) -> Scan[bool]:
        scanner = self._scanner
        has_comma = yield from scanner.accept_all(",")
        if (yield from scanner.accept_exact("}")):
            yield from scanner.read_run(_END_OF_STATEMENT)
            return not (yield from scanner.peek(*_QUOTES, "\\"))  # as in print("}")
        if not scanner.buffer or (yield from scanner.peek(*self._closers)):
            return True
        is_quoted = yield from scanner.peek(*_QUOTES)
        if not is_quoted and (not has_comma or (yield from scanner.peek("{", "["))):
            return False
        if has_comma and is_quoted:
            yield from read_json(scanner)
            return bool((yield from scanner.accept(":"))) or not scanner.buffer
        return (yield from _read_key(scanner)) in self._schema.keys


def _read_escape(scanner: Scanner) -> Scan[str]:
    """Reads what follows a backslash, and returns the whole escape as valid JSON."""
    if letter := (yield from scanner.accept_exact(*'"\\/bfnrt\n')):
        return "\\" + letter.replace("\n", "n")
    code = yield from _read_code_unit(scanner, "u")
    if code is None:
        return "\\\\" if scanner.buffer else ""
    if not 0xD800 <= code < 0xE000:
        return f"\\u{code:04x}"
    start = scanner.mark()
    low = yield from _read_code_unit(scanner, "\\u")
    if low is not None and code < 0xDC00 <= low < 0xE000:
        return f"\\u{code:04x}\\u{low:04x}"
    scanner.rewind(start)
    return "\ufffd"  # a lone surrogate could not be sent on


def _read_code_unit(scanner: Scanner, prefix: str) -> Scan[int | None]:
    """Consumes nothing unless it finds one."""
    start = scanner.mark()
    digits = (yield from scanner.read_run(_HEX_DIGITS)) if (yield from scanner.accept_exact(prefix)) else ""
    scanner.rewind(start)
    return int(scanner.consume(len(prefix) + 4)[-4:], 16) if len(digits) >= 4 else None


def parse_named_call(scanner: Scanner, out: CallWriter, name: str, closers: tuple[str, ...] = ()) -> Scan[None]:
    """The scanner stands at the arguments' opening brace."""
    schema = out.begin_call(name)
    complete = yield from _ArgumentParser(scanner, schema, out.write_arguments, closers).parse()
    out.end_call(complete=complete)


def parse_json_call(
    scanner: Scanner, out: CallWriter, closers: tuple[str, ...] = (), *, only_offered: bool = False
) -> Scan[bool]:
    """Parse `{"name": ..., "arguments": ...}`, and return whether it was a call.

    If the name comes first, the arguments stream. Otherwise they wait for the closing brace.
    """
    name = ""
    fields: dict[str, Any] = {}
    streamed = False
    more = yield from scanner.accept("{")
    while more:
        key = yield from _read_key(scanner)
        if key is None:
            break
        yield from scanner.skip_space()
        if key in _ARGUMENT_KEYS and name and not streamed and (yield from scanner.peek("{")):
            streamed = True
            yield from parse_named_call(scanner, out, name, closers)
            if not out.call_complete:
                return True
        else:
            try:
                fields[key] = read_literal((yield from read_json(scanner)) or "")
            except ValueError:
                return streamed
            if key == "name" and not name and isinstance(fields[key], str):
                name = fields.pop(key)
                if only_offered and not out.offered_name(name):
                    return False
        more = yield from scanner.accept(",")
    closed = (yield from scanner.accept("}")) or (yield from scanner.peek(*closers))
    if streamed or not (closed and name):
        return streamed
    return _write_buffered_call(out, name, fields)


def _write_buffered_call(out: CallWriter, name: str, fields: dict[str, Any]) -> bool:
    schema = out.schemas.get(out.offered_name(name) or name) or Schema({})
    # Without a key for them, a model may have written the arguments beside the name, or under another word.
    beside = {key: value for key, value in fields.items() if key in schema.keys}
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), beside or fields.get("args")) or {}
    with suppress(ValueError, RecursionError):
        arguments = conform(read_literal(arguments) if isinstance(arguments, str) else arguments, schema)
        if isinstance(arguments, dict):
            out.write_call(Call(name, as_json(arguments)))
            return True
    return False


def parse_json_calls(scanner: Scanner, out: CallWriter, closers: tuple[str, ...] = ()) -> Scan[None]:
    """One call, or several, with or without a list's brackets or a Markdown block around them."""
    fenced = yield from scanner.accept("```json", "```")
    in_list = yield from scanner.accept("[")
    while (yield from parse_json_call(scanner, out, closers)) and out.call_complete:
        start = scanner.mark()
        yield from scanner.accept_all("}", ",")
        closed = in_list and (yield from scanner.accept_exact("]"))
        if (fenced and (yield from scanner.accept("```"))) or closed:
            return
        if not (yield from scanner.peek("{" if in_list else '{"name"')):
            if scanner.buffer and not (yield from scanner.peek(*closers)):
                scanner.rewind(start)
            return
