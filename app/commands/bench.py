import json
from dataclasses import asdict
from typing import Annotated

import typer

from tplocal.app.options import AsJson, OptionalModel, Options, settings_from, with_options


@with_options
def bench(
    options: Options,
    model: OptionalModel = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=2, help="The length of each answer.")] = 256,
    runs: Annotated[int, typer.Option(min=1, help="The median of this many is reported.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure one stream's speed beside the limit that this machine's memory sets.

    A folder with only a config.json runs with random weights.
    Without a model: Llama-3.1-8B's shape on a GPU, or SmolLM2-135M's on the CPU.
    """
    from tplocal.app.bench_report import bench_model, describe_result
    from tplocal.app.console import console_session
    from tplocal.core.bench import Workload, benchmarkable, run_bench

    workload = Workload(prompt_tokens=prompt_tokens, output_tokens=output_tokens, runs=runs)
    with (
        bench_model(settings_from(options, model)) as settings,
        console_session(settings, random_weights=True, vet=lambda plan: benchmarkable(plan, workload)) as session,
    ):
        requests = session.wait_until_ready()
        result = run_bench(requests, workload)
    plan = requests.plan
    if not as_json:
        print(describe_result(plan, workload, result))
        return
    report = {
        "model": model or plan.checkpoint.folder.name,
        "random_weights": plan.checkpoint.tensors is None,
        "devices": [rank.gpu.name if rank.gpu else "CPU" for rank in plan.layout.ranks],
        "tp": plan.layout.tp,
        "dtype": plan.dtype,
        "quantization": plan.quantisation or None,
        "predicted_tokens_per_second": plan.layout.tokens_per_second,
    }
    print(json.dumps(report | asdict(workload) | asdict(result), indent=2))
