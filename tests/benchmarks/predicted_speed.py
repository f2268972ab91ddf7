"""The planner's predicted speeds against the measured ones, for every kind of layer, on one card with random weights.

It fails if one stream's rate is off by more than a tenth, or a prompt's or a batch's by more than 15%. The models
launch together and are timed in turn, so all of them need a card of 80 GB; name fewer on a smaller one.

Run: python tests/benchmarks/predicted_speed.py [NAME ...]
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.shapes import SHAPES, write_config
from support.speeds import pipeline_speed
from tplocal.core.bench.workloads import Workload, run_bench, time_run
from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.client.session import Session
from tplocal.core.plan.kernel_counts import count_kernels
from tplocal.core.settings import Settings

TOLERANCES = {"one stream": 0.1, "a prompt": 0.15, "a batch": 0.15}
GPUS = ("0",)
WORKLOAD = Workload(prompt_tokens=128, output_tokens=256, runs=3)
PROMPT = replace(WORKLOAD, prompt_tokens=2048, output_tokens=2)
BATCH = replace(WORKLOAD, streams=16, runs=1)


class Case(NamedTuple):
    config: dict
    quantize: str | None
    fitted: bool  # the planner's constants were fitted to this shape


HYBRID_EXPERTS = shape_config("Qwen3.5-35B-A3B")
GEMMA_4 = {"model_type": "gemma4_text", "num_hidden_layers": 30, "head_dim": 256, "final_logit_softcapping": 30.0}
GEMMA_4_EXPERTS = GEMMA_4 | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 32,
    "top_k_experts": 8,
}
GEMMA_4_SMALL = GEMMA_4 | {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 12,
}
QWEN3_NEXT = HYBRID_EXPERTS | {
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "num_hidden_layers": 24,
    "num_experts": 32,
    "num_experts_per_tok": 10,
}
# To save memory, some mixtures have fewer experts than their namesakes. A token reads as many as it does in those.
CASES = {
    "Llama-3.1-8B": Case(SHAPES["Llama-3.1-8B"], "int4", fitted=True),
    "Qwen3.5-35B-A3B": Case(HYBRID_EXPERTS, "int4", fitted=True),
    "gpt-oss-20b": Case(SHAPES["gpt-oss-20b"] | {"num_local_experts": 8}, None, fitted=True),
    "Qwen3-4B": Case(shape_config("Qwen3-4B"), None, fitted=False),
    "Qwen3-Next-half": Case(QWEN3_NEXT, None, fitted=False),
    "gemma-4-experts": Case(GEMMA_4_EXPERTS, "int4", fitted=True),
    "gemma-4-per-layer-inputs": Case(GEMMA_4_SMALL, "fp8", fitted=False),
}


def settings_of(case, folder):
    """Just the cache and the CUDA graphs that the workloads need."""
    model = str(write_config(folder, case.config))
    sizes = {"context": 2304, "cache": 8192, "max_batch": BATCH.streams}
    return Settings(model=model, gpus=GPUS, quantize=case.quantize, speculate="off", **sizes)


def prediction_errors(name, engine_client):
    """Prints a model's rows, with the bytes and the kernels that a new fit needs."""
    plan = engine_client.plan
    model = plan.checkpoint.model
    [rank] = plan.parallel.ranks
    speed = pipeline_speed(model, plan.machine, [[rank.gpu]], plan.parallel.scheduler_config)
    result = run_bench(engine_client, WORKLOAD)
    prompt_seconds = min(time_run(engine_client, PROMPT).first_token_seconds for _ in range(PROMPT.runs))
    mean_history = BATCH.prompt_tokens + BATCH.output_tokens // 2
    rates = {
        "one stream": (speed.tokens_per_second, result.tokens_per_second),
        "a prompt": (
            PROMPT.prompt_tokens / speed.prompt_seconds(PROMPT.prompt_tokens),
            PROMPT.prompt_tokens / prompt_seconds,
        ),
        "a batch": (
            BATCH.streams / speed.batch_seconds(BATCH.streams, mean_history),
            BATCH.streams * time_run(engine_client, BATCH).tokens_per_second,
        ),
    }
    errors = {figure: predicted / measured - 1 for figure, (predicted, measured) in rates.items()}
    kernels = Counter()
    for layer in model.layers:
        kernels.update(count_kernels(layer))
    print(f"{name} in {plan.quantization or plan.dtype} ({'fitted' if CASES[name].fitted else 'not fitted'}):")
    for figure, (predicted, measured) in rates.items():
        print(f"  {figure}: predicted {predicted:.1f} tok/s, measured {measured:.1f}, {errors[figure]:+.1%}")
    print(f"  {result.bytes_per_token[0] / 1e9:.3f} GB a token; kernels: {dict(kernels)}", flush=True)
    return errors


def main(names):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        sessions = {}
        for name in names:
            session = Session(settings_of(CASES[name], Path(scratch) / name), random_weights=True)
            sessions[name] = running.enter_context(session)
            session.start()
        # None is timed while another still warms up on the same card.
        engine_clients = {name: session.wait_until_ready() for name, session in sessions.items()}
        print(f"Ready in {time.monotonic() - began:.0f} s", flush=True)
        errors = {name: prediction_errors(name, engine_client) for name, engine_client in engine_clients.items()}
    missed = [
        f"{name} for {figure}"
        for name, own in errors.items()
        for figure, error in own.items()
        if abs(error) > TOLERANCES[figure]
    ]
    return f"Off by too much: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CASES))
