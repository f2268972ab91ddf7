"""Arguments as raw text between tags, converted to JSON as they stream. The tool's schema supplies their types.

Nothing in a value is escaped, so a tag may be markup or the value's own text. What follows it decides, and in doubt
it is text: a value with a tag too many shows, while a shortened one would be acted on.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tplocal.core.text.parsers.json_calls import parse_named_call
from tplocal.core.text.parsers.parts import CallWriter
from tplocal.core.text.parsers.scanner import Scan, Scanner, Sink
from tplocal.core.text.parsers.schema import Schema
from tplocal.core.text.parsers.values import as_json, json_escaped, typed_text

INSIDE_TAG = re.compile(r"[^<>\n]*")
_ATTRIBUTES = re.compile(r"""\s*["']?(.*?)["']?(?:\s+string=["']?(true|false)["']?)?\s*""")
_MAX_TAG_CHARS = 256
_MAX_TAGS_TO_SEARCH = 32  # for one call. Looking ahead without a bound would take quadratic time


class Key(NamedTuple):
    name: str
    is_string: bool | None = None  # DeepSeek's tags say so


@dataclass(frozen=True)
class Tags:
    """An opening tag is given up to the name that it holds."""

    block_open: str
    block_close: str
    function_open: str
    function_close: str
    parameter_open: str
    parameter_close: str
    padding: str = ""  # on either side of a value, and no part of it
    own_lines: bool = True  # each parameter starts a line

    @property
    def closers(self) -> tuple[str, ...]:
        return self.function_close, self.block_close

    def read_key(self, scanner: Scanner) -> Scan[Key | None]:
        """Reads from `parameter_open` to the start of the value."""
        yield from scanner.accept_all(self.parameter_open)
        key = yield from read_attributes(scanner)
        if key:
            yield from scanner.accept_exact(self.padding)
        return key


def read_attributes(scanner: Scanner) -> Scan[Key | None]:
    """The rest of an opening tag. Its quotes may be missing, and so may its bracket at the end of a line."""
    text = yield from scanner.read_run(INSIDE_TAG)
    closed = (yield from scanner.accept_exact(">")) or (yield from scanner.peek("\n"))
    match = _ATTRIBUTES.fullmatch(text) if closed and len(text) <= _MAX_TAG_CHARS else None
    if not (match and match[1]):
        return None
    return Key(match[1], match[2] == "true" if match[2] else None)


def split_fused_name(text: str, out: CallWriter) -> tuple[str, Key | None]:
    """A model that skips the first parameter's opening tag runs the tool's name and that key together."""
    if not out.offered_name(text):
        for name, schema in out.schemas.items():
            if text.startswith(name) and (key := text.removeprefix(name).lstrip(". ")) in schema.keys:
                return name, Key(key)
    return text, None


def parse_function(scanner: Scanner, out: CallWriter, tags: Tags, *, only_offered: bool) -> Scan[bool]:
    """The scanner stands at `function_open`. Returns whether it was a call."""
    start = scanner.mark()
    yield from scanner.accept_exact(tags.function_open)
    head = yield from read_attributes(scanner)
    if head is None:
        return False
    name, key = split_fused_name(head.name, out)
    if only_offered and not out.offered_name(name):
        return False
    if key is None:
        yield from scanner.accept_all(scanner.text_since(start))  # the tag may be doubled
        if (yield from scanner.peek("{")):
            yield from parse_named_call(scanner, out, name, tags.closers)
            return True
        is_call = (yield from scanner.peek(tags.parameter_open, *tags.closers)) or (
            not only_offered and scanner.at_eof and tags.parameter_open.startswith(scanner.buffer)
        )
        if not is_call:  # prose that mentions the tag
            return False
    yield from parse_tagged_call(scanner, out, tags, name, key)
    return True


def parse_tagged_call(scanner: Scanner, out: CallWriter, tags: Tags, name: str, key: Key | None) -> Scan[None]:
    """With `key`, the scanner stands at its value. Otherwise it stands after the name."""
    schema = out.begin_call(name)
    complete = yield from _ArgumentParser(scanner, tags, schema, out.write_arguments).parse(key)
    out.end_call(complete=complete)


