"""Time a launched model where the launcher receives its tokens, beside the roof of its memory."""

import random
import statistics
from dataclasses import dataclass

from tplocal.core.dispatch import Dispatcher
from tplocal.core.errors import InputError
from tplocal.core.families.description import ModelDescription
from tplocal.core.generation import Generation
from tplocal.core.plan.plan import Plan
from tplocal.core.plan.speed import read_bytes
from tplocal.core.settings import DTYPE_BYTES


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int
    output_tokens: int
    runs: int
    temperature: float = 0.7
    top_p: float = 0.9


@dataclass(frozen=True, kw_only=True)
class Result:
    """Medians over the runs, for one stream."""

    tokens_per_second: float
    first_token_seconds: float
    read_bytes_per_second: list[float]  # by rank
    bytes_per_token: list[int]  # by rank
    roof_tokens_per_second: float
    share_of_roof: float


def benchmarkable(plan: Plan, workload: Workload) -> ModelDescription:
    if not isinstance(model := plan.checkpoint.model, ModelDescription):
        raise InputError("Only the native families can be benchmarked, and transformers would run this model.")
    if (needed := workload.prompt_tokens + workload.output_tokens) > plan.layout.context:
        raise InputError(
            f"The benchmark needs a context of {needed:,} tokens and has {plan.layout.context:,}.",
            "Lower --prompt-tokens or --output-tokens.",
        )
    return model


def run_bench(requests: Dispatcher, workload: Workload) -> Result:
    plan = requests.plan
    model = benchmarkable(plan, workload)
    prompts = random.Random(0)

    def generate(tokens: int) -> Generation:
        # A new prompt each time, so that none is found in the cache.
        prompt = [prompts.randrange(model.vocabulary) for _ in range(workload.prompt_tokens)]
        options = {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0, "repetition_penalty": 1}
        return requests.complete(prompt, options | {"max_tokens": tokens, "ignore_eos": True, "seed": 0}).wait()

    generate(min(8, workload.output_tokens))
    runs = [generate(workload.output_tokens) for _ in range(workload.runs)]
    rates = requests.measure_bandwidth()
    sizes = [sum(read_bytes(model, shard, DTYPE_BYTES[plan.dtype])) for shard in plan.layout.shards]
    roof = min(rate / size for rate, size in zip(rates, sizes, strict=True))
    speed = statistics.median(run.tokens_per_second or 0 for run in runs)
    return Result(
        tokens_per_second=speed,
        first_token_seconds=statistics.median(run.first_token_seconds or 0 for run in runs),
        read_bytes_per_second=rates,
        bytes_per_token=sizes,
        roof_tokens_per_second=roof,
        share_of_roof=speed / roof,
    )
