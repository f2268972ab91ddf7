"""Sentences that the console and the TUI share."""

from collections.abc import Collection, Sequence

from tplocal.core.client.generation import Generation
from tplocal.core.errors import Problem
from tplocal.core.hardware.machine import Gpu
from tplocal.core.launch.events import DownloadProgress
from tplocal.core.plan.parallel_plan import ParallelPlan, RankPlan
from tplocal.core.plan.plan import Alternative, Plan
from tplocal.core.text.printable import printable
from tplocal.core.units import counted, format_bytes, listed


def device_name(gpu: Gpu | None) -> str:
    return f"GPU {gpu.index} {gpu.short_name}" if gpu else "CPU"


def devices(plan: Plan, ranks: Sequence[RankPlan] | None = None) -> str:
    """Those of all the plan's ranks, or of some."""
    ranks = ranks or plan.ranks
    hosts = sorted({rank.host for rank in ranks})
    if len(hosts) > 1 and not plan.gpus:
        return f"the CPUs of {len(hosts)} hosts"
    names = [f" of {plan.machine.hosts[host].name}" if host else "" for host in hosts]
    return " and ".join(_devices_on(ranks, host) + name for host, name in zip(hosts, names, strict=True))


def _devices_on(ranks: Sequence[RankPlan], host: int) -> str:
    indices = sorted({rank.gpu.index for rank in ranks if rank.gpu and rank.host == host})
    return f"GPU{'s' if len(indices) > 1 else ''} {listed(indices)}" if indices else "the CPU"


def whole(plan: Plan) -> Alternative:
    """The plan as it stands, with any fallback that its ranks took."""
    return Alternative(tuple(each.parallel for each in plan.replicas))


def layer_span(layers: range) -> str:
    """Users count layers from 1."""
    return f"{layers.start + 1}-{layers.stop}" if len(layers) > 1 else str(layers.stop)


def layers_of(plan: Plan, rank: int) -> str:
    """Empty unless the plan has stages."""
    if all(each.parallel.pp == 1 for each in plan.replicas):
        return ""
    return layer_span(plan.replicas[plan.replica_of(rank)].parallel.stages[plan.stage_of(rank)].layers)


def stage_lines(plan: Plan) -> list[str]:
    """Which layers are where, for each stage of each replica that has several."""
    lines = []
    for replica, own in enumerate(plan.replicas):
        for stage in own.parallel.stages if own.parallel.pp > 1 else ():
            line = f"layer{'s' if len(stage.layers) > 1 else ''} {layer_span(stage.layers)}"
            line = f"Replica {replica}, {line}" if plan.several else line.capitalize()
            lines.append(f"{line} on {devices(plan, stage.ranks)}")
    return lines


def format_speed(tokens_per_second: float | None) -> str:
    if not tokens_per_second:  # neither measured nor predicted
        return "-"
    return f"{tokens_per_second:,.{0 if tokens_per_second >= 100 else 1}f}"


def speed_source(measured: bool) -> str:
    return "measured" if measured else "predicted"


def speed_summary(plan: Plan) -> str:
    """Of one request. Empty for an embedding model."""
    if plan.embeds:
        return ""
    rates = whole(plan)
    answers, prompt_rate = format_speed(rates.tokens_per_second), rates.prompt_tokens_per_second
    if offload := rates.parallel.offload:
        answers = " to ".join(dict.fromkeys(map(format_speed, offload.tokens_per_second)))
    prompts = f", prompts at {format_speed(prompt_rate)} tok/s" if prompt_rate else ""
    return f"Answers at {answers} tok/s{prompts} ({speed_source(rates.measured)})"


def offload_lines(plan: Plan) -> list[str]:
    """Empty unless experts lie in host RAM."""
    if not (offload := plan.parallel.offload):
        return []
    hit_rates = " to ".join(dict.fromkeys(f"{rate:.0%}" for rate in offload.hit_rates))
    layers, cache = counted(offload.num_layers, "layer"), format_bytes(plan.expert_cache_bytes)
    cached = f"; VRAM caches {cache}" if plan.gpus else f", with a cache of {cache}"
    return [
        f"The experts of {layers} stay in host RAM ({format_bytes(plan.offloaded_bytes)}){cached}",
        f"The speed assumes that {hit_rates} of the experts needed are in that cache",
    ]


def reason_sentence(plan: Plan) -> str:
    return f"Why: {plan.reason}."


def _ranks_in_words(parallel: ParallelPlan) -> str:
    if parallel.single_process:
        return "1 rank"
    return parallel.shape if parallel.pp > 1 else counted(parallel.tp, "rank")


def layout_summary(plan: Plan, lost_replicas: int = 0) -> str:
    ranks = " or ".join(sorted({_ranks_in_words(each.parallel) for each in plan.replicas}))
    if plan.several:
        ranks = f"{len(plan.several)} replicas{f' ({lost_replicas} lost)' if lost_replicas else ''} of {ranks}"
    return f"{ranks} on {devices(plan)}, {plan.precision}, context {plan.parallel.context:,}"


def launch_summary(plan: Plan) -> list[str]:
    """The reason is told only where there was a choice."""
    why = reason_sentence(plan) if len(plan.alternatives) > 1 else ""
    details = [*stage_lines(plan), speed_summary(plan), *offload_lines(plan), why]
    return [f"{plan.checkpoint.name}: {layout_summary(plan)}", *(f"  {line}" for line in details if line)]


def problem_text(problem: Problem) -> str:
    """The remedy has a line of its own, unwrapped, so that it can be pasted."""
    return f"{problem.label} {problem.message}\n  {problem.remedy}".strip()


def download_status(progress: DownloadProgress, received_bytes: int, seconds: float) -> str:
    rate = f" at {format_bytes(received_bytes / seconds)}/s" if seconds >= 0.5 else ""
    return f"Downloading {format_bytes(progress.done_bytes)} of {format_bytes(progress.total_bytes)}{rate}"


def reply_figures(generation: Generation) -> str:
    parts = [counted(len(generation.tokens), "token")]
    if generation.tokens_per_second:
        parts.append(f"{generation.tokens_per_second:.1f} tok/s")
    if generation.accepted_draft_tokens and generation.tokens_per_step:
        parts.append(f"{generation.tokens_per_step:.1f} a step")
    if generation.first_token_seconds:
        parts.append(f"first in {generation.first_token_seconds:.2f} s")
    if generation.cached_tokens:
        parts.append(f"{generation.cached_tokens:,} reused")
    if generation.finish_reason != "stop":
        parts.append("stopped" if generation.finish_reason == "cancelled" else "cut off at the limit")
    return " · ".join(parts)


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A line for each row, whatever its cells hold. The columns in `right` are aligned to the right."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'>' if index in right else '<'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]
