"""Plans, reduced to what the setup shows. All of it blocks, and importing it loads the planner."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tplocal.app.render import plan_view
from tplocal.app.render.field_names import with_field_names
from tplocal.app.render.wording import layers_of, offload_lines, speed_source, speed_summary, stage_lines, whole
from tplocal.app.tui.setup.outcome import BEARABLE_RATE, Figure, Fit, MemoryUse, Outcome, short_rate, short_tokens
from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.entry import Entry
from tplocal.core.checkpoint.gguf.files import split_names
from tplocal.core.checkpoint.sources.registry import local_weight_files
from tplocal.core.errors import TplocalError
from tplocal.core.hardware.machine import Machine
from tplocal.core.plan.findings import shortfall
from tplocal.core.plan.memory import ngram_table_bytes
from tplocal.core.plan.plan import Alternative, Plan
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import DTYPE_BYTES, Settings
from tplocal.core.units import format_bytes, format_parameters, listed

# A model is only suggested if it leaves this much context and is predicted to outpace a reader.
_ENOUGH_CONTEXT = 8192
_ENOUGH_TOKENS_PER_SECOND = 8
_DTYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_DRAFTER_NAMES = {
    "mtp": "MTP drafter",
    "dflash": "DFlash drafter",
    "dspark": "DSpark drafter",
    "assistant": "assistant drafter",
    "model": "draft model",
}


def judge(entry: Entry, machine: Machine, settings: Settings) -> Fit:
    sketch = entry.sketch
    if sketch is None:
        return Fit()
    if isinstance(sketch, TplocalError):
        return Fit("✗", "a drafter" if sketch.code == "drafter" else "unsupported", size_bytes=_stored_bytes(entry))
    model = sketch.model
    try:
        fit = fit_of(make_plan(sketch, machine, settings), settings)
    except TplocalError:
        fit = Fit("?", "see the notes", "warn")
    return replace(
        fit,
        size_bytes=_stored_bytes(entry) or estimated_bytes(sketch),
        parameters=model.parameters,
        format=model.quantization or _DTYPE_NAMES[model.dtype or "bfloat16"],
    )


def _stored_bytes(entry: Entry) -> int:
    """Of its weight files, or 0 if they are not all on this machine."""
    with suppress(OSError, TplocalError):
        if gguf := entry.gguf:
            return sum(gguf.with_name(name).stat().st_size for name in split_names(gguf.name))
        if entry.folder:
            return sum(path.stat().st_size for path in local_weight_files(entry.folder))
    return 0


def estimated_bytes(checkpoint: Checkpoint) -> int:
    model = checkpoint.model
    return model.weights_bytes(DTYPE_BYTES[model.dtype or "bfloat16"]) + ngram_table_bytes(model)


def _shortfall(plan: Plan) -> str:
    return shortfall(plan.parallel).replace("of host ", "of ")


def _is_slow(plan: Plan) -> bool:
    return not (plan.embeds or plan.parallel.offload) and whole(plan).tokens_per_second < BEARABLE_RATE


def _caveat(plan: Plan) -> str:
    if not plan.fits:
        return _shortfall(plan)
    if plan.parallel.offload:
        return "experts in RAM"
    return "but slow" if _is_slow(plan) else ""


def fit_of(plan: Plan, settings: Settings) -> Fit:
    if not plan.fits:
        return Fit("✗", _shortfall(plan), "bad")
    fit = _fit_of_alternative(whole(plan))
    if plan.embeds:
        return Fit("✓", "embeds", "good", placement=fit.placement, context=fit.context)
    if _is_slow(plan):
        return replace(fit, detail="slow", tone="warn")
    enough_context = min(_ENOUGH_CONTEXT, settings.context_tokens or _ENOUGH_CONTEXT)
    is_enough = fit.context >= enough_context and fit.tokens_per_second >= _ENOUGH_TOKENS_PER_SECOND
    return replace(fit, comfortable=is_enough and not plan.parallel.offload)


def _fit_of_alternative(alternative: Alternative) -> Fit:
    offloads = bool(alternative.parallel.offload)
    indices = sorted({gpu.index for gpu in alternative.gpus})
    devices = f"GPU{'s' if len(indices) > 1 else ''} {listed(indices)}" if indices else "the CPU"
    return Fit(
        mark="✓",
        detail="with RAM" if offloads else "fits",
        tone="warn" if offloads else "good",
        placement=f"{alternative.shape} on {devices}",
        context=alternative.context,
        tokens_per_second=alternative.tokens_per_second,
        prompt_tokens_per_second=alternative.prompt_tokens_per_second,
        batch_tokens_per_second=alternative.batch_tokens_per_second,
    )


def outcome_of(plan: Plan, download_bytes: int) -> Outcome:
    checkpoint = plan.checkpoint
    in_ram = plan.offloaded_bytes + plan.ngram_table_bytes
    ram, shm = plan.host_ram, plan.shm
    if not plan.gpus:
        in_ram += sum(rank.memory.weights for rank in plan.ranks)
    cache_in_ram = 0 if plan.gpus else sum(rank.memory.cache for rank in plan.ranks)
    working = max(0, ram.need_bytes - in_ram - cache_in_ram)
    return Outcome(
        model=checkpoint.name,
        state="fits" if plan.fits else "too-large",
        about=f"{checkpoint.model.family} · {format_parameters(plan.parameters)} parameters · {plan.precision}",
        caveat=_caveat(plan),
        figures=_figures(plan, download_bytes),
        summary=" · ".join(_parts(plan)),
        problems=tuple(plan.problems),
        remarks=tuple((heading, text) for heading, text in _remarks(plan) if text),
        cards=_cards(plan),
        ram=MemoryUse(in_ram, cache_in_ram, working, ram.short, ", ".join(_in_host_ram(plan))),
        shm=MemoryUse(working=shm.need_bytes, is_short=shm.short),
        whole=plan_view.plan_view(plan, with_problems=False, reword=with_field_names),
        whole_in_columns=plan_view.plan_in_columns(plan, reword=with_field_names),
    )


def _size(count: int, label: str) -> Figure:
    size, unit = format_bytes(count).split()
    return Figure(f"{float(size):.0f}" if len(size) > 4 else size, f"{unit} {label}" if count else label)


def _figures(plan: Plan, download_bytes: int) -> tuple[Figure, ...]:
    """A plan that does not fit has no context or speed, so it shows the memory that it lacks."""
    download = _size(download_bytes, "to download")
    if not plan.fits:
        needed, usable = plan.host_ram.need_bytes, plan.host_ram.have_bytes
        if plan.parallel.shortfall_bytes:
            needed = sum(rank.memory.total for rank in plan.ranks)
            usable = sum(rank.budget_bytes for rank in plan.ranks)
        weights = sum(rank.memory.weights for rank in plan.ranks) + plan.offloaded_bytes
        return _size(weights, "weights"), _size(needed, "needed"), _size(usable, "usable"), download
    rates = whole(plan)
    context = Figure(short_tokens(rates.context), "context")
    if embedder := plan.checkpoint.model.embedder:
        return context, Figure(str(embedder.dimensions), "dimensions"), Figure("", ""), download
    writing = Figure(short_rate(rates.tokens_per_second), "tok/s writing")
    return context, writing, Figure(short_rate(rates.prompt_tokens_per_second), "tok/s reading"), download


def _in_host_ram(plan: Plan) -> dict[str, int]:
    sizes = {
        "experts" if plan.parallel.offload else "embedding": plan.offloaded_bytes,
        "n-gram table": plan.ngram_table_bytes,
    }
    return {name: size for name, size in sizes.items() if size}


def _parts(plan: Plan) -> Iterator[str]:
    yield plan_view.placement(plan)
    if plan.fits and not plan.embeds:
        yield f"speeds {speed_source(whole(plan).measured)}"
    if in_ram := _in_host_ram(plan):
        yield f"{' and '.join(in_ram)} in RAM"
    if plan.drafter in _DRAFTER_NAMES:
        yield _DRAFTER_NAMES[plan.drafter]
    if plan.encoder:
        yield "images"


def _remarks(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "Why", plan.reason
    yield from (("Idle", sentence.removeprefix("Idle, ")) for sentence in plan_view.idle_sentences(plan))
    if not plan.fits:
        return
    if plan.parallel.offload:
        yield "Experts", ". ".join([*offload_lines(plan), speed_summary(plan)])
    if size := plan.ngram_table_bytes:
        yield "N-grams", f"Their table takes {format_bytes(size)} of host RAM"
    yield "Drafter", plan_view.drafter_sentence(plan)
    if plan.encoder:
        yield "Images", plan_view.images_sentence(plan.encoder)
    longer = f". --context max gives {plan.max_context:,}" if plan.max_context > plan.parallel.context else ""
    yield "Room", plan_view.capacity_sentence(plan) + longer
    yield "Stages", "; ".join(stage_lines(plan)).replace("; Layer", ", layer")
    if disk := plan.disk:
        yield "Disk", f"A launch downloads {format_bytes(disk.need_bytes)}, of {format_bytes(disk.have_bytes)} free"
    yield "Link", plan_view.link_names(plan)
    if size := plan.host_cache_bytes:
        yield "Reuse", f"Up to {format_bytes(size)} more RAM keeps {plan.host_cache_tokens:,} earlier tokens"


def _cards(plan: Plan) -> dict[str, MemoryUse]:
    """Ranks that share a card are added up, and the image encoder counts as working memory."""
    cards: dict[str, MemoryUse] = {}
    for number, rank in enumerate(plan.ranks):
        if rank.gpu:
            memory, before = rank.memory, cards.get(rank.gpu.uuid, MemoryUse())
            working = memory.total - memory.weights - memory.cache + plan_view.encoder_bytes_beside(plan, rank)
            layers = layers_of(plan, number)
            role = [f"R{plan.replica_of(number)}" if plan.several else "", layers and f"L{layers}"]
            cards[rank.gpu.uuid] = MemoryUse(
                before.weights + memory.weights,
                before.cache + memory.cache,
                before.working + working,
                before.is_short or memory.total > rank.budget_bytes,
                " ".join(filter(None, role)),
            )
    if (encoder := plan.encoder) and encoder.gpu:
        cards.setdefault(encoder.gpu.uuid, MemoryUse(working=encoder.total_bytes, role="images"))
    return cards
