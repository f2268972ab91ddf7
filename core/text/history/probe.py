"""Learn what a chat template takes, by rendering small conversations and looking for their texts in the result."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tplocal.core.text.chat_request import Tool
from tplocal.core.text.history.messages import Turn, as_text
from tplocal.core.text.history.reshape import EXAMPLE_CALL
from tplocal.core.text.history.traits import Spelling, Traits
from tplocal.core.text.template import TryRender

_SENTINEL = re.compile(r"Zq[a-z]+\d")


def _say(role: str, text: str, **more: Any) -> Turn:
    return {"role": role, "content": text, **more}


def _calling(*numbers: int, text: str = "", **more: Any) -> Turn:
    functions = {number: {"name": "look", "arguments": {"key": f"Zqvalue{number}"}} for number in numbers}
    calls = [{"id": f"call_number_{number}", "type": "function", "function": functions[number]} for number in numbers]
    return _say("assistant", text, tool_calls=calls, **more)


def _result(number: int) -> Turn:
    return _say("tool", f"Zqresult{number}", tool_call_id=f"call_number_{number}", name="look")


_S1, _S2 = (_say("system", f"Zqsystem{number}") for number in (1, 2))
_U1, _U2, _U3 = (_say("user", f"Zquser{number}") for number in (1, 2, 3))
_A1, _A2 = (_say("assistant", f"Zqanswer{number}") for number in (1, 2))
_STEP1, _STEP2 = ((_calling(number), _result(number)) for number in (1, 2))
_THOUGHT = "Zqthought1"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Which"}}, "required": ["key"]}
_TOOL: Tool = {"name": "look", "description": "Zqtool1", "parameters": _PARAMETERS}


def tool_variables(tools: Sequence[Tool]) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": tool} for tool in tools]} if tools else {}


class Prober:
    """Templates take other paths when tools are offered, so each case has a prober of its own."""

    def __init__(self, try_render: TryRender, *, with_tools: bool, spelling: Spelling | None = None) -> None:
        self._try_render = try_render
        self._tools = tool_variables([_TOOL] if with_tools else [])
        self.spelling = spelling or Spelling()
        self._learn_spelling()

    def render(self, *turns: Turn, **variables: Any) -> str | None:
        return self._try_render(self.spelling.spell(turns), self._tools | variables)

    def render_question(self, variables: Mapping[str, Any]) -> str | None:
        return self.render(_U1, **variables)

    def _takes(self, *turns: Turn) -> bool:
        text = self.render(*turns)
        return text is not None and all(
            sentinel in text for sentinel in _SENTINEL.findall(as_text([turns, self._tools]))
        )

    def _learn_spelling(self) -> None:
        self._choose(lambda: self._takes(_U1), {"content_parts": True})
        as_string = {"string_arguments": True}
        short = {"short_ids": True}
        self._choose(self._takes_step, as_string, short, as_string | short)
        self._choose(self._shows_reasoning, {"reasoning": "reasoning"}, {"reasoning": "part"})

    def _choose(self, works: Callable[[], bool], *changes: Mapping[str, Any]) -> None:
        """Keep the spelling if it works, or if no change to it does."""
        original = self.spelling
        for change in ({}, *changes):
            self.spelling = replace(original, **change)
            if works():
                return
        self.spelling = original

    def _takes_step(self) -> bool:
        # A template that expects a string may print a mapping as Python does, which no parser reads.
        return self._takes(_U1, *_STEP1) and "{'key': " not in (self.render(_U1, *_STEP1) or "")

    def _shows_reasoning(self) -> bool:
        step = _calling(1, reasoning_content=_THOUGHT)
        text = self.render(_U1, step, _result(1), enable_thinking=True) or ""
        return _THOUGHT in text and f"'{_THOUGHT}'" not in text and f'"{_THOUGHT}"' not in text

    def takes_any_role(self) -> bool:
        return self._takes(_U1, _say("Zqrole1", "Zqtext1"), _U2)

    def traits(self, *, native_calls: bool) -> Traits:
        """Without `native_calls`, we could not read the template's calls back, so its own are of no use."""
        takes = self._takes
        traits = self._call_traits() if native_calls else Traits()
        empties = {
            "system": (_say("system", ""), _U1),
            "user": (_U1, _A1, _say("user", "")),
            "assistant": (_U1, _say("assistant", ""), _U2),
            "tool": (_U1, _calling(1), _result(1) | {"content": ""}),
        }
        repeats = {"user": (_U1, _U2, _A1, _U3), "assistant": (_U1, _A1, _A2, _U2)}
        system = takes(_S1, _U1) and takes(_S1, _U1, _A1, _U2)
        opening = [*_STEP1, _A1] if traits.calls else [_A1]
        return replace(
            traits,
            system=system,
            system_before_result=takes(_S1, _U1, *_STEP1) if traits.calls else takes(_S1, _U1, _A1),
            system_after=self._roles_before_system() if system else frozenset(),
            late_system_drops_default=self._late_system_drops_default(),
            repeats=frozenset(role for role, turns in repeats.items() if takes(*turns)),
            empty=frozenset(role for role, turns in empties.items() if takes(*turns)),
            only_reasoning=takes(_U1, _say("assistant", "", reasoning_content="Hm"), _U2),
            assistant_first=takes(_A1, _U1) and takes(*opening, _U1),
            assistant_after_system=takes(_S1, _A1, _U1) and takes(_S1, *opening, _U1),
            system_alone=takes(_S1),
            other_roles=True,  # until it refuses one, since its rules for them cannot be guessed
            assistant_last=takes(_U1, _A1),
            no_user=takes(_S1, *opening) if system else takes(*opening),
        )

    def _call_traits(self) -> Traits:
        takes = self._takes
        tools = bool(self._tools) and takes(_U1)
        orphan = _say("tool", "Zqresult1", tool_call_id="call_number_1")
        heads = {"system": [_S1], "user": [_U1], "assistant": [_U1, _A1]}
        orphans_after = frozenset(role for role, turns in heads.items() if takes(*turns, orphan, _A2, _U2))
        if not takes(_U1, *_STEP1, *_STEP2, _A1, _U2):
            return Traits(
                tools=tools,
                results=takes(_U1, _A1, _result(1), _result(2), _A2, _U2),
                user_after_result=takes(_U1, _A1, _result(1), _U2),
                orphans_after=orphans_after,
            )
        parallel_calls = takes(_U1, _calling(1, 2), _result(1), _result(2))
        partly_answered = takes(_U1, _calling(1, 2), _result(2), _A1, _U2)
        with_text = _calling(1, text="Zqtext1")
        return Traits(
            tools=tools,
            calls=True,
            results=True,
            parallel_calls=parallel_calls,
            text_with_calls=takes(_U1, with_text, _result(1), _calling(2, text="Zqtext2"), _result(2)),
            past_text_with_calls=takes(_U1, with_text, _result(1), _A1, _U2),
            text_and_reasoning_with_calls=takes(_U1, with_text | {"reasoning_content": "Hm"}, _result(1)),
            text_before_calls=takes(_U1, _A1, *_STEP1, _A2, _U2),
            user_after_result=takes(_U1, *_STEP1, _U2, _A1, _U3),
            unanswered_calls=takes(_U1, _calling(1), _U2) and (partly_answered or not parallel_calls),
            calls_last=takes(_U1, _calling(1)),
            orphans_after=orphans_after,
        )

    def _roles_before_system(self) -> frozenset[str]:
        """A template that moves a later system message to the top would discard the whole cached prefix."""
        with_cue = self.render(_U1) or ""
        cue = with_cue[_common_len(with_cue, self.render(_U1, add_generation_prompt=False) or "") :]

        def stays(before: Sequence[Turn], *after: Turn) -> bool:
            text = self.render(*before, _S2, *after) or ""
            in_place = -1 < text.find(before[-1]["content"]) < text.find(_S2["content"])
            return in_place and (bool(after) or text.endswith(cue)) and self._takes(*before, _S2, *after)

        cases = {
            "system": stays([_S1], _U1),
            "user": stays([_U1]) and stays([_S1, _U1], _A1, _U2),
            "assistant": stays([_U1, _A1], _U2) and stays([_S1, _U1, _A1], _U2),
            "tool": stays([_U1, *_STEP1]) and stays([_S1, _U1, *_STEP1], *_STEP2, _A1, _U2),
        }
        return frozenset(role for role, taken in cases.items() if taken)

    def _late_system_drops_default(self) -> bool:
        prompts = [self.render(_U1, _A1, *late, _U2) for late in ([], [_S2])]
        return len({prompt.partition(_U1["content"])[0] for prompt in prompts if prompt}) > 1

    def example_call(self) -> str | None:
        """A call as the template writes it, cut from between what it writes around an answer."""
        call = {"id": "call_number_1", "type": "function", "function": EXAMPLE_CALL}
        text = self.render(_U1, _say("assistant", "", tool_calls=[call]), add_generation_prompt=False)
        head, _, tail = (self.render(_U1, _A1, add_generation_prompt=False) or "").partition(_A1["content"])
        if text is None or not text.startswith(head) or "its value" not in text:
            return None
        return text.removeprefix(head).removesuffix(tail).strip()

    def plain_conversation(self) -> str:
        """It shows the tokens that frame turns."""
        return self.render(_S1, _U1, _A1, _U2) or self.render(_U1, _A1, _U2) or ""

    def answer_ending(self) -> tuple[str, str]:
        """What the template writes after an answer, and what it writes between the parts of one."""
        last = (self.render(_U1, _A1, add_generation_prompt=False) or "").partition(_A1["content"])[2]
        # Some templates close no turn, and the model ends one by opening the next.
        earlier = (self.render(_U1, _A1, _U2) or "").partition(_A1["content"])[2].partition(_U2["content"])[0]
        thinking = _A1 | {"reasoning_content": _THOUGHT}
        turns = [thinking, _calling(1, text="Zqtext1")]
        texts = [self.render(_U1, turn, add_generation_prompt=False, enable_thinking=True) or "" for turn in turns]
        between = re.findall(rf"{_THOUGHT}(.*)Zqanswer1|Zqtext1(.*)Zqvalue1", "".join(texts), re.DOTALL)
        return last if last.strip() else earlier, "".join(part for parts in between for part in parts)


def _common_len(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (not paths)
