"""Sentences that the console and the TUI share."""

from collections.abc import Collection, Sequence

from tplocal.core.client.generation import Generation
from tplocal.core.errors import Problem
from tplocal.core.hardware.machine import Gpu
from tplocal.core.launch.events import DownloadProgress
from tplocal.core.plan.plan import Plan
from tplocal.core.text.printable import printable
from tplocal.core.units import counted, format_bytes, listed


def device_name(gpu: Gpu | None) -> str:
    return f"GPU {gpu.index} {gpu.short_name}" if gpu else "CPU"


def devices(plan: Plan) -> str:
    if plan.machine.others and not plan.parallel.gpus:
        return f"the CPUs of {len(plan.machine.hosts)} hosts"
    own = [_devices_on(plan, host) for host in range(len(plan.machine.hosts))]
    others = (f"{each} of {other.name}" for each, other in zip(own[1:], plan.machine.others, strict=True))
    return " and ".join([own[0], *others])


def _devices_on(plan: Plan, host: int) -> str:
    indices = list(dict.fromkeys(rank.gpu.index for rank in plan.ranks if rank.gpu and rank.host == host))
    return f"GPU{'s' if len(indices) > 1 else ''} {listed(indices)}" if indices else "the CPU"


def layout_summary(plan: Plan, lost_replicas: int = 0) -> str:
    parallel = plan.parallel
    sizes = sorted({1 if each.parallel.single_process else each.parallel.tp for each in plan.replicas})
    ranks = " or ".join([*map(str, sizes[:-1]), counted(sizes[-1], "rank")])
    if plan.several:
        ranks = f"{len(plan.several)} replicas{f' ({lost_replicas} lost)' if lost_replicas else ''} of {ranks}"
    return f"{ranks} on {devices(plan)}, {plan.precision}, context {parallel.context:,}"


def launch_summary(plan: Plan) -> str:
    return f"{plan.checkpoint.name}: {layout_summary(plan)}"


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
