"""Reshape a canonical conversation until a template takes it.

Each pass changes only what the traits rule out, and keeps every text. Text that has to move is appended to what
precedes it, or stays ahead of what follows it, so a conversation that grows keeps its rendered prefix. The two
exceptions follow templates that rewrite that part themselves: `_carry_past_text` and `_move_system_to_last_user`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from tplocal.core.text.chat_request import Tool
from tplocal.core.text.history.messages import ROLES, Turn, as_text, joined
from tplocal.core.text.history.traits import Traits

_EMPTY = "(empty)"
_NO_RESULT = "(no result)"
_OPENING = "(The conversation begins.)"
_CONTINUE = "Continue."
EXAMPLE_CALL = {"name": "its name", "arguments": {"an argument": "its value"}}


def reshape(conversation: Sequence[Turn], traits: Traits, *, continues: bool = False) -> list[Turn]:
    """With `continues`, the last message is the answer's start, and stays last."""
    turns = [dict(turn) for turn in conversation]
    if not traits.other_roles:
        turns = [turn if turn["role"] in ROLES else _user(turn["content"]) for turn in turns]
    turns = list(_without_empty(turns, traits))
    turns = [turn for step in _steps(turns) for turn in _reshape_step(step, traits)]
    if traits.text_with_calls and not traits.past_text_with_calls:
        _carry_past_text(turns)
    if traits.late_system_drops_default and turns and turns[0]["role"] != "system":
        traits = replace(traits, system_after=frozenset())
    turns = _merge_neighbours(turns, traits)
    turns = _with_user_turns(turns, traits, continues)
    if traits.system and not traits.system_before_result:
        _move_system_to_last_user(turns)
    return turns


def with_tools_described(turns: Sequence[Turn], tools: Sequence[Tool], example: str | None) -> list[Turn]:
    """For a template that does not offer tools. `example` is a call as the template writes one, if it does."""
    listed = "\n".join(map(as_text, tools))
    results = "" if example else "Its result comes back between <tool_response> tags. "
    text = (
        f"You can call these functions, described as JSON:\n{listed}\n\n"
        f"To call one, write:\n{example or _call_text(EXAMPLE_CALL)}\n"
        f"{results}If no function is needed, answer as usual."
    )
    first, *rest = turns
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *rest]
    # In a user turn, since a system message would displace the template's default one.
    if first["role"] == "user":
        return [first | {"content": joined(text, first["content"])}, *rest]
    return [_user(text), *turns]


def _without_empty(turns: list[Turn], traits: Traits) -> Iterator[Turn]:
    for turn in turns:
        if (
            turn["content"]
            or "tool_calls" in turn
            or turn["role"] in traits.empty
            or ("reasoning_content" in turn and traits.only_reasoning)
        ):
            yield turn
        elif turn["role"] in ("user", "tool") or "reasoning_content" in turn:
            yield turn | {"content": _EMPTY}


# Calls and their results


def _steps(turns: list[Turn]) -> Iterator[list[Turn]]:
    """A step is a message and the results that directly follow it."""
    step: list[Turn] = []
    for turn in turns:
        if step and turn["role"] != "tool":
            yield step
            step = []
        step.append(turn)
    if step:
        yield step


def _reshape_step(step: list[Turn], traits: Traits) -> list[Turn]:
    head = step[0]
    if "tool_calls" not in head:
        # Results whose call the client has trimmed away.
        return step if head["role"] in traits.orphans_after else _results_as_user(step)
    if not traits.calls:
        calls = [_call_text(call["function"]) for call in head.pop("tool_calls")]
        head["content"] = joined(head["content"], *calls, separator="\n")
        return step if traits.results else _results_as_user(step)

    calls = head["tool_calls"]
    unanswered = {call["id"]: call for call in calls}
    results: list[Turn] = []
    orphans: list[Turn] = []
    for result in step[1:]:
        is_paired = unanswered.pop(result.get("tool_call_id"), None) is not None
        (results if is_paired else orphans).append(result)
    must_split = len(calls) > 1 and not traits.parallel_calls
    must_move_text = bool(head["content"]) and not traits.text_with_calls
    if must_split or must_move_text or not traits.unanswered_calls:
        results += map(_missing_result, unanswered.values())

    before: list[Turn] = []
    if must_move_text:
        if traits.text_before_calls:
            before = [{"role": "assistant", "content": head["content"]}]
        else:
            results[0]["content"] = joined(head["content"], results[0]["content"])
        head["content"] = ""
    elif head["content"] and "reasoning_content" in head and not traits.text_and_reasoning_with_calls:
        head["content"] = joined(head.pop("reasoning_content"), head["content"])
    paired = _one_call_at_a_time(head, results) if must_split else [head, *results]
    return [*before, *paired, *(orphans if "assistant" in traits.orphans_after else _results_as_user(orphans))]


