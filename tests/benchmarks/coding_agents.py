"""Real coding agents, started by `tplocal connect`, against a scripted model behind the real server and codec.

    python tests/benchmarks/coding_agents.py --template QWEN.jinja [--keep FOLDER] [claude codex opencode aider]

The clients must be on the PATH, and the template must be that of Qwen3.5 or later. Each client gets an empty HOME and
a network namespace that has only loopback. The tokenizer is SmolLM2's, with Qwen's markers added.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.sandbox import enter_sandbox

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
MODEL = "local/scripted-27B"
KEY = "k3y'$HOME\"{env:HOME}"
PAGE_TOKENS = 16
MIN_REUSE = 0.9
MAX_RESUMES = 3
RUN_SECONDS = 300
TITLE_TOKENS = 2000
CONFIG_FILES = (".claude/settings*.json", ".codex/*.toml", ".config/opencode/*.json*", ".aider.*.yml")
ORDINARY_STEPS = ("read", "edit", "image", "log")


def write_model(folder, template):
    """SmolLM2's files, with a longer context and another template. No rank reads the weights."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    def source(name):
        return Path(hf_hub_download(TOKENIZER, name))

    folder.mkdir()
    (folder / "model.safetensors").symlink_to(source("model.safetensors"))
    config = json.loads(source("config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 262_144}))
    # The markers take the places of SmolLM2's spare special tokens, so that the vocabulary keeps its size.
    tokenizer = json.loads(source("tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for added, marker in zip(tokenizer["added_tokens"][3:], MARKERS, strict=False):
        vocabulary[marker] = vocabulary.pop(added["content"])
        added.update(content=marker, special=False)
    Tokenizer.from_str(json.dumps(tokenizer)).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": template.read_text()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class Recorder:
    """ASGI middleware that keeps each request and its response."""

    def __init__(self):
        self.requests = []

    def wrap(self, app):
        async def recorded(scope, receive, send):
            entry = {"path": scope.get("path"), "status": None, "body": b"", "response": b""}
            self.requests.append(entry)

            async def receive_and_keep():
                message = await receive()
                entry["body"] += message.get("body", b"")
                return message

            async def keep_and_send(message):
                entry["status"] = message.get("status", entry["status"])
                entry["response"] += message.get("body", b"")
                await send(message)

            await app(scope, receive_and_keep, keep_and_send)

        return recorded

    def refusals(self):
        """A stream may carry its refusal as an event."""
        posts = [each for each in self.requests if each["body"]]
        return [
            each
            for each in posts
            if each["status"] != 200 or b"response.failed" in each["response"] or is_overflow(each)
        ]


def run_client(folder, client, *arguments):
    command = [sys.executable, "-m", "tplocal", "connect", client, "--", *arguments]
    with (folder / "output.txt").open("a+") as output:
        start = output.tell()
        process = subprocess.Popen(
            command,
            cwd=folder / "project",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            process.wait(RUN_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(start)
        return process.wait(), output.read()


def reuse(earlier, prompt):
    """The share of a prompt that lies in whole pages of an earlier prompt and its answer."""
    common = len(os.path.commonprefix([earlier[0] + earlier[1], prompt]))  # noqa: RUF071 (not paths)
    return common // PAGE_TOKENS * PAGE_TOKENS / len(prompt), common >= len(earlier[0])


def is_overflow(request):
    """Codex gets an empty response with the prompt's size."""
    response = request["response"]
    sent_on = b'"end_turn":false' in response and b"response.output_item.added" not in response
    return sent_on or b"context_length_exceeded" in response or b"prompt is too long" in response


def agent_task(folder, client, rank, recorder, context):
    from support.agent_task import DONE, DRIVERS, TASK, ScriptedModel

    driver = DRIVERS[client]
    model = rank.reply = ScriptedModel(driver, folder / "project", context, rank)
    status, output = run_client(folder, client, *driver.start, TASK)
    resumed_after = []
    while DONE not in output and model.steps and len(resumed_after) < MAX_RESUMES:
        resumed_after.append(model.steps[-1])
        status, output = run_client(folder, client, *driver.resume, "Go on.")
    (folder / "prompts.json").write_text(json.dumps(list(zip(model.steps, model.prompts, strict=True))))

    shares = []
    earlier = None
    for step, exchange in zip(model.steps, rank.exchanges, strict=True):
        if step == "aside":
            earlier = earlier if len(exchange[0]) < TITLE_TOKENS else None  # a summary replaces the history
            continue
        if earlier:
            shares.append(reuse(earlier, exchange[0]))
        earlier = exchange if step in ORDINARY_STEPS else None
    refusals = recorder.refusals()
    overflows = [each for each in refusals if is_overflow(each)]
    after_image = model.prompts[model.steps.index("cut-off")] if "cut-off" in model.steps else ""
    checks = {
        "finished": DONE in output,  # opencode exits with 1 after any refusal, even one that it got over
        "needed no second message": not resumed_after,
        "edited": (folder / "project/greeting.txt").read_text() == "Hello\n",
        "read the image": "image" in after_image.rpartition("</tool_call>")[2].lower(),
        "went on after the cut-off call": "log" in model.steps,
        "did not run the cut-off call": not list((folder / "project").glob("never*")),
        "compacted in time": "growth" in model.compactions and all(b"dump.txt" in each["body"] for each in overflows),
        "compacted after an overflow": "overflow" in model.compactions and bool(overflows),
        "no other refusal": len(refusals) == len(overflows),
        "reuse": bool(shares) and min(shares)[0] >= MIN_REUSE,
    }
    lengths = [len(prompt) for step, (prompt, _) in zip(model.steps, rank.exchanges, strict=True) if step != "aside"]
    figures = {
        "requests": len(model.steps),
        "first prompt": lengths[:1],
        "longest prompt": max(lengths, default=0),
        "ordinary steps": len(shares),
        "least reuse": round(min(shares, default=[0])[0], 3),
        "mean reuse": round(sum(share for share, _ in shares) / max(len(shares), 1), 3),
        "kept the whole last prompt": sum(kept for _, kept in shares),
        "overflows": len(overflows),
        "exit status": status,
        "resumed after": resumed_after,
    }
    return checks, figures


def aider_task(folder, client, rank, recorder, context):
    """aider calls no tools: it reads edits out of the answer."""
    options = ("--no-git", "--yes-always", "--no-analytics", "--no-check-update")
    rank.reply = lambda prompt: "A typo.\n</think>\n\ngreeting.txt\n```\nHello\n```\n"
    status, output = run_client(folder, client, *options, "--message=Mend it.", "greeting.txt")
    _, tokens = run_client(folder, client, *options, "--message=/tokens")
    checks = {
        "finished": status == 0,
        "edited": (folder / "project/greeting.txt").read_text() == "Hello\n",
        "knows the context": f"{context - context // 4:,} tokens max" in tokens and "Unknown context" not in output,
        "no refusal": not recorder.refusals(),
    }
    return checks, {"requests": len(rank.exchanges)}


def try_client(root, client, context):
    """Runs in a process of its own, which never leaves the namespace."""
    enter_sandbox()
    folder = root / client
    for name in ("home", "project", "run", "tmp"):
        (folder / name).mkdir(parents=True)
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=f"{folder}/home", XDG_RUNTIME_DIR=f"{folder}/run", TMPDIR=f"{folder}/tmp")
    os.environ["LANG"] = "C.UTF-8"

    import pytest

    from support.agent_task import write_project
    from support.scripted_api import TextRank, scripted_instance
    from tplocal.app.server import server

    write_project(folder / "project")
    recorder = Recorder()
    http_server = server.HttpServer
    pytest.MonkeyPatch().setattr(server, "HttpServer", lambda app, *rest: http_server(recorder.wrap(app), *rest))
    rank = TextRank(None)
    with scripted_instance(root / "model", rank, served_model_name=MODEL, api_key=KEY, context=context) as instance:
        instance.session.wait_until_ready()
        version = run_client(folder, client, "--version")[1].strip().rpartition("\n")[2]
        task = aider_task if client == "aider" else agent_task
        checks, figures = task(folder, client, rank, recorder, context)
    (folder / "requests.json").write_text(json.dumps(recorder.requests, default=bytes.decode))
    checks["wrote no config file"] = not any(list((folder / "home").glob(each)) for each in CONFIG_FILES)
    failed = [name for name, passed in checks.items() if not passed]
    print(f"{client} ({version}): {'FAILED ' + ', '.join(failed) if failed else 'passed'}")
    print(*(f"  {name}: {value}" for name, value in figures.items()), sep="\n")
    for each in [each for each in recorder.refusals() if not is_overflow(each)][:5]:
        print(f"  {each['path']} {each['status']} {each['response'][-300:].decode(errors='replace').strip()}")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", default=["claude", "codex", "opencode"])
    parser.add_argument("--template", type=Path, required=True)
    parser.add_argument("--context", type=int, default=65_536)
    parser.add_argument("--keep", type=Path, help="a new folder for the requests, the prompts and the clients' output")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return try_client(options.inside, options.clients[0], options.context)
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        write_model(root / "model", options.template)
        shared = [f"--template={options.template}", f"--context={options.context}", f"--inside={root}"]
        statuses = [subprocess.call([sys.executable, __file__, client, *shared]) for client in options.clients]
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
