"""Reading a model's reply, and a short reply of each format in our own words."""
# ruff: noqa: RUF001 (DeepSeek's tokens have wide bars)

import json
from itertools import pairwise
from typing import NamedTuple

from tplocal.core.text.parsers.output_parser import OutputParser, detect_tool_format
from tplocal.core.text.parsers.parts import merge_parts

HEADER = "<|start|>assistant"
M3 = "]<]minimax[>["


class Family(NamedTuple):
    marks: str  # what shows the format in a template
    call: str  # write(path="a.txt", text=VALUE, days=3)
    thought: str = "<think>Hm.</think>"
    prompt_end: str = ""
    raw: bool = False  # whether strings are written unescaped

    def calling(self, value):
        return self.call.replace("VALUE", value if self.raw else json.dumps(value))


def _invoke(block, prefix="", string="", other=""):
    def parameter(key, value, kind):
        return f'<{prefix}parameter name="{key}"{kind}>{value}</{prefix}parameter>\n'

    body = parameter("path", "a.txt", string) + parameter("text", "VALUE", string) + parameter("days", 3, other)
    return f'<{block}>\n<{prefix}invoke name="write">\n{body}</{prefix}invoke>\n</{block}>'


def _dsml(block, gap=""):
    call = _invoke(f"｜DSML｜{gap}{block}", f"｜DSML｜{gap}", ' string="true"', ' string="false"')
    return Family(f"<｜DSML｜{gap}{block}> </think>", call, raw=True)


def _each(pattern):
    return "".join(pattern.format(key, value) for key, value in (("path", "a.txt"), ("text", "VALUE"), ("days", 3)))


_JSON = '{"path": "a.txt", "text": VALUE, "days": 3}'
_OBJECT = f'{{"name": "write", "arguments": {_JSON}}}'
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
FAMILIES = {
    "hermes": Family("tools <tool_call> </think>", f"<tool_call>\n{_OBJECT}\n</tool_call>"),
    "qwen-xml": Family(
        "tools <tool_call> <function= </think>",
        "<tool_call>\n<function=write>\n" + _each("<parameter={}>\n{}\n</parameter>\n") + "</function>\n</tool_call>",
        raw=True,
    ),
    "seed": Family(
        "tools <seed:tool_call> <function= </seed:think>",
        "<seed:tool_call>\n<function=write>\n"
        + _each("<parameter={}>{}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        "<seed:think>Hm.</seed:think>",
        raw=True,
    ),
    "glm": Family(
        "tools <tool_call> <arg_key> </think>",
        "<tool_call>write" + _each("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>",
        raw=True,
    ),
    "minimax": Family("tools <minimax:tool_call> <invoke name= </think>", _invoke("minimax:tool_call"), raw=True),
    "minimax-m3": Family(
        f"tools {M3} </mm:think>",
        f'{M3}<tool_call>\n{M3}<invoke name="write">'
        + _each(M3 + "<{0}>{1}" + M3 + "</{0}>")
        + f"{M3}</invoke>\n{M3}</tool_call>",
        "<mm:think>Hm.</mm:think>",
        raw=True,
    ),
    "deepseek-v3": Family(
        "<｜tool▁call▁begin｜> ```json </think>",
        _DEEPSEEK.format(f"function<｜tool▁sep｜>write\n```json\n{_JSON}\n```"),
    ),
    "deepseek-v3.1": Family("<｜tool▁call▁begin｜> </think>", _DEEPSEEK.format(f"write<｜tool▁sep｜>{_JSON}")),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "nemotron": Family("tools <TOOLCALL> </think>", f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>"),
    "llama3": Family("tools ipython parameters </think>", _OBJECT.replace("arguments", "parameters")),
    "mistral": Family("tools [TOOL_CALLS] </think>", f"[TOOL_CALLS][{_OBJECT}]"),
    "mistral-args": Family(
        "tools [TOOL_CALLS] [ARGS] [/THINK]", f"[TOOL_CALLS]write[ARGS]{_JSON}", "[THINK]Hm.[/THINK]"
    ),
    "gemma": Family(
        "tools <|tool_call> <channel|>",
        '<|tool_call>call:write{path:<|"|>a.txt<|"|>,text:<|"|>VALUE<|"|>,days:3}<tool_call|>',
        "<|channel>thought\nHm.<channel|>",
        raw=True,
    ),
    "harmony": Family(
        "<|channel|> <|message|>",
        f"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{_JSON}",
        f"<|channel|>analysis<|message|>Hm.<|end|>{HEADER}",
        HEADER,
    ),
    "muse": Family(
        "<|message|> <atem:function_calls>",
        " to=write<|message|>" + _invoke("atem:function_calls", "atem:"),
        f" to=self<|message|>Hm.<|eom|>{HEADER}",
        HEADER,
        raw=True,
    ),
}
WRITE = {
    "name": "write",
    "description": "Write a file",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "text": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["path"],
    },
}
TOOLS = [WRITE, {"name": "clock", "description": "Tell the time", "parameters": {"type": "object", "properties": {}}}]


def parse(tool_format, prompt_end, tools, text, cuts=(), cut_off=False):
    parser = OutputParser(prompt_end, tool_format, tools)
    parts = [part for start, stop in pairwise([0, *sorted(cuts), len(text)]) for part in parser.push(text[start:stop])]
    return merge_parts(parts + parser.push("", last=True, cut_off=cut_off)), parser


def read(tool_format, prompt_end, tools, text, cut_off=False):
    """The same whole and character by character. A call is its name and arguments, which are text if broken off."""
    parts, _ = parse(tool_format, prompt_end, tools, text, cut_off=cut_off)
    assert parse(tool_format, prompt_end, tools, text, range(len(text)), cut_off)[0] == parts
    items = []
    for kind, value in parts:
        if kind == "arguments":
            try:
                items[-1] = (items[-1][1], json.loads(value))
            except ValueError:
                items[-1] = (items[-1][1], value)
        else:
            items.append((kind, value))
    return items


def read_as(name, text, tools=TOOLS, cut_off=False):
    family = FAMILIES[name]
    return read(detect_tool_format(family.marks), family.prompt_end, tools, text, cut_off)
