"""Turn a request's tools, schema, regex or grammar into a matcher, in the model's own formats."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tplocal.core.errors import InputError
from tplocal.core.text.chat_request import ChatRequest, Tool
from tplocal.core.text.grammar import GrammarMatcher, LazyMatcher, Vocabulary, unenforceable
from tplocal.core.text.grammar_rules import MAX_GRAMMAR_CHARS, Rules, ToolRules, too_large
from tplocal.core.text.grammar_schema import Rigour, check_references, prepare_answer_schema, prepare_schema
from tplocal.core.text.grammar_strings import regex
from tplocal.core.text.parsers.reasoning import TaggedReasoning
from tplocal.core.text.parsers.tool_format import ToolFormat
from tplocal.core.text.parsers.values import as_json
from tplocal.core.units import KIB, format_bytes

# llguidance recurses along a grammar's rules and brackets, and a stack overflow would end the whole process.
MAX_GRAMMAR_RULES = 500
MAX_GRAMMAR_BRACKETS = 1500
MAX_USER_GRAMMAR_CHARS = 64 * KIB  # compiling a long rule takes quadratic time
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_RULE_HEAD = re.compile(r"(?m)^[^\S\n]*[?!]?[\w-][^:\n]*:")
_USER_GRAMMAR = "given"
# What a schema that is no valid JSON Schema, or is nested too deeply, raises on its way to Lark.
_BAD_SCHEMA = (TypeError, ValueError, AttributeError, OverflowError, RecursionError)

# Takes the rule for the arguments of each tool, by name, and returns the start rule's body.
_WriteStart = Callable[[Rules, dict[str, str]], str]


class GrammarCompiler:
    """A grammar that does not compile raises here, or at the matcher's first bitmask."""

    def __init__(self, vocabulary: Vocabulary, tool_format: ToolFormat, template: str) -> None:
        self._vocabulary = vocabulary
        self._format = tool_format
        self._template = template
        markers = tool_format.markers + tool_format.reasoning.markers
        self._markers = {marker: vocabulary.special_id(marker) for marker in markers}

    def compile(self, request: ChatRequest, prompt_end: str) -> GrammarMatcher:
        """For a constrained request: any reasoning, and then calls or the answer that it asks for."""
        if not self._vocabulary.stop_tokens:
            raise InputError("The model has no stop token, so it cannot be held to a schema.")
        required = set(request.required_tools)
        tools = [tool for tool in request.tools if not required or tool["name"] in required]
        given = None if required or request.grammar is None else _user_grammar(request.grammar)
        if required:
            for tool in tools:
                if tool.get("strict") and (error := self._error(tool, Rigour.STRICT)):
                    raise error
        loose = None
        if request.json_schema is not None and not (required or request.strict_schema):
            loose = self._enforceable_part(request.json_schema)

        def write_start(rules: Rules, arguments: dict[str, str]) -> str:
            answers = []
            if not required:
                header = self._format.answer_header_grammar(rules, prompt_end)
                document = _document(rules, request) if loose is None else rules.json(loose, lenient=True)
                answers.append(f"{header} {document}")
            if arguments:
                calls = self._calls(rules, arguments)
                answers.append(self._format.turn_grammar(rules, calls, parallel=request.parallel_tool_calls))
            return f"{self._format.reasoning.grammar(rules, prompt_end)} {rules.choice(answers)}"

        matcher = self._matcher(tools, Rigour.LENIENT, write_start, given)
        subject = "grammar" if given else "regex" if request.regex is not None and not required else "schema"
        return GrammarMatcher(matcher, subject)

    def compile_lazy(self, request: ChatRequest, prompt_end: str) -> GrammarMatcher:
        """For strict tools that the model is free not to call. Other tools are held only to the format."""
        tool_format = self._format
        opener = tool_format.layout.open
        triggers = {tool["name"]: tool_format.call_trigger(tool["name"]) for tool in request.tools}
        # Where a name has no mark at its end, it may be the start of another.
        strict = [tool["name"] for tool in request.tools if tool.get("strict")]
        named = [name for name in strict if sum(each.startswith(triggers[name]) for each in triggers.values()) == 1]
        entries = {triggers[name]: f"{index}:" for index, name in enumerate(named)}
        if opener:
            entries[opener] = ":"

        def write_start(rules: Rules, arguments: dict[str, str]) -> str:
            call = rules.choice(self._calls(rules, arguments).values())
            block = tool_format.block_grammar(rules, call, parallel=request.parallel_tool_calls)
            options = [f"{as_json(entries[triggers[name]])} {arguments[name]}" for name in named]
            options.append(f'":" {block}')
            # The token that ends a call may go on into the text after it.
            return f"{rules.choice(options)} /(?s:.+)/?"

        matcher = self._matcher(request.tools, Rigour.ANY_OBJECT, write_start)
        if matcher.is_error():
            raise unenforceable("schema", matcher.get_error())
        reasoning = tool_format.reasoning if isinstance(tool_format.reasoning, TaggedReasoning) else None
        return LazyMatcher(matcher, self._vocabulary, entries, opener, reasoning, prompt_end)

    def _matcher(
        self, tools: Sequence[Tool], unless_strict: Rigour, write_start: _WriteStart, given: str | None = None
    ) -> llguidance.LLMatcher:
        """Tools are compiled one by one only if they fail together, to find how much of each can be enforced."""

        def attempt(rigours: Sequence[Rigour]) -> llguidance.LLMatcher:
            rules = self._new_rules()
            pairs = zip(tools, rigours, strict=True)
            arguments = {tool["name"]: self._arguments(rules, tool, rigour) for tool, rigour in pairs}
            source = rules.source(write_start(rules, arguments))
            if given:
                grammars = [{"name": "main", "lark_grammar": source}, {"name": _USER_GRAMMAR, "lark_grammar": given}]
                source = json.dumps({"grammars": grammars})
            return llguidance.LLMatcher(self._vocabulary.trie, source, log_level=0, limits=_LIMITS)

        if len(json.dumps([tool.get("parameters") for tool in tools], default=str)) > MAX_GRAMMAR_CHARS:
            raise too_large()
        wanted = [Rigour.STRICT if tool.get("strict") else unless_strict for tool in tools]
        with suppress(InputError):
            matcher = attempt(wanted)
            if not (tools and matcher.is_error()):
                return matcher
        best = [self._best_rigour(tool, at_most) for tool, at_most in zip(tools, wanted, strict=True)]
        with suppress(InputError):
            if not (matcher := attempt(best)).is_error():
                return matcher
        # Hundreds of tools may be too much only together.
        return attempt([rigour if rigour is Rigour.STRICT else Rigour.ANY_OBJECT for rigour in best])

    def _best_rigour(self, tool: Tool, at_most: Rigour) -> Rigour:
        rigours = (each for each in sorted(Rigour, reverse=True) if each <= at_most)
        return next((each for each in rigours if not self._error(tool, each)), Rigour.ANY_OBJECT)

    def _error(self, tool: Tool, rigour: Rigour) -> InputError | None:
        rules = self._new_rules()
        try:
            options = [self._arguments(rules, tool, rigour)]
            if rigour is Rigour.STRICT:  # only llguidance's JSON names every keyword that is not enforced
                options.append(rules.json(prepare_schema(tool.get("parameters"), rigour)))
        except InputError as error:
            return error
        return self._source_error(rules.source(" | ".join(options)))

    def _enforceable_part(self, schema: Mapping[str, Any]) -> dict[str, Any] | None:
        """Of an answer's schema. None if not even its structure compiles."""
        for rigour in (Rigour.LENIENT, Rigour.STRUCTURE):
            rules = self._new_rules()
            with suppress(InputError, *_BAD_SCHEMA):
                part = prepare_answer_schema(schema, rigour)
                if not self._source_error(rules.source(rules.json(part, lenient=True))):
                    return part
        return None

    def _source_error(self, source: str) -> InputError | None:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            source, self._vocabulary.trie, limits=_LIMITS
        )
        return unenforceable("schema", messages[0]) if failed else None

    def _new_rules(self) -> Rules:
        return Rules(self._markers, self._template)

    def _arguments(self, rules: Rules, tool: Tool, rigour: Rigour) -> str:
        try:
            schema = prepare_schema(tool.get("parameters"), rigour)
            return rules.rule(self._format.arguments_grammar(ToolRules(rules, schema, lenient=rigour < Rigour.STRICT)))
        except _BAD_SCHEMA as error:
            raise unenforceable("schema", f"that of {tool['name']} is not valid, or is nested too deeply") from error

    def _calls(self, rules: Rules, arguments: dict[str, str]) -> dict[str, str]:
        heads = {name: rules.literal(self._format.call_head(name)) for name in arguments}
        return {name: rules.rule(f"{heads[name]} {rule}") for name, rule in arguments.items()}


