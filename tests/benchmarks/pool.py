"""A pool of two models, through the openai and ollama packages.

    PYTHONPATH=tests python tests/benchmarks/pool.py alternate   # SmolLM2 135M and 360M, with room for both, then one
    PYTHONPATH=tests python tests/benchmarks/pool.py leaks       # 100 swaps between those two
    PYTHONPATH=tests python tests/benchmarks/pool.py gpu         # first tokens after swaps between two 16 GB models
    PYTHONPATH=tests python tests/benchmarks/pool.py cpu         # the same with SmolLM2 135M

A model is made too large for company by the cache that it asks for. On the CPU that memory is planned, and mostly never
written, so only the pool's ledger can keep the two apart.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil

from support.checkpoints import SMOL
from support.processes import Launcher, eventually, ranks_of, run_cli
from support.shapes import SHAPES, write_checkpoint, write_tokenizer
from tplocal.core.launch.logfile import launch_logs
from tplocal.core.units import MIB

MODELS = {"small": SMOL, "large": SMOL.replace("135M", "360M")}
QUESTIONS = ["Describe a lighthouse.", "Why do cats purr?", "Give me a name for a bakery.", "What is a prime number?"]
ANSWER_TOKENS = 12
SETTLING_SWAPS = 10
MAX_GROWTH_MIB = 20
MAX_SWAP_SECONDS = 8
PHASE_LINE = re.compile(r"^(\S+ \S+) rank 0 info: ([a-z ]+) \(pid \d+\)$", re.MULTILINE)


@cache
def crowding_cache(model, gpus):
    """Tokens whose cache takes three fifths of the device's free memory."""
    plan = json.loads(run_cli("plan", model, "--gpus", gpus, "--json").stdout)
    [rank] = plan["ranks"]
    return int(0.6 * rank["free_bytes"] / rank["cache_bytes"] * plan["cache_tokens"])


@contextmanager
def pool(folder, models, *, crowded, gpus="cpu"):
    arguments = []
    for name, model in models.items():
        options = {"model": str(model), "gpus": gpus}
        if crowded:
            options["cache"] = crowding_cache(model, gpus)
        profile = folder / f"{name}.toml"
        profile.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in options.items()))
        arguments += ["--profile", profile]
    with Launcher(*arguments) as launcher, launcher.client() as http:
        yield launcher, http


def loads(http):
    lines = http.get("/metrics").text.splitlines()
    return sum(int(float(line.split()[-1])) for line in lines if line.startswith("tplocal:model_loads_total"))


def alternate(folder, _options):
    expected = {
        (name, question): run_cli(
            "chat", model, "-p", question, "--temperature", 0, "--max-tokens", ANSWER_TOKENS
        ).stdout.strip()
        for name, model in MODELS.items()
        for question in QUESTIONS
    }
    assert all(expected["small", each] != expected["large", each] for each in QUESTIONS)
    return all(_alternate(folder, expected, crowded) for crowded in (False, True))


def _alternate(folder, expected, crowded):
    import ollama
    import openai

    with pool(folder, MODELS, crowded=crowded) as (launcher, http):
        gpt = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
        llama = ollama.Client(str(http.base_url))
        most_ranks = 0

        def is_right(turn):
            nonlocal most_ranks
            client, name, question = turn
            messages = [{"role": "user", "content": question}]
            if client is gpt:
                reply = gpt.chat.completions.create(
                    model=name, messages=messages, temperature=0, max_tokens=ANSWER_TOKENS
                )
                text = reply.choices[0].message.content
            else:
                reply = llama.chat(name, messages, options={"temperature": 0, "num_predict": ANSWER_TOKENS})
                text = reply.message.content
            most_ranks = max(most_ranks, len(ranks_of(launcher.process.pid)))
            return (reply.model.removesuffix(":latest"), text.strip()) == (name, expected[name, question])

        turns = [(client, *key) for client in (gpt, llama) for key in expected] * 3
        random.Random(0).shuffle(turns)
        with ThreadPoolExecutor(6) as threads:
            right = sum(threads.map(is_right, turns))
        room = "one" if crowded else "both"
        print(f"Room for {room}: {right} of {len(turns)} right, {loads(http)} loads, at most {most_ranks} at once")
    return right == len(turns) and most_ranks == (1 if crowded else 2)


