"""A pool of two models, through the openai and ollama packages.

    PYTHONPATH=tests python tests/benchmarks/pool.py alternate   # SmolLM2 135M and 360M, with room for both, then one
    PYTHONPATH=tests python tests/benchmarks/pool.py leaks       # 100 swaps between those two
    PYTHONPATH=tests python tests/benchmarks/pool.py gpu         # first tokens after swaps between two 16 GB models

A model is made too large for company by the cache that it asks for. On the CPU that memory is planned, and mostly never
written, so only the pool's ledger can keep the two apart.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.checkpoints import SMOL
from support.processes import Launcher, eventually, ranks_of, run_cli
from support.shapes import SHAPES, write_checkpoint, write_tokenizer
from tplocal.core.units import MIB

MODELS = {"small": SMOL, "large": SMOL.replace("135M", "360M")}
QUESTIONS = ["Describe a lighthouse.", "Why do cats purr?", "Give me a name for a bakery.", "What is a prime number?"]
ANSWER_TOKENS = 12
SETTLING_SWAPS = 10
MAX_GROWTH_MIB = 20
MAX_SWAP_SECONDS = 8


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


def alternate(folder):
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


def leaks(folder, swaps=100):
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


def gpu(folder):
    shape = SHAPES["Llama-3.1-8B"]
    models = {name: folder / name for name in ("one", "two")}
    for path in models.values():
        path.mkdir()
        write_checkpoint(path, shape)
        write_tokenizer(path, shape["vocab_size"])
    with pool(folder, models, crowded=True, gpus="0") as (_, http):
        seconds = [swap(http, name) for name in [*models] * 4]
        assert loads(http) == len(seconds)
    swaps = seconds[2:]  # the first loads compile kernels and read tokenizers
    print(f"First loads {seconds[0]:.1f} and {seconds[1]:.1f} s")
    print(f"Swaps: median {statistics.median(swaps):.1f} s, at most {max(swaps):.1f}")
    return max(swaps) <= MAX_SWAP_SECONDS


def main():
    trials = {each.__name__: each for each in (alternate, leaks, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    trial = trials[parser.parse_args().trial]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder  # apart from the user's own instances
        sys.exit(not trial(Path(folder)))


if __name__ == "__main__":
    main()
