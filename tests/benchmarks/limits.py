"""What a client can grow, at its usual size and at ten times that, under caps on memory and time.

    PYTHONPATH=tests python tests/benchmarks/limits.py [WORD ...]

Each case gets a new launcher, with SmolLM2's tokenizer, a context of 256k, 1,024 descriptors and a scripted rank. Time
is its CPU time and its children's, memory is how far its peak rose, and the stall is the longest wait for /health.
WORD picks cases. It exits with 1 if a status is wrong, a cap is passed, or the cost grows faster than the size.
"""

import json
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
from huggingface_hub import snapshot_download

from support.scripted_api import TOKEN, Rank, connect, scripted_session
from tplocal.app.server.server import ApiServer
from tplocal.core.text.parsers.output_parser import TOOL_FORMATS, OutputParser
from tplocal.core.text.parsers.parts import merge_parts
from tplocal.core.units import GIB, MIB

MAX_SECONDS = 10
MAX_MIB = 400
MAX_GROWTH = 20  # in time, for ten times the size
NOISE_SECONDS = 0.05

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
PROSE = "The quick brown fox jumps over the lazy dog. "  # ten tokens
CSV = "".join(f"{row},{row * 7919 % 1000}.5,ok\n" for row in range(1000))
STEP = [
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": '{"path": "a"}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "def main(): pass"},
]


