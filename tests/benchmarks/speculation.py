"""What speculation costs and gains, through the whole product.

    python tests/benchmarks/speculation.py CASE ... [NAME=VALUE ...]

Each case but `real` is one launch of random weights in 4 bits on the first card, and times whole rounds. They are given
in plain steps: those of the model's `-off` case if that came earlier, or else the launch's own, which include the
drafter's upkeep. `real` has SmolLM2-360M-Instruct edit a passage and write freely, with and without drafts.
NAME=VALUE pairs are launch options.
"""

import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tplocal
from support.dflash import QWEN3_5_27B_DFLASH, QWEN3_5_27B_DFLASH2
from support.shapes import write_config
from tplocal.core.bench.workloads import Workload, time_run
from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.client.session import Session
from tplocal.core.settings import parse_settings

DENSE, EXPERTS = shape_config("Qwen3.5-27B"), shape_config("Qwen3.5-35B-A3B")
# For trying the script on a CPU.
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64, "vocab_size": 4096}
TINY = DENSE | SMALL | {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
TINY_DFLASH = (
    QWEN3_5_27B_DFLASH
    | SMALL
    | {
        "num_key_value_heads": 2,
        "num_target_layers": 4,
        "dflash_config": {"block_size": 8, "mask_token_id": 4095, "target_layer_ids": [0, 2]},
    }
)


@dataclass(frozen=True)
class Case:
    model: dict
    # The most that a round should take, in plain steps of as many streams, by its streams and drafts.
    targets: dict[tuple[int, int], float] = field(default_factory=dict)
    drafter: dict | None = None


CASES = {
    "27B-off": Case(DENSE),
    "27B-mtp": Case(DENSE, {(1, 4): 1.3, (8, 2): 1.35}),
    "27B-dflash": Case(DENSE, {(1, 7): 1.45}, QWEN3_5_27B_DFLASH),
    "27B-dflash2": Case(DENSE, {(1, 7): 1.45}, QWEN3_5_27B_DFLASH2),
    "35B-off": Case(EXPERTS),
    "35B-mtp": Case(EXPERTS, {(1, 3): 1.65}),
    "tiny-off": Case(TINY),
    "tiny-mtp": Case(TINY, {(1, 4): 1.3, (8, 2): 1.35}),
    "tiny-dflash": Case(TINY, {(1, 7): 1.45}, TINY_DFLASH),
}
OUTPUT_TOKENS = {1: 384, 8: 128}  # by the number of streams

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The lighthouse keeper rose before dawn and climbed the ninety steps to the lamp. He wiped the salt from the "
    "glass, trimmed the wick and wrote the weather in his book. On Tuesday a boat brought flour, oil and letters "
    "from the mainland. The keeper read each letter twice, then put it in a tin box under his bed. In winter the "
    "storms kept the boat away for weeks, and he lived on dried fish and tea. He said that he was never lonely, "
    "because the sea had something new to say every hour. When the light was made automatic, he moved to a cottage "
    "in the village, where he still rose before dawn and looked out of the window to see that the lamp was burning."
)
TASKS = {
    "Edit": f'Repeat this passage exactly, but change "Tuesday" to "Friday" and "tea" to "coffee".\n\n{PASSAGE}',
    "Free text": "Write a short story about a cartographer who maps a city that changes every night.",
}
RUNS = 3