def _one_call_at_a_time(head: Turn, results: list[Turn]) -> list[Turn]:
    by_id = {result["tool_call_id"]: result for result in results}
    turns = []
    for call in head["tool_calls"]:
        turns += [head | {"tool_calls": [call]}, by_id[call["id"]]]
        head = {"role": "assistant", "content": ""}
    return turns


def _missing_result(call: Turn) -> Turn:
    return {"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"], "name": call["function"]["name"]}


def _results_as_user(turns: list[Turn]) -> list[Turn]:
    plain: list[Turn] = []
    for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            texts = [f"<tool_response>\n{result['content']}\n</tool_response>" for result in run]
            plain.append(_user("\n".join(texts)))
        else:
            plain += run
    return plain


def _call_text(function: Turn) -> str:
    """Hermes' format, which `PromptedFormat` reads back."""
    return f"<tool_call>\n{as_text(function)}\n</tool_call>"


def _carry_past_text(turns: list[Turn]) -> None:
    """gpt-oss drops the text beside a call once an answer follows, so that answer takes it over.

    As an answer of its own, it would teach the model to end its turn where it should call.
    """
    waiting: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn:
            waiting.append(turn)
        elif turn["role"] == "assistant":
            turn["content"] = joined(*(each["content"] for each in waiting), turn["content"])
            for each in waiting:
                each["content"] = ""
            waiting = []


# The order of roles


def _merge_neighbours(turns: list[Turn], traits: Traits) -> list[Turn]:
    runs: list[list[Turn]] = []  # each becomes one message, with the role of its first
    after_system = False  # the last run is a user turn that holds only system text so far
    for turn in turns:
        role = turn["role"]
        last = runs[-1][0] if runs else {"role": None}
        misplaced = role == "system" and not (last["role"] in traits.system_after if runs else traits.system)
        if misplaced:
            # Not a user turn after a result: templates drop the reasoning before one, and with it the cached prefix.
            merges = last["role"] in ("system", "user", "tool")
        elif role == "user" and last["role"] == "tool":
            merges = not traits.user_after_result
        elif role == "user" and after_system:
            merges = True
        else:
            merges = role == last["role"] and role in ("user", "assistant") and role not in traits.repeats
            merges = merges and "tool_calls" not in last and not _follows_its_text(turn, traits)
        if merges:
            runs[-1].append(turn)
            after_system = after_system and misplaced
        else:
            runs.append([_user(turn["content"]) if misplaced else turn])
            after_system = misplaced
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _follows_its_text(turn: Turn, traits: Traits) -> bool:
    return "tool_calls" in turn and (traits.text_before_calls or not traits.text_with_calls)


def _merged(run: list[Turn]) -> Turn:
    merged = run[0] | {"content": joined(*(turn["content"] for turn in run))}
    if reasoning := joined(*(turn.get("reasoning_content") for turn in run)):
        merged["reasoning_content"] = reasoning
    if "tool_calls" in run[-1]:
        merged["tool_calls"] = run[-1]["tool_calls"]
    return merged


def _with_user_turns(turns: list[Turn], traits: Traits, continues: bool) -> list[Turn]:
    """Add one wherever the template needs a user to have spoken."""
    complete = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = turns[len(complete) :]
    needs_user = bool(rest) and not traits.no_user and not any(map(_is_query, rest))
    if not rest:
        opens_well = bool(complete) and traits.system_alone
    elif rest[0]["role"] == "assistant":
        opens_well = traits.assistant_after_system if complete else traits.assistant_first
    else:
        opens_well = True
    if rest and rest[0]["role"] == "user" and not (traits.no_user or _is_query(rest[0])):
        rest[0]["content"] = joined(_OPENING, rest[0]["content"])
    elif needs_user or not opens_well:
        complete.append(_user(_OPENING))
    for turn in rest:
        after_answer = bool(complete) and complete[-1]["role"] == "assistant" and "tool_calls" not in complete[-1]
        if after_answer and "tool_calls" in turn and not traits.text_before_calls:
            complete.append(_user(_CONTINUE))
        complete.append(turn)
    if "tool_calls" in complete[-1] and not (continues or traits.calls_last):
        complete += map(_missing_result, complete[-1]["tool_calls"])
    if complete[-1]["role"] == "assistant" and not (continues or traits.assistant_last):
        complete.append(_user(_CONTINUE))
    return complete


def _is_query(turn: Turn) -> bool:
    """Qwen's templates take a user turn that is all in these tags for a result."""
    text = turn["content"].strip()
    return turn["role"] == "user" and not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


def _move_system_to_last_user(turns: list[Turn]) -> None:
    """Older Mistral templates write the system message into the last message, and only if that is a user's."""
    users = [turn for turn in turns if turn["role"] == "user"]
    if users and turns[0]["role"] == "system" and turns[-1]["role"] != "user":
        users[-1]["content"] = joined(turns.pop(0)["content"], users[-1]["content"])


def _user(text: str) -> Turn:
    return {"role": "user", "content": text}
