"""A plan as tables and memory bars, for `tplocal plan` and for the TUI.

Every string goes in as `Text`, which Rich never reads as markup.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from tplocal.app.render.rich_text import plain, problem_view
from tplocal.app.render.wording import (
    device_name,
    devices,
    format_speed,
    layers_of,
    offload_lines,
    reason_sentence,
    speed_source,
    speed_summary,
    whole,
)
from tplocal.core.plan.findings import shortfall
from tplocal.core.plan.links import Fabric, Need
from tplocal.core.plan.parallel_plan import EncoderPlan, ParallelPlan, RankPlan
from tplocal.core.plan.plan import Alternative, Plan
from tplocal.core.settings import DTYPE_BYTES
from tplocal.core.spec.drafter import DrafterKind
from tplocal.core.text.printable import printable
from tplocal.core.units import counted, format_bytes, format_parameters, listed

_DRAFTER_NAMES: dict[DrafterKind, str] = {
    "mtp": "{}'s MTP layer",
    "dflash": "the DFlash drafter {}",
    "dspark": "the DSpark drafter {}",
    "assistant": "the assistant {}",
}
# The glyphs differ as well as the colours, for output without colour.
_LEGEND = (
    ("█", "blue", "weights"),
    ("▓", "magenta", "cache"),
    ("▒", "cyan", "the rest"),
    ("·", "dim", "free"),
    ("x", "red", "in use"),
)


class _MemoryBar:
    def __init__(self, rank: RankPlan, shared: bool, encoder_bytes: int) -> None:
        memory = rank.memory
        others = rank.gpu.total_bytes - rank.gpu.free_bytes if rank.gpu and not shared else 0
        total = memory.total + encoder_bytes
        rest = total - memory.weights - memory.cache
        self._sizes = (memory.weights, memory.cache, rest, max(0, rank.free_bytes - total), others)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        scale = options.max_width / sum(self._sizes)
        edges = [round(edge * scale) for edge in accumulate(self._sizes, initial=0)]
        cells = zip(pairwise(edges), _LEGEND, strict=True)
        yield Text.assemble(*((glyph * (stop - start), style) for (start, stop), (glyph, style, _) in cells))


def plan_view(plan: Plan, *, with_problems: bool = True, reword: Callable[[str], str] = str) -> RenderableType:
    """`reword` is applied to the sentences that may name a flag."""
    problems = map(problem_view, plan.problems) if with_problems else ()
    return _stacked([_verdict(plan, reword), *problems], [_memory(plan)], _alternatives(plan))


def plan_in_columns(plan: Plan, *, reword: Callable[[str], str] = str) -> RenderableType:
    """For twice the width: the choice on the left, and its memory on the right. It leaves the problems out."""
    table = Table.grid(padding=(0, 4), expand=True)
    table.add_column(ratio=1)
    table.add_column(ratio=1)
    table.add_row(_stacked([_verdict(plan, reword)], _alternatives(plan)), _memory(plan))
    return table


def _memory(plan: Plan) -> RenderableType:
    return _stacked(_bars(plan), [_breakdown(plan)], [_host(plan)])


def _stacked(*sections: Iterable[RenderableType]) -> RenderableType:
    lines: list[RenderableType] = []
    for section in sections:
        if parts := list(section):
            lines += [*parts, Text()]
    return Group(*lines[:-1])


def _verdict(plan: Plan, reword: Callable[[str], str]) -> Text:
    parallel = plan.parallel
    model = plan.checkpoint.model
    text = plain(plan.checkpoint.name, "bold")
    text.append(f"  {model.family}, {format_parameters(plan.parameters)} parameters, {plan.precision}\n", "not bold")
    where = "" if plan.machine.local else f" {printable(plan.machine.name)}"
    verdict = (f"Fits{where}", "bold green") if plan.fits else (f"Does not fit{where}", "bold red")
    text = Text.assemble(text, verdict, f": {placement(plan)}")
    if plan.fits:
        text.append(f"\n{capacity_sentence(plan)}")
        if speeds := speed_summary(plan):
            text.append(f"\n{speeds}")
        for line in offload_lines(plan):
            text.append(f"\n{line}")
    text.append(f"\n{printable(reword(reason_sentence(plan)))}", "dim")
    if plan.fits:
        if plan.max_context > parallel.context:
            text.append(reword(f"\n--context max gives {plan.max_context:,} tokens"))
        if drafting := drafter_sentence(plan):
            text.append(f"\n{drafting}, whose gain is not predicted")
        if encoder := plan.encoder:
            text.append(f"\n{images_sentence(encoder)}")
        if plan.disk:
            text.append(f"\nA launch downloads {format_bytes(plan.disk.need_bytes)}")
    return text


def placement(plan: Plan) -> str:
    """Such as `TP 2 on GPUs 0, 1`."""
    how = "an embedding model" if plan.embeds else "the compatibility runner" if plan.parallel.single_process else ""
    if how and plan.several:
        how = f"{len(plan.several)} replicas of {how}"
    return f"{how or whole(plan).shape} on {devices(plan)}"


def capacity_sentence(plan: Plan) -> str:
    parallel = plan.parallel
    if embedder := plan.checkpoint.model.embedder:
        return f"Texts of up to {parallel.context:,} tokens, vectors of {embedder.dimensions:,} numbers"
    caches = [each.parallel.scheduler_config.cache_tokens for each in plan.replicas]
    capacity = f"Context {parallel.context:,} tokens, cache {min(caches):,} tokens"
    if not plan.several:
        return capacity
    return f"{capacity}{'' if len(set(caches)) == 1 else ' or more'} in each replica"


def drafter_sentence(plan: Plan) -> str:
    """Empty where nothing is loaded for it."""
    checkpoint, model = plan.checkpoint, plan.checkpoint.model
    if draft := checkpoint.draft_model:
        return f"Rank 0 also holds the draft model, {printable(draft.name)}"
    if not (model.is_native and model.drafter):
        return ""
    shards = (rank.shard for rank in plan.parallel.ranks if rank.shard)
    size = format_bytes(sum(model.drafter_bytes(DTYPE_BYTES[plan.dtype], shard) for shard in shards))
    source = printable(checkpoint.draft.name) if checkpoint.draft else "the model"
    return f"Tokens are guessed by {_DRAFTER_NAMES[model.drafter.kind].format(source)} ({size} of the weights)"


def images_sentence(encoder: EncoderPlan) -> str:
    where = f"GPU {encoder.gpu.index}" if encoder.gpu else "the CPU"
    size = f"up to {encoder.tower.spec.inputs.max_tokens:,} tokens each"
    return f"Images are on, {size}: their encoder takes {format_bytes(encoder.total_bytes)} on {where}"


def encoder_bytes_beside(plan: Plan, rank: RankPlan) -> int:
    """The part that lies in the rank's free memory."""
    if not (plan.encoder and rank.gpu and rank.gpu.uuid == (plan.encoder.gpu and plan.encoder.gpu.uuid)):
        return 0
    return plan.encoder.total_bytes // sum(gpu.uuid == rank.gpu.uuid for gpu in plan.gpus)