def time_case(name, folder, options, steps_when_off):
    """`steps_when_off` has the seconds of a plain step by the number of streams, and an `-off` case fills it."""
    case = CASES[name]
    launch = {"model": str(write_config(folder / "model", case.model)), "gpus": "0", "quantize": "int4"}
    launch |= {"context": 2048, "max_batch": 8, "speculate": "on" if case.targets else "off"}
    if case.drafter:
        launch["draft"] = str(write_config(folder / "drafter", case.drafter))
    # Drafts share the model's noise, so flat logits would have them accepted. This gives random ones a spread of 6.
    temperature = 0.02 * math.sqrt(case.model["hidden_size"]) / 6
    began = time.monotonic()
    with Session(parse_settings(launch | options), random_weights=True) as session:
        session.start()
        engine_client = session.wait_until_ready()
        print(f"{name}: ready in {time.monotonic() - began:.1f} s", flush=True)

        def timed(streams, guesses):
            sizes = {"prompt_tokens": 128, "output_tokens": OUTPUT_TOKENS[streams], "streams": streams}
            workload = Workload(**sizes, runs=1, guesses=guesses, temperature=temperature)
            if guesses is not None:  # the policy's first probes are part of its loss
                time_run(engine_client, replace(workload, output_tokens=8))
            return time_run(engine_client, workload)

        if case.targets:
            time_rounds(engine_client, case.targets, timed, steps_when_off)
            return
        for streams in OUTPUT_TOKENS:
            steps_when_off[streams] = timed(streams, 0).step_seconds
            print(f"  {streams} x plain: {1000 * steps_when_off[streams]:.3f} ms", flush=True)


def time_rounds(engine_client, targets, timed, steps_when_off):
    plain_steps = dict(steps_when_off)
    for (streams, guesses), target in targets.items():
        own_step = timed(streams, 0).step_seconds
        plain_step = plain_steps.setdefault(streams, own_step)
        upkeep = f", {own_step / plain_step - 1:+.1%} for the drafter's upkeep" if steps_when_off else ""
        print(f"  {streams} x plain: {1000 * own_step:.3f} ms{upkeep}", flush=True)
        step = timed(streams, guesses).step_seconds
        figures = f"{1000 * step:.3f} ms, {step / plain_step:.3f} plain steps (target {target})"
        print(f"  {streams} x {guesses} drafts: {figures}", flush=True)

    before = engine_client.stats
    loss = 1 / timed(1, None).tokens_per_second / plain_steps[1] - 1
    after = engine_client.stats
    rounds = f"{after.drafts - before.drafts} rounds, which accepted {after.accepted - before.accepted}"
    print(f"  left to the policy: {loss:+.1%} a token (target +3%), with {rounds}", flush=True)


def time_answer(engine_client, text, temperature, always):
    """`always` drafts so many tokens in every step, whether or not that pays."""
    options = {"temperature": temperature, "seed": 0, "max_tokens": 160}
    prompt = engine_client.codec.encode_chat([{"role": "user", "content": text}])
    rates = []
    for _ in range(RUNS):
        plain, drafted = (
            engine_client.submit(prompt, options, continues=False, fixed_num_draft_tokens=drafts).wait()
            for drafts in (0, always)
        )
        assert drafted.tokens == plain.tokens
        rates.append((plain.tokens_per_second, drafted.tokens_per_second))
    without, with_drafts = map(statistics.median, zip(*rates, strict=True))
    accepted = f"{drafted.accepted_draft_tokens} of {drafted.draft_tokens}"
    return f"{accepted} | {drafted.tokens_per_step:.2f} | {without:.1f} | {with_drafts:.1f}"


def time_real_weights(options):
    print("| Guesses from | Task | Temperature | Accepted | Tokens a step | Without, tok/s | With |")
    for source, draft, always in (("n-grams", None, None), ("135M, 4 a step", DRAFT, 4)):
        with tplocal.launch(MODEL, draft=draft, **options) as launched:
            for task, question in TASKS.items():
                for temperature in (0, 0.7):
                    figures = time_answer(launched._session.engine_client, question, temperature, always)
                    print(f"| {source} | {task} | {temperature} | {figures} |", flush=True)


def main(arguments):
    options = dict(each.split("=") for each in arguments if "=" in each)
    names = [each for each in arguments if "=" not in each]
    if not names or not set(names) <= {"real", *CASES}:
        sys.exit(f"Name one or more of: real, {', '.join(CASES)}.")
    steps_when_off = {}  # by model
    for name in names:
        if name == "real":
            time_real_weights(options)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            time_case(name, Path(scratch), options, steps_when_off.setdefault(name.partition("-")[0], {}))


if __name__ == "__main__":
    main(sys.argv[1:])