class _ArgumentParser:
    def __init__(self, scanner: Scanner, tags: Tags, schema: Schema, sink: Sink) -> None:
        self._scanner = scanner
        self._tags = tags
        self._schema = schema
        self._sink = sink
        self._seen: set[str] = set()
        # How many tags the current value has itself opened and not closed, as when it quotes a call.
        self._open_parameters = 0
        self._open_functions = 0
        self._is_balanced = True  # whether those functions have been seen to close
        self._tags_to_search = _MAX_TAGS_TO_SEARCH

    def parse(self, key: Key | None) -> Scan[bool]:
        """Returns False if the call is broken off. The JSON then stays unfinished, so that nobody acts on it."""
        scanner = self._scanner
        tags = self._tags
        self._sink("{")
        while True:
            if key is None:
                closed = yield from scanner.accept_all(*tags.closers)
                start = scanner.mark()
                if not (yield from scanner.peek(tags.parameter_open)):
                    break
                key = yield from tags.read_key(scanner)
                if key is None:
                    scanner.rewind(start)
                    break
            self._sink(f"{', ' if self._seen else ''}{as_json(key.name)}: ")
            self._seen.add(key.name)
            if not (yield from self._parse_value(key)):
                return False
            key = None
        next_call = yield from scanner.peek(tags.function_open, tags.block_open)
        complete = bool(closed or next_call or not (scanner.buffer or scanner.cut_off))
        if complete:
            self._sink("}")
        else:
            yield from scanner.read_until(tags.function_open, tags.block_open)
        return complete

    def _parse_value(self, key: Key) -> Scan[bool]:
        schema = self._schema.member(key.name)
        if schema.types == {"string"} or (key.is_string and schema.allows_type_of("")):
            self._sink('"')  # it may be a whole file, so it streams
            complete = yield from self._stream_value(lambda text: self._sink(json_escaped(text)))
            if complete:
                self._sink('"')
            return complete
        pieces: list[str] = []
        complete = yield from self._stream_value(pieces.append)
        if complete:
            text = "".join(pieces)
            if not schema.allows_type_of(""):  # so a closing tag at its end can only be a doubled one
                text = text.rstrip().removesuffix(self._tags.parameter_close)
            self._sink(as_json(typed_text(text, schema)))
        return complete

    def _stream_value(self, sink: Sink) -> Scan[bool]:
        """Consumes the value and its closing tag."""
        scanner = self._scanner
        tags = self._tags
        held = ""  # padding, if the value ends here
        last = ""

        def write(text: str) -> None:
            nonlocal held, last
            last = text[-1]
            text = held + text
            held = tags.padding if text.endswith(tags.padding) else ""
            sink(text.removesuffix(held))

        self._open_parameters = self._open_functions = 0
        markers = (tags.parameter_close, tags.parameter_open, tags.function_open, *tags.closers)
        while (yield from scanner.stream_until(write, *markers, drop_cut_marker=True)):
            start = scanner.mark()
            if (yield from self._at_end_of_value(may_open=last == "\n" or not tags.own_lines)):
                scanner.rewind(start)
                yield from scanner.accept_exact(tags.parameter_close)
                return True
            if scanner.cut_off and not scanner.buffer:
                break
            # All that was looked at is text, and is not looked at again. That keeps the time linear.
            quoted = scanner.text_since(start)
            self._count_tags(quoted)
            write(quoted)
        return False

    def _count_tags(self, quoted: str) -> None:
        tags = self._tags
        parameters = quoted.count(tags.parameter_open) - quoted.count(tags.parameter_close)
        functions = quoted.count(tags.function_open) - quoted.count(tags.function_close)
        self._open_parameters = max(0, self._open_parameters + parameters)
        self._open_functions = max(0, self._open_functions + functions)
        self._is_balanced = self._is_balanced and functions <= 0

    def _forget_mentions(self) -> Scan[None]:
        """An opening tag that the rest of the output never closes is only mentioned, and starts no quoted call."""
        scanner = self._scanner
        tags = self._tags
        self._is_balanced = True
        start = scanner.mark()
        depth = least_depth = self._open_functions + 1  # with the call itself
        while depth and self._tags_to_search:
            self._tags_to_search -= 1
            _, tag = yield from scanner.read_until(tags.function_open, tags.function_close)
            if not tag:
                if not scanner.cut_off:
                    self._open_functions = max(0, self._open_functions - least_depth)
                break
            scanner.consume(len(tag))
            depth += 1 if tag == tags.function_open else -1
            least_depth = min(least_depth, depth)
        scanner.rewind(start)

    def _at_end_of_value(self, *, may_open: bool) -> Scan[bool]:
        """Looks ahead from a tag, and always consumes some text. With `may_open`, a parameter could start here."""
        scanner = self._scanner
        tags = self._tags
        start = scanner.mark()
        if (yield from scanner.accept_exact(tags.function_open)):
            return False
        if self._open_functions and self._open_parameters and not self._is_balanced:
            yield from self._forget_mentions()
        closed = bool((yield from scanner.accept_exact(tags.parameter_close)))
        call_closed = yield from scanner.accept_all(*tags.closers)
        quoting = bool(self._open_functions and self._open_parameters)
        if (yield from scanner.peek(tags.parameter_open)):
            key = yield from tags.read_key(scanner)
            if key is None or key.name in self._seen or quoting:
                return False
            if key.name in self._schema.keys and closed:
                return True
            if key.name in self._schema.keys and may_open and not call_closed:
                return (yield from self._is_next_parameter(key))
            return closed and not call_closed and not self._open_parameters
        scanner.accept_cut(tags.parameter_open, *tags.closers)
        if not scanner.buffer:
            return (call_closed and not quoting) or not scanner.cut_off
        if not (call_closed or (yield from scanner.peek(tags.function_open, tags.block_open))):
            return False
        # This seems the call's end. It is not, if a parameter is closed later without another call having begun.
        block_closed = tags.block_close in scanner.text_since(start)
        rest, marker = yield from scanner.read_until(tags.parameter_close, tags.function_open)
        if marker == tags.parameter_close:
            return False
        if not marker:
            return (closed and block_closed and not quoting) if scanner.cut_off else (closed or block_closed)
        only_markup = not rest.replace(tags.block_open, "").strip()
        return not quoting and (only_markup or (closed and block_closed))

    def _is_next_parameter(self, key: Key) -> Scan[bool]:
        """After an opening tag with no closing one before it: was that forgotten, or does the value quote this one?

        A quoted parameter is closed, and then the text goes on. Or its key comes again, as a real parameter.
        """
        scanner = self._scanner
        tags = self._tags
        yield from scanner.read_until(tags.parameter_close, tags.parameter_open, *tags.closers)
        start = scanner.mark()
        yield from scanner.accept_exact(tags.parameter_close)
        yield from scanner.skip_space()
        if (yield from scanner.peek(tags.parameter_open)):
            following = yield from tags.read_key(scanner)
            is_next = following is not None and following.name != key.name
        else:
            is_next = not scanner.buffer or bool((yield from scanner.peek(*tags.closers)))
        scanner.rewind(start)
        return is_next