def _document(rules: Rules, request: ChatRequest) -> str:
    if request.json_schema is not None:
        return rules.json(request.json_schema)
    if request.regex is not None:
        return rules.lexeme(regex(request.regex, ascii_classes="d"))
    return f"@{_USER_GRAMMAR}"


def _user_grammar(text: str) -> str:
    """Lark, from Lark or GBNF."""
    if len(text) > MAX_USER_GRAMMAR_CHARS:
        raise unenforceable("grammar", f"it is larger than {format_bytes(MAX_USER_GRAMMAR_CHARS)}")
    try:
        lark = str(any_to_lark(text))
    except Exception as error:  # the converter has no class of its own for all of them
        raise unenforceable("grammar", f"it is neither Lark with a rule named start, nor GBNF: {error}") from None
    if len(_RULE_HEAD.findall(lark)) > MAX_GRAMMAR_RULES:
        raise unenforceable("grammar", f"it has more than {MAX_GRAMMAR_RULES} rules")
    if lark.count("(") + lark.count("[") > MAX_GRAMMAR_BRACKETS:
        raise unenforceable("grammar", f"it has more than {MAX_GRAMMAR_BRACKETS:,} brackets")
    for inline in re.finditer(r"%json\s*", lark):
        with suppress(ValueError, RecursionError):  # llguidance refuses those itself
            check_references(json.JSONDecoder().raw_decode(lark, inline.end())[0])
    return lark