def csv(size):
    return HELLO | {"messages": [{"role": "user", "content": CSV * (size // len(CSV))}]}


def tools(count):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    functions = [{"function": {"name": f"tool{index}", "parameters": schema}} for index in range(count)]
    return HELLO | {"tools": functions, "tool_choice": "required"}


def stops(tokens, text):
    return {"prompt": "Hi", "max_tokens": tokens, "stop": [f"{(text * 999)[:999]}#{index}" for index in range(64)]}


def post(path, body, copies=1):
    """A case's work, with its body encoded beforehand."""
    content = json.dumps(body, separators=(",", ":")).encode()

    def send(client):
        with ThreadPoolExecutor(copies) as threads:
            return set(threads.map(lambda _: client.post(path, content=content).status_code, range(copies)))

    return send


def idle(count):
    def send(client):
        with ExitStack() as connections:
            for _ in range(count):
                connections.enter_context(connect(client))
            return {client.post(CHAT, json=HELLO).status_code}

    return send


def answer_text(client):
    return client.post("/detokenize", json={"tokens": [TOKEN]}).json()["prompt"]


def scoring(n):
    return post(COMPLETIONS, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": n})


def enum(size):
    schema = {"enum": [f"value {index}" for index in range(size)]}
    return post(CHAT, HELLO | {"response_format": {"type": "json_object", "schema": schema}})


# Each has its usual size, the work for a size, and the statuses that are right at ten times the size.
CASES = {
    "prompt tokens": (20_000, lambda n: post(COMPLETIONS, {"prompt": PROSE * (n // 10), "max_tokens": 1}), {200}),
    "prompt token ids": (20_000, lambda n: post(COMPLETIONS, {"prompt": [5] * n, "max_tokens": 1}), {200}),
    "prompt of spaces": (400_000, lambda n: post(COMPLETIONS, {"prompt": " " * n, "max_tokens": 1}), {200}),
    "CSV bytes": (800_000, lambda n: post(CHAT, csv(n)), {400}),
    "CSV bytes, 8 at once": (800_000, lambda n: post(CHAT, csv(n), copies=8), {400}),
    "tokens to count": (40_000, lambda n: post("/tokenize", {"prompt": PROSE * (n // 10)}), {200}),
    "tokens to detokenize": (20_000, lambda n: post("/detokenize", {"tokens": [500] * n}), {200}),
    "tool steps": (200, lambda n: post(CHAT, HELLO | {"messages": HELLO["messages"] + STEP * n}), {200}),
    "tool results in a row": (1000, lambda n: post(CHAT, HELLO | {"messages": STEP[1:] * n}), {200}),
    "items of one turn": (
        5000,
        lambda n: post(
            "/v1/responses", {"input": [{"role": "assistant", "content": "Yes"}] * n, "max_output_tokens": 1}
        ),
        {200},
    ),
    "Anthropic's blocks": (
        5000,
        lambda n: post("/v1/messages", HELLO | {"messages": [{"role": "user", "content": "Yes"}] * n}),
        {200},
    ),
    "forced tools": (50, lambda n: post(CHAT, tools(n)), {200, 400}),
    "values of an enum": (1000, enum, {200, 400}),
    "ignored keys": (130_000, lambda n: post(CHAT, HELLO | {"x": {f"{key:x}": 0 for key in range(n)}}), {400}),
    "ignored keys, within": (59_000, lambda n: post(CHAT, HELLO | {"x": {f"{key:x}": 0 for key in range(n)}}), {200}),
    "ignored numbers": (190_000, lambda n: post(CHAT, HELLO | {"x": [0.5] * n}), {200}),
    "scored prompts": (2, scoring, {200}),
    "scored prompts, past": (7, scoring, {400}),
    "tokens with logprobs": (
        2000,
        lambda n: post(CHAT, HELLO | {"max_tokens": n, "logprobs": True, "top_logprobs": 20}),
        {200},
    ),
    "answer tokens": (2000, lambda n: post(CHAT, HELLO | {"max_tokens": n}), {200}),
    "tokens, 64 long stops": (1000, lambda n: lambda c: post(COMPLETIONS, stops(n, answer_text(c)))(c), {200}),
    "answers": (12, lambda n: post(COMPLETIONS, {"prompt": PROSE * 1000, "n": n}), {200}),
    "idle connections": (300, idle, {200}),
}


def serve(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    resource.setrlimit(resource.RLIMIT_DATA, (2 * GIB, 2 * GIB))
    rank = Rank()
    rank.length = sys.maxsize
    with scripted_session(folder, rank, context=256 * 1024, port=0) as session, ApiServer(session.settings) as server:
        server.serve(session)
        print(server.url, flush=True)
        sys.stdin.read()


def cpu_seconds(launcher):
    return sum(sum(each.cpu_times()[:4]) for each in [launcher, *launcher.children()])


def status_mib(launcher, field):
    return int(Path(f"/proc/{launcher.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / MIB


def measure(launcher, client, work):
    """The statuses, the seconds, the MiB and the stall."""
    done = threading.Event()

    def longest_stall():
        longest = 0
        while not done.wait(0.05):
            longest = max(longest, client.get("/health").elapsed.total_seconds())
        return longest

    Path(f"/proc/{launcher.pid}/clear_refs").write_text("5")  # resets the peak
    seconds, mib = cpu_seconds(launcher), status_mib(launcher, "VmRSS")
    with ThreadPoolExecutor(1) as watcher:
        stall = watcher.submit(longest_stall)
        try:
            statuses = work(client)
        finally:
            done.set()
    return statuses, cpu_seconds(launcher) - seconds, status_mib(launcher, "VmHWM") - mib, stall.result()


def run_case(folder, name):
    size, case, expected = CASES[name]
    command = [sys.executable, __file__, "--serve", folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=process.stdout.readline().strip(), timeout=200, trust_env=False) as client,
    ):
        launcher = psutil.Process(process.pid)
        client.post(CHAT, json=HELLO | {"logprobs": True})  # starts the template's process, and builds the vocabulary
        _, usual_seconds, usual_mib, _ = measure(launcher, client, case(size))
        statuses, seconds, mib, stall = measure(launcher, client, case(10 * size))
    ok = statuses <= expected and mib <= MAX_MIB and in_time(usual_seconds, seconds)
    figures = f"{usual_seconds:5.2f} s {usual_mib:4.0f} MiB | {seconds:5.2f} s {mib:4.0f} MiB, stall {stall:.2f} s"
    print(f"{name:24} {size:7} {figures} {sorted(statuses)} {'' if ok else 'FAILED'}", flush=True)
    return ok


def in_time(usual_seconds, seconds):
    return seconds <= min(MAX_SECONDS, MAX_GROWTH * max(usual_seconds, NOISE_SECONDS))


def parse_seconds(tool_format, text, piece_chars):
    began = time.process_time()
    parser = OutputParser("", tool_format, [{"name": "f"}])
    parts = [part for at in range(0, len(text), piece_chars) for part in parser.push(text[at : at + piece_chars])]
    merge_parts(parts + parser.push("", last=True))
    return time.process_time() - began


def run_parser(tool_format):
    """A model that is stuck repeats itself until the token limit. A slow reader brings it all at once."""
    marker = tool_format.layout.open
    stuck = [("x", " "), ("<think>x", "\n"), ("", marker or "{"), (marker + '{"name": "f", "arguments": {"a": "', "x")]
    stuck += [(marker + "call:f{a:[", "1,"), (marker + "<function=f>", "<parameter=a>1</parameter>")]
    head = marker + tool_format.call_head("f")
    stuck += [(head + "<parameter=a>", unit) for unit in ("</function>x", "<parameter=b>", "</parameter> ")]
    stuck += [("<think>", head), (head + '{"a": "', '", "'), (head + '{"a": "', "\\u"), (head + "a:", "x,y")]
    timings = [
        [parse_seconds(tool_format, opening + unit * (size // len(unit)), piece_chars) for size in (20_000, 200_000)]
        for opening, unit in stuck
        for piece_chars in (4, sys.maxsize)
    ]
    ok = all(in_time(*pair) for pair in timings)
    usual_seconds, seconds = max(timings, key=lambda pair: pair[1])
    name = type(tool_format).__name__
    print(f"{name:24} {20_000:7} {usual_seconds:5.2f} s {'':8} | {seconds:5.2f} s {'' if ok else 'FAILED'}", flush=True)
    return ok


def main(words):
    def picked(name):
        return not words or any(word in name for word in words)

    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    patterns = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": ["*/*"]}
    smol = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns))
    with tempfile.TemporaryDirectory() as folder:
        for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            Path(folder, name).symlink_to(smol / name)
        config = json.loads((smol / "config.json").read_text()) | {"max_position_embeddings": 256 * 1024}
        Path(folder, "config.json").write_text(json.dumps(config))
        print(f"{'':24} {'usual size':25} | ten times that")
        results = [run_case(folder, name) for name in CASES if picked(name)]
    results += [run_parser(each) for each in TOOL_FORMATS if picked(type(each).__name__)]
    print(f"{sum(results)} of {len(results)} passed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main(sys.argv[1:]))
