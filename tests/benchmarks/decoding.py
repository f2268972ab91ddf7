"""Decoding against the memory's roof, on one card and through the whole product, with random weights.

Run: python tests/benchmarks/decoding.py [NAME ...]
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.shapes import SHAPES, write_config
from tplocal.core.bench.workloads import Workload, run_bench
from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.client.session import Session
from tplocal.core.settings import Settings

USUAL = Workload(prompt_tokens=128, output_tokens=128, runs=3)
WORKLOADS = {
    "one stream": USUAL,
    "4 drafts": replace(USUAL, guesses=4, output_tokens=64, runs=1),
    "32 streams": replace(USUAL, streams=32, output_tokens=64, runs=1),
    "64k of history": replace(USUAL, prompt_tokens=65_536, runs=1),
    "prompt of 2,048": replace(USUAL, prompt_tokens=2048, output_tokens=2, runs=1),
}
ALONE = ["one stream"]
WITH_PREFILL = [*ALONE, "prompt of 2,048"]
ALL = [name for name in WORKLOADS if name != "64k of history"]
LLAMA = shape_config("Llama-3.1-8B")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
# One rank's share at TP 4, without its all-reduces.
QUARTER = {
    "intermediate_size": 4352,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "vocab_size": 62_080,
}
INT4 = {"quantize": "int4"}
# The config, the launch's options and the workloads.
MODELS = {
    "Llama-bfloat16": (LLAMA, {}, ALL),
    "Llama-fp8": (LLAMA, {"quantize": "fp8"}, WITH_PREFILL),
    "Llama-int8": (LLAMA | {"quantization_config": GPTQ | {"bits": 8}}, {}, WITH_PREFILL),
    "Llama-int4": (LLAMA, INT4, ALL),
    "Llama-g32": (LLAMA | {"quantization_config": GPTQ | {"group_size": 32}}, {}, ALONE),
    "Llama-desc_act": (LLAMA | {"quantization_config": GPTQ | {"desc_act": True}}, {}, ALONE),
    "Llama-fp8-cache": (LLAMA, {"kv_cache": "fp8"}, ALONE),
    "Qwen3.5-27B": (shape_config("Qwen3.5-27B"), INT4, ALL),
    "Qwen3.5-27B-quarter": (shape_config("Qwen3.5-27B") | QUARTER, INT4, ["one stream", "64k of history"]),
    "gpt-oss-20b": (SHAPES["gpt-oss-20b"], {}, ["one stream", "4 drafts"]),
}


def measure(name, folder):
    config, options, workloads = MODELS[name]
    context = max(32_768, *(WORKLOADS[label].prompt_tokens + USUAL.output_tokens for label in workloads))
    settings = Settings(model=str(write_config(folder, config)), gpus=("0",), context=context, **options)
    session, began = Session(settings, random_weights=True), time.monotonic()
    try:
        session.start()
        engine_client = session.wait_until_ready()
        print(f"{name}: ready in {time.monotonic() - began:.1f} s", flush=True)
        plain_step = None
        for label in workloads:
            workload = WORKLOADS[label]
            result = run_bench(engine_client, workload)
            plain_step = plain_step or result.step_seconds
            if workload.output_tokens == 2:
                figures = f"first token in {result.first_token_seconds * 1000:.1f} ms"
            elif workload.guesses:
                figures = f"{result.step_seconds / plain_step:.3f} plain steps"
            else:
                share = f", {result.share_of_roof:.1%} of the roof" if workload.streams == 1 else ""
                figures = f"{result.tokens_per_second * workload.streams:,.1f} tok/s{share}"
            print(f"  {label}: {figures}", flush=True)
    finally:
        session.stop()


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(each, Path(scratch) / each)