def swap(http, name):
    started = time.perf_counter()
    http.post("/v1/completions", json={"model": name, "prompt": [5] * 128, "max_tokens": 1}).raise_for_status()
    return time.perf_counter() - started


def leaks(folder, options):
    swaps = options.swaps or 100
    readings = []
    with pool(folder, MODELS, crowded=True) as (launcher, http):
        process = psutil.Process(launcher.process.pid)
        for number in range(swaps + 1):
            swap(http, list(MODELS)[number % 2])
            eventually(lambda: len(ranks_of(process.pid)) == 1)
            if number % SETTLING_SWAPS == 0:
                counts = len(process.children(recursive=True)), process.num_fds(), process.num_threads()
                readings.append((process.memory_info().rss // MIB, *counts))
                print(f"swap {number}: %d MiB, %d processes, %d descriptors, %d threads" % readings[-1], flush=True)
        assert loads(http) == swaps + 1
    memory, processes, descriptors, _ = (last - first for first, last in zip(readings[1], readings[-1], strict=True))
    return memory <= MAX_GROWTH_MIB and processes <= 0 and descriptors <= 0


def phases_between(start, end):
    """Seconds, from the logs. A load begins with planning and the other model's eviction."""
    lines = (line for log in launch_logs() for line in PHASE_LINE.findall(log.read_text()))
    marks = sorted(((datetime.fromisoformat(at), phase) for at, phase in lines), key=lambda mark: mark[0])
    marks = [(start, "evicting"), *(mark for mark in marks if mark[0] >= start), (end, "")]
    names = {"ready": "first token"}
    return [(names.get(phase, phase), (until - at).total_seconds()) for (at, phase), (until, _) in pairwise(marks)]


def time_swaps(folder, model, gpus, options):
    """Two profiles of one checkpoint. Members share nothing but the page cache, which is to be warm anyway."""
    names = ("one", "two")
    seconds = []
    with pool(folder, dict.fromkeys(names, model), crowded=True, gpus=gpus) as (launcher, http):
        for number in range(len(names) + (options.swaps or 4)):
            time.sleep(options.pause)
            start = datetime.now()
            seconds.append(swap(http, names[number % 2]))
            phases = ", ".join(f"{phase} {took:.2f}" for phase, took in phases_between(start, datetime.now()))
            print(f"{'First load' if number < len(names) else 'Swap'} {seconds[-1]:.2f} s: {phases}", flush=True)
        assert (loads(http), len(ranks_of(launcher.process.pid))) == (len(seconds), 1)
    swaps = seconds[len(names) :]  # the first loads compile kernels and read tokenizers
    print(f"Swaps: median {statistics.median(swaps):.1f} s, from {min(swaps):.1f} to {max(swaps):.1f}")
    return max(swaps) <= MAX_SWAP_SECONDS


def gpu(folder, options):
    shape = SHAPES["Llama-3.1-8B"]
    model = folder / "model"
    model.mkdir()
    write_checkpoint(model, shape, sparse=options.sparse)
    write_tokenizer(model, shape["vocab_size"])
    return time_swaps(folder, model, "0", options)


def cpu(folder, options):
    return time_swaps(folder, SMOL, "cpu", options)


def main():
    trials = {each.__name__: each for each in (alternate, leaks, gpu, cpu)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--swaps", type=int, help="how many: by default 100 for leaks, and 4 for gpu and cpu")
    parser.add_argument("--pause", type=float, default=0, help="seconds before each timed swap; none is the worst case")
    parser.add_argument(
        "--sparse",
        action="store_true",
        help="write no weights for gpu: the first load fills the page cache with zeros (on ext4 or XFS, not tmpfs)",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = os.environ["XDG_STATE_HOME"] = folder  # apart from the user's own instances
        sys.exit(not trials[options.trial](Path(folder), options))


if __name__ == "__main__":
    main()
