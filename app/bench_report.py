"""The benchmark's default models, and its result in words."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from tplocal.app.wording import device_name
from tplocal.core.bench import Result, Workload
from tplocal.core.checkpoint.shapes import shape_folder
from tplocal.core.hardware.discovery import discover
from tplocal.core.plan.plan import Plan
from tplocal.core.settings import Settings
from tplocal.core.text.printable import printable


@contextmanager
def bench_model(settings: Settings) -> Iterator[Settings]:
    """The settings, with a well-known shape if they name no model."""
    if settings.model:
        yield settings
        return
    with shape_folder("Llama-3.1-8B" if settings.gpus != "cpu" and discover().gpus else "SmolLM2-135M") as folder:
        yield replace(settings, model=str(folder))


def describe_result(plan: Plan, workload: Workload, result: Result) -> str:
    weights = ", random weights" if plan.checkpoint.tensors is None else ""
    lines = [
        f"One stream, {workload.prompt_tokens} tokens in and {workload.output_tokens} out, "
        f"TP {plan.layout.tp}, {plan.precision}{weights}; median of {workload.runs}",
        f"  Decoding     {result.tokens_per_second:.1f} tok/s, {result.share_of_roof:.0%} of the roof",
        f"  First token  {result.first_token_seconds * 1000:.1f} ms",
        f"  Roof         {result.roof_tokens_per_second:.1f} tok/s, from the read rate measured in this run:",
    ]
    for rank, rate, size in zip(plan.layout.ranks, result.read_bytes_per_second, result.bytes_per_token, strict=True):
        lines.append(f"    {device_name(rank.gpu)}: {rate / 1e9:,.1f} GB/s, {size / 1e9:.3g} GB a token")
    if plan.layout.fabric.shared_card:
        lines.append("The ranks shared a card, so these figures say nothing about several GPUs.")
    return printable("\n".join(lines))
