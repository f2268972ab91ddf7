"""Lark for arguments as raw text between tags, as `parsers.tagged` reads them."""

import re
from collections.abc import Callable

from tplocal.core.text.grammar_rules import LINE_BREAKS, ToolRules
from tplocal.core.text.grammar_strings import ANY, regex, string_terminal
from tplocal.core.text.parsers.schema import Schema
from tplocal.core.text.parsers.tagged import Tags
from tplocal.core.text.parsers.values import as_json


class TaggedGrammar:
    """Where the tags are plain text, a value may quote them.

    Such a value can end only at a closing tag that another tag follows, so its lexeme takes that tag's "<" too. If the
    next tag then turns out not to be the format's, the value resumes.
    """

    def __init__(self, tool: ToolRules, tags: Tags, before_key: str, after_key: Callable[[bool], str]) -> None:
        """`after_key` gives the text between a key and its value, by whether that is a string."""
        self._tool = tool
        self._rules = rules = tool.rules
        self._tags = tags
        self._after_key = after_key
        self._plain = not any(rules.split_at_special(tag)[1] for tag in (tags.parameter_close, before_key))
        self._plain &= not rules.split_at_special(tags.function_close)[1]
        taken = "<" if self._plain else ""
        self._gap = f"{LINE_BREAKS} {as_json(taken)}"
        self._before_key = before_key.removeprefix(taken)
        self._function_close = tags.function_close.removeprefix(taken)
        self._end = f"{as_json(tags.parameter_close)} {self._gap}"
        if self._plain:
            other_opening = f"{regex(f'[^/{re.escape(self._before_key[0])}]')} {ANY} {self._end}"
            other_closing = f"{regex(_none_of([tag[1:] for tag in tags.closers]))} {ANY} {self._end}"
            closed_again = f"{as_json(tags.parameter_close[1:])} {self._gap}"
            self._resumed = rules.lexeme(other_opening, lazy=True)
            self._resumed_finally = rules.lexeme(f"{other_opening} | {other_closing} | {closed_again}", lazy=True)

    def arguments(self) -> str:
        """With the function's closing tag."""
        members = self._tool.members(self._tool.schema, self._entry, final_entry=self._final_entry)
        return f"{self._gap} {members} {self._rules.literal(self._function_close)}"

    def _entry(self, key: str, schema: Schema) -> str:
        nullable = "null" in schema.types and self._after_key(True) == self._after_key(False)
        options = self._tool.typed(schema)
        value = self._rules.choice(self._value(each, nullable) for each in options)
        return f"{self._rules.literal(self._before_key)} {key} {value}"

    def _final_entry(self, key: str, schema: Schema) -> str:
        """While a required key is missing, "</" stays barred, which leads the model to that key."""
        strings = [each for each in self._tool.typed(schema) if each.node["type"] == "string"]
        if not (self._plain and any(string_terminal(each.node) == ANY for each in strings)):
            return ""
        value = f"{self._rules.lexeme(f'{ANY} {self._end}', lazy=True)} {self._resumed_finally}+"
        return f"{self._rules.literal(self._before_key)} {key} {self._opening(is_string=True)} {value}"

    def _opening(self, *, is_string: bool) -> str:
        padding = self._tags.padding
        return f"{self._rules.layout(self._after_key(is_string).removesuffix(padding))} {as_json(padding)}"

    def _value(self, schema: Schema, nullable: bool) -> str:
        if schema.node["type"] == "string":
            return f"{self._opening(is_string=True)} {self._string(schema, nullable)}"
        close = f"{as_json(self._tags.padding)}? {self._rules.literal(self._tags.parameter_close)}"
        return f"{self._opening(is_string=False)} {self._tool.scalar(schema)} {close} {self._gap}"

    def _string(self, schema: Schema, nullable: bool) -> str:
        tags = self._tags
        body = string_terminal(schema.node)
        if body != ANY and nullable:  # as a lexeme of its own, null would lose to a longer string
            body = f'({body}) | "null"'
        if body != ANY and tags.padding:
            padding = as_json(tags.padding)
            body = f"({body}) {padding} | ({body}) & ~({ANY} {padding})"
        if not self._plain:
            return f"{self._rules.text_through(tags.parameter_close, body)} {self._gap}"
        if body == ANY:
            return f"{self._rules.lexeme(f'{ANY} {self._end}', lazy=True)} {self._resumed}*"
        return self._rules.lexeme(f"(({body}) & ~({ANY} {as_json(tags.parameter_close)} {ANY})) {self._end}", lazy=True)


def _none_of(texts: list[str]) -> str:
    """A regex for a start of these texts, and then a character with which none of them goes on."""
    following: dict[str, set[str]] = {}
    for text in texts:
        for length in range(1, len(text)):
            following.setdefault(text[:length], set()).add(text[length])
    return "|".join(f"{re.escape(start)}[^{re.escape(''.join(sorted(each)))}]" for start, each in following.items())