def _in_layer_order(plan: Plan) -> list[tuple[int, RankPlan]]:
    """Ranks with their numbers, which start at the last stage."""
    return sorted(enumerate(plan.ranks), key=lambda each: (plan.replica_of(each[0]), plan.stage_of(each[0])))


def _bars(plan: Plan) -> Iterator[RenderableType]:
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True, max_width=26)
    if staged := bool(layers_of(plan, 0)):
        table.add_column(no_wrap=True, style="dim")
    table.add_column(ratio=1)
    table.add_column(no_wrap=True, justify="right")
    for number, rank in _in_layer_order(plan):
        encoder_bytes = encoder_bytes_beside(plan, rank)
        figures = f"{format_bytes(rank.memory.total + encoder_bytes)} of {format_bytes(rank.free_bytes)}"
        style = "red" if rank.memory.total > rank.budget_bytes else ""
        span = layers_of(plan, number)
        table.add_row(
            plain(device_name(rank.gpu)),
            *([f"layer{'s' if '-' in span else ''} {span}"] if staged else []),
            _MemoryBar(rank, plan.parallel.fabric.shared_card, encoder_bytes),
            Text(figures, style),
        )
    yield table
    legend = _LEGEND if plan.parallel.gpus else _LEGEND[:-1]
    yield Text("  ").join(Text.assemble((glyph, style), (f" {name}", "dim")) for glyph, style, name in legend)
    for gpu in dict.fromkeys(plan.gpus):
        if held := [
            f"{each.name or f'pid {each.pid}'} {format_bytes(each.used_bytes)}"
            for each in gpu.holders
            if each.used_bytes
        ]:
            yield plain(f"GPU {gpu.index} also holds: {', '.join(held)}", "dim")


