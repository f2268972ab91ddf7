"""A scripted model that leads a real coding agent through a task, and each agent's words for its steps."""

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from support.scripted_api import CutOff, qwen_call

TASK = "Mend the greeting in greeting.txt, look at picture.png, and then read the logs."
DONE = "The task is complete."
_SUMMARY = "Notes on the work so far, number"
_REASONING = "I go on with step {}.\n</think>\n\n"
# Common words, of which clients' estimates of four characters a token are not too low.
_LOG_LINE = "the worker read one more file and found that all was well there\n"
_LOG_LINE_TOKENS = 14
# Digits are a token each, so a client that estimates takes these for a quarter of what they are.
_DUMP_LINE = "0123456789" * 8 + "\n"
_DUMP_LINES = 100  # of one result; clients shorten longer ones
# From here, a dump that overflows is under a client's own threshold by its estimate, and fits after a summary.
_FILL_BEFORE_DUMP = 0.3
_MAX_STEPS = 150


@dataclass(frozen=True)
class Driver:
    start: tuple[str, ...]  # the arguments before the first message
    resume: tuple[str, ...]  # and before a later one
    shell: Callable[[str], str]
    read: Callable[[str], str]
    edit: Callable[[str], str]
    view: Callable[[str], str]
    load_tool: str | None = None  # a call that asks for a deferred tool


def _codex_shell(command):
    return qwen_call("exec_command", cmd=command)


_PATCH = "*** Begin Patch\n*** Update File: {}\n@@\n-Helo\n+Hello\n*** End Patch"
_CLAUDE = ("--allowedTools=Bash,Read,Edit", "--permission-mode=acceptEdits", "--print")
_CODEX = ("exec", "--skip-git-repo-check", "--sandbox=workspace-write", '--config=model_reasoning_effort="high"')
DRIVERS = {
    "claude": Driver(
        start=_CLAUDE,
        resume=(*_CLAUDE, "--continue"),
        shell=lambda command: qwen_call("Bash", command=command),
        read=lambda path: qwen_call("Read", file_path=path),
        edit=lambda path: qwen_call("Edit", file_path=path, old_string="Helo", new_string="Hello"),
        view=lambda path: qwen_call("Read", file_path=path),
        load_tool=qwen_call("ToolSearch", query="select:NotebookEdit", max_results=1),
    ),
    "codex": Driver(
        start=_CODEX,
        resume=(*_CODEX, "resume", "--last"),
        shell=_codex_shell,
        read=lambda path: _codex_shell(f"cat {path}"),
        edit=lambda path: _codex_shell(f"apply_patch <<'END'\n{_PATCH.format(path)}\nEND"),
        view=lambda path: qwen_call("view_image", path=path),
    ),
    "opencode": Driver(
        start=("run",),
        resume=("run", "--continue"),
        shell=lambda command: qwen_call("bash", command=command, description="Read a log"),
        read=lambda path: qwen_call("read", filePath=path),
        edit=lambda path: qwen_call("edit", filePath=path, oldString="Helo", newString="Hello"),
        view=lambda path: qwen_call("read", filePath=path),
    ),
}


def write_project(folder):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(33 * 32)))
    (folder / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    (folder / "greeting.txt").write_text("Helo\n")
    (folder / "log.txt").write_text(_LOG_LINE * 1000)
    (folder / "dump.txt").write_text(_DUMP_LINE * 1000)


class ScriptedModel:
    """Edits, looks, is cut off, and then fills the context twice: step by step, and with one sudden overflow."""

    def __init__(self, driver, project, context, rank):
        self.steps = []  # a name for each request that was answered
        self.prompts = []
        self.compactions = []  # the phases that ended with a summary in the prompt
        self._driver = driver
        self._project = project
        self._context = context
        self._rank = rank
        self._script = self._run()

    def __call__(self, prompt):
        self.prompts.append(prompt)
        if self._is_aside(prompt):
            step, reply = "aside", f"<summary>{_SUMMARY} {len(self.compactions)}.</summary>"
        else:
            step, reply = next(self._script)
        self.steps.append(step)
        return type(reply)(_REASONING.format(len(self.steps)) + reply)

    def _is_aside(self, prompt):
        """A request for a title or a summary. Only Claude Code leaves its tools on offer in one."""
        last_message = prompt.rpartition("<|im_start|>user")[2]
        return "<tools>" not in prompt or "<summary>" in last_message.rpartition(_SUMMARY)[2]

    def _run(self):
        driver = self._driver
        yield "read", driver.read(f"{self._project}/greeting.txt")
        yield "edit", driver.edit(f"{self._project}/greeting.txt")
        yield "image", driver.view(f"{self._project}/picture.png")
        yield "cut-off", CutOff(driver.shell("touch never-whole.txt").partition("-whole")[0])
        yield "log", driver.shell("head -n 1 log.txt")
        if driver.load_tool:
            yield "load-tool", driver.load_tool
        while not self._has_compacted("growth"):
            # A result of a twentieth of the prompt, so that the rest is what could be reused.
            lines = min(self._prompt_tokens() // 20 // _LOG_LINE_TOKENS, 140)
            yield "log", driver.shell(f"echo {len(self.steps)}; head -n {lines} log.txt")
        while not self._has_compacted("overflow"):
            if self._prompt_tokens() < _FILL_BEFORE_DUMP * self._context:
                yield "fill", driver.shell(f"echo {len(self.steps)}; head -n 140 log.txt")
                continue
            lines = (self._context - self._prompt_tokens()) // len(_DUMP_LINE) + 1
            parts = [min(_DUMP_LINES, lines - start) for start in range(0, lines, _DUMP_LINES)]
            commands = [f"echo {index}; head -n {part} dump.txt" for index, part in enumerate(parts)]
            yield "dump", "\n".join(map(driver.shell, commands))
        yield "log", driver.shell("head -n 1 log.txt")
        while True:
            yield "done", DONE

    def _prompt_tokens(self):
        return len(self._rank.prompt)

    def _has_compacted(self, phase):
        if f"{_SUMMARY} {len(self.compactions)}." in self.prompts[-1]:
            self.compactions.append(phase)
            return True
        return len(self.steps) > _MAX_STEPS
