"""The benchmark's default models, and its result in words."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from tplocal.app.wording import device_name
from tplocal.core.bench import Result, Workload
from tplocal.core.hardware.discovery import discover
from tplocal.core.plan.plan import Plan
from tplocal.core.settings import Settings
from tplocal.core.text.printable import printable

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
_GPU_SHAPE = "Llama-3.1-8B-shape", (32, 4096, 14_336, 32, 8, 128_256, False)
_CPU_SHAPE = "SmolLM2-135M-shape", (30, 576, 1536, 9, 3, 49_152, True)


@contextmanager
def bench_model(settings: Settings) -> Iterator[Settings]:
    """The settings, with a well-known shape if they name no model."""
    if settings.model:
        yield settings
        return
    name, values = _GPU_SHAPE if settings.gpus != "cpu" and discover().gpus else _CPU_SHAPE
    config = {"model_type": "llama", "max_position_embeddings": 131_072, **dict(zip(_KEYS, values, strict=True))}
    with tempfile.TemporaryDirectory(prefix="tplocal-") as scratch:
        folder = Path(scratch) / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        yield replace(settings, model=str(folder))


def describe_result(plan: Plan, workload: Workload, result: Result) -> str:
    weights = ", random weights" if plan.checkpoint.tensors is None else ""
    lines = [
        f"One stream, {workload.prompt_tokens} tokens in and {workload.output_tokens} out, "
        f"TP {plan.layout.tp}, {plan.dtype}{weights}; median of {workload.runs}",
        f"  Decoding     {result.tokens_per_second:.1f} tok/s, {result.share_of_roof:.0%} of the roof",
        f"  First token  {result.first_token_seconds * 1000:.1f} ms",
        f"  Roof         {result.roof_tokens_per_second:.1f} tok/s, from the read rate measured in this run:",
    ]
    for rank, rate, size in zip(plan.layout.ranks, result.read_bytes_per_second, result.bytes_per_token, strict=True):
        lines.append(f"    {device_name(rank.gpu)}: {rate / 1e9:,.1f} GB/s, {size / 1e9:.3g} GB a token")
    if plan.layout.fabric.shared_card:
        lines.append("The ranks shared a card, so these figures say nothing about several GPUs.")
    return printable("\n".join(lines))