def _table(headers: Sequence[str], left: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    for header in headers:
        table.add_column(header, justify="left" if header in left else "right", overflow="fold")
    return table


def _breakdown(plan: Plan) -> Table:
    table = _table(
        [
            "Part" if plan.parallel.single_process else "Rank",
            *(["Replica"] if plan.several else []),
            "Share",
            "Weights",
            "Cache",
            "Working",
            "Graphs",
            "Overhead",
        ]
    )
    for index, rank in _in_layer_order(plan):
        sizes = (rank.memory.weights, rank.memory.cache, rank.memory.working, rank.memory.graphs, rank.memory.overhead)
        numbers = [index, plan.replica_of(index)] if plan.several else [index]
        table.add_row(*map(str, numbers), f"{rank.share:.0%}", *(format_bytes(size) if size else "-" for size in sizes))
    if encoder := plan.encoder:
        weights, working, overhead = map(
            format_bytes, (encoder.weights_bytes, encoder.working_bytes, encoder.overhead_bytes)
        )
        table.add_row("Images", *([""] if plan.several else []), "", weights, "-", working, "-", overhead)
    return table


def _host(plan: Plan) -> Table:
    needs: dict[str, Need | None] = {"Host RAM": plan.host_ram, "/dev/shm": plan.shm, "Download": plan.disk}
    table = Table.grid(padding=(0, 2))
    if link := link_names(plan):
        table.add_row(Text("Link", "dim"), Text(link))
    for name, need in needs.items():
        if need:
            figures = f"{format_bytes(need.need_bytes)} of {format_bytes(need.have_bytes)} free"
            if name == "Host RAM" and plan.offloaded_bytes:
                figures += f", with {format_bytes(plan.offloaded_bytes)} of weights"
            if name == "Host RAM" and plan.ngram_table_bytes:
                joint = " and" if plan.offloaded_bytes else ", with"
                figures += f"{joint} an n-gram table of {format_bytes(plan.ngram_table_bytes)}"
            table.add_row(
                Text(name, "dim"), Text(figures if need.need_bytes else "none needed", "red" if need.short else "")
            )
    if size := plan.host_cache_bytes:
        tokens = plan.host_cache_tokens
        table.add_row(Text("Host cache", "dim"), Text(f"up to {format_bytes(size)} more, for {tokens:,} tokens"))
    return table


def link_names(plan: Plan) -> str:
    """Empty where no ranks talk to each other over one."""
    parallels = [each.parallel for each in plan.replicas]

    def named(fabrics: Iterable[Fabric]) -> str:
        return " or ".join(dict.fromkeys(each.describe() for each in fabrics if each.link or each.shared_card))

    overall = named(each.fabric for each in parallels)
    within = named(stage.fabric for each in parallels for stage in each.stages if len(stage.ranks) > 1)
    return f"{within} within a stage, {overall} between stages" if within not in ("", overall) else overall


def _comparison(plan: Plan, fitting: Sequence[Alternative], too_small: Sequence[ParallelPlan]) -> Table:
    """The winner is the first of `fitting`."""
    table = _table([" ", "Plan", "GPUs", "Context", "Answer", "Prompt", "Batch"], left=["Plan", "GPUs"])
    mixed = len({each.measured for each in fitting}) > 1

    def named(each: Alternative) -> list[str]:
        shape = counted(len(each.gpus), "card") if each.parallel.single_process else each.shape
        return [f"{shape}{'*' if mixed and each.measured else ''}", listed(sorted({gpu.index for gpu in each.gpus}))]

    for place, each in enumerate(fitting):
        rates = (each.tokens_per_second, each.prompt_tokens_per_second, each.batch_tokens_per_second)
        cells = [*named(each), f"{each.context:,}", *map(format_speed, rates)]
        table.add_row("" if place else ">", *cells, style="" if place else "bold")
    for option in too_small:
        mark = ">" if option is plan.parallel else ""
        table.add_row(mark, *named(Alternative((option,))), shortfall(option), "-", "-", "-", style="dim")
    return table


def _alternatives(plan: Plan) -> Iterator[RenderableType]:
    fitting = plan.alternatives if plan.fits else []
    too_small = [] if plan.several else [option for option in plan.options if not option.fits]
    if len(fitting) + len(too_small) > 1 and not plan.embeds:
        yield _comparison(plan, fitting, too_small)
        if sources := {speed_source(each.measured) for each in fitting}:
            source = sources.pop() if len(sources) == 1 else "predicted or *measured"
            source += " at a middling hit rate" if plan.parallel.offload else ""
            yield plain(f"In tok/s, {source}. Batch is many answers at once, added up.", "dim")
    yield from map(plain, idle_sentences(plan))


def idle_sentences(plan: Plan) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for idle in plan.idle:
        by_reason.setdefault(idle.reason, []).append(str(idle.gpu.index))
    return [f"Idle, GPU {', '.join(indices)}: {reason}." for reason, indices in by_reason.items()]
