"""From settings to the cards, the dtype and the context. A remedy is checked by making this choice again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import msgspec

from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.vision import Tower
from tplocal.core.errors import InputError, change
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.hardware.selection import pick_gpus
from tplocal.core.hardware.torch_build import can_run
from tplocal.core.model_settings import Preference
from tplocal.core.models import yarn
from tplocal.core.models.registry import AnyModelSpec
from tplocal.core.plan import vision
from tplocal.core.plan.asked_layout import asked_sizes
from tplocal.core.plan.candidates import Candidates, fixed_candidates, free_candidates
from tplocal.core.plan.device_rates import AMPERE
from tplocal.core.plan.expansion import LEAST_EXPANDED_CONTEXT, expanded_checkpoint
from tplocal.core.plan.fit import Fit
from tplocal.core.plan.fits import Devices, Fits
from tplocal.core.plan.layouts import Layout
from tplocal.core.plan.lossy import with_lossy_settings
from tplocal.core.plan.multinode import pooled_cards, pooled_devices
from tplocal.core.plan.offload import can_offload, check_asked_cache
from tplocal.core.plan.parallel_plan import EncoderPlan, ParallelPlan
from tplocal.core.plan.placement import USUAL_CONTEXT, Goal
from tplocal.core.plan.preference import merit
from tplocal.core.plan.search import Search
from tplocal.core.plan.spec_decode import validated_draft_model, with_chosen_drafter
from tplocal.core.quant.on_load import with_cheap_drafter
from tplocal.core.settings import DTYPE_BYTES, Dtype, Settings

# With less than this a model is of no use, and counts as not fitting.
_SHORTEST_CONTEXT = 1024
# Vectors are stored and compared for a long time, so up to this size a float32 embedding model stays in float32.
_SMALL_EMBEDDER_PARAMETERS = 10**9
# MTP is worth taking further cards for, unless without it they would be so many times as slow.
MTP_MAX_SLOWDOWN = 1.3


def choose(checkpoint: Checkpoint, machine: Machine, settings: Settings) -> "Choice":
    """On the CPU, packed weights are expanded, unless that leaves too little RAM for the context."""
    packed = _choose_mtp(checkpoint, machine, settings)
    if packed.picked:
        return _choose_offload(packed)
    if not (other := expanded_checkpoint(checkpoint)):
        return packed
    expanded = _choose_mtp(other, machine, settings)
    needed = packed.target_context if settings.context else min(packed.target_context, LEAST_EXPANDED_CONTEXT)
    if expanded.target_context < needed or not expanded.target_context:
        packed.expanded_context = expanded.target_context
        return packed
    expanded.given_checkpoint = checkpoint
    expanded.packed = packed
    return expanded


def _choose_offload(resident: "Choice") -> "Choice":
    """The embedding goes to host RAM for any longer context. Experts cost speed, and go only for the usual one."""
    best = resident
    if resident.target_context < resident.wanted_context and (other := resident.with_host_embedding):
        best = other if other.target_context > best.target_context else best
    if best.target_context < min(resident.wanted_context, USUAL_CONTEXT) and (other := resident.with_host_experts):
        best = other if other.target_context > best.target_context else best
        resident.offloaded = None if best.target_context else other
    if best is not resident:
        best.resident = resident
    return best


def _choose_mtp(
    checkpoint: Checkpoint, machine: Machine, settings: Settings, offloads: bool = False, host_embedding: bool = False
) -> "Choice":
    """MTP is on without being asked for, so it gives way to the wanted context, and to much faster cards."""
    choice = Choice(checkpoint, machine, settings, offloads, host_embedding)
    plain = choice.without_mtp
    if not plain or _mtp_pays(choice, plain):
        return choice
    plain.with_mtp = choice
    return plain


def can_use(machine: Machine, settings: Settings, gpu: Gpu) -> bool:
    return can_run(machine, gpu) and not (settings.dtype == "bfloat16" and gpu.below(AMPERE))


def _mtp_pays(choice: "Choice", plain: "Choice") -> bool:
    context = choice.target_context
    if context < choice.wanted_context and (not context or context < plain.target_context):
        return False
    if choice.stage_sizes or len(choice.picked) < 2:
        return True
    # A card with fast kernels can take a few layers as a stage, which costs little. That spares a second search.
    searched = choice.searched
    if searched.use_cuda_graphs and not any(gpu.below(AMPERE) for gpu in searched.gpus):
        return True
    return merit(searched, choice.prefer) * MTP_MAX_SLOWDOWN >= merit(plain.searched, choice.prefer)


class Choice:
    """Settings that contradict each other are refused at once. Nothing is searched for until it is asked for."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        machine: Machine,
        settings: Settings,
        offloads: bool = False,
        host_embedding: bool = False,
    ) -> None:
        self.host_embedding = host_embedding
        self.offloads = offloads or bool(settings.expert_cache)  # experts may lie in host RAM
        self.resident: Choice | None = None  # the choice without offloading, if that was given up for this one
        self.offloaded: Choice | None = None  # the one with it, if neither fits
        self.given_checkpoint = checkpoint
        self.machine = machine
        self.settings = settings
        self._goals: dict[tuple[bool, int], Goal] = {}
        self._plans: dict[Layout, ParallelPlan] = {}
        self.with_mtp: Choice | None = None  # the choice that was given up for this one
        self.packed: Choice | None = None  # the same, if this one expands the weights
        self.expanded_context: int | None = None  # what that would reach, if this one keeps them packed on the CPU
        model = with_chosen_drafter(checkpoint, settings.speculate)
        model = with_lossy_settings(model, settings.quantize, settings.kv_cache == "fp8")
        self.checkpoint = replace(checkpoint, model=model)
        self.picked = pick_gpus(machine, settings)
        if machine.others:
            self.picked = pooled_cards(machine, self.picked, model, settings)
        self.stage_sizes = asked_sizes(model, machine, settings, self.picked)
        if settings.expert_cache:
            dtype_bytes = DTYPE_BYTES[settings.dtype or ("bfloat16" if self.picked else "float32")]
            check_asked_cache(model, dtype_bytes, settings.expert_cache)

        asked = _asked_context(model, settings)
        # Only a number that is asked for goes past the config's limit, and so turns YaRN on.
        limit = max(asked or 0, min(model.max_context, settings.cache or model.max_context))
        draft = validated_draft_model(self.checkpoint, asked or 0) if settings.speculate == "on" else None
        if draft and checkpoint.draft:
            self.checkpoint = replace(self.checkpoint, draft=replace(checkpoint.draft, model=draft))
            limit = min(limit, draft.max_context) if draft.positions else limit
        self.wanted_context = asked or limit
        self._goal = Goal(
            model=model,
            machine=machine,
            dtype_bytes=2,  # see `goal_of`
            min_context=min(_SHORTEST_CONTEXT, self.wanted_context),
            max_context=limit,
            cache_tokens=settings.cache,
            max_batch=settings.max_batch,
            split=settings.split,
            speculates=settings.speculate != "off",
            draft=draft,
            card_fraction=settings.gpu_memory_utilization,
            prefer=settings.prefer if model.is_native else "latency",  # which is all that is predicted of the others
            enforce_eager=settings.enforce_eager,
            stages_asked=settings.pp is not None,
            offloads=self.offloads,
            host_embedding=host_embedding,
            expert_cache=settings.expert_cache,
        )

    @cached_property
    def with_host_experts(self) -> "Choice | None":
        if not (self._may_offload and can_offload(self._goal.model)):
            return None
        return _choose_mtp(self.given_checkpoint, self.machine, self.settings, offloads=True)

    @cached_property
    def with_host_embedding(self) -> "Choice | None":
        """A table that is also the LM head can leave only a first stage."""
        model = self._goal.model
        if not (self._may_offload and model.is_native):
            return None
        if not (model.head or model.per_layer_embedding or len(self.picked) > 1):
            return None
        return _choose_mtp(self.given_checkpoint, self.machine, self.settings, host_embedding=True)

    @property
    def _may_offload(self) -> bool:
        """Unasked. The CPU and unified memory gain nothing by it."""
        is_open = self.settings.offload != "off" and not (self.offloads or self.host_embedding)
        return is_open and bool(self.picked) and not any(gpu.unified for gpu in self.picked)

    def on(self, machine: Machine) -> "Choice":
        """The same on another machine, without MTP if this one has given that up."""
        other = Choice(self.given_checkpoint, machine, self.settings, self.offloads, self.host_embedding)
        return (self.with_mtp and other.without_mtp) or other

    @cached_property
    def without_mtp(self) -> "Choice | None":
        """None unless this choice has MTP."""
        if self.checkpoint.draft or not self.checkpoint.model.drafter:
            return None
        settings = msgspec.structs.replace(self.settings, speculate="ngram")
        plain = Choice(self.given_checkpoint, self.machine, settings, self.offloads, self.host_embedding)
        plain.settings = self.settings
        return plain

    @cached_property
    def max_context(self) -> int:
        """The longest on any cards that the settings allow, for which MTP and expanding would give way."""
        if self.packed:
            return max(self.packed.max_context, self.target_context)
        resident = self.resident or self
        longest = max(resident._longest_context, self.target_context)
        if longest < self._goal.max_context and resident.with_host_embedding:
            longest = max(longest, resident.with_host_embedding._longest_context)
        if self.offloads or longest < min(self._goal.max_context, USUAL_CONTEXT):
            longest = max(longest, (resident.with_host_experts or self)._longest_context)
        return longest

    @cached_property
    def _longest_context(self) -> int:
        search = self._search if self.picked else self._candidates_in("bfloat16").allowed
        longest = max(search.longest_context, self.target_context)
        if longest < self._goal.max_context and self.without_mtp:
            return max(longest, self.without_mtp._longest_context)
        return longest

    @cached_property
    def target_context(self) -> int:
        """What the cards are chosen for: the wanted context, or else the longest. 0 if none fits."""
        if self._fastest_as_wanted:
            return self.wanted_context
        return self._search.longest_context

    @property
    def context(self) -> int:
        if not self.target_context:
            return 0
        return self._with_images.context if self._with_images else self._context_on(self._search.fits.own(self._layout))

    @property
    def searched(self) -> ParallelPlan:
        """What the search found, which has images only if they were asked for."""
        return self._parallel_plan(self._layout)

    @property
    def parallel(self) -> ParallelPlan:
        return self._with_images or self.searched

    @cached_property
    def _with_images(self) -> ParallelPlan | None:
        """Unasked, images take only what the chosen layout can spare. So they cost no card, no MTP and no search."""
        tower, settings = self.given_checkpoint.tower, self.settings
        if settings.images or not isinstance(tower, Tower) or not (text := self.searched).fits:
            return None
        usable = [gpu for gpu in self.picked if self.can_use(gpu)]
        encoder = vision.spare_encoder(tower, self.machine, usable, self.dtype, self._goal.card_fraction, text)
        if self.picked and not encoder.gpu:
            return None
        devices = vision.devices_beside(encoder, self._search.fits.devices, self._goal.card_fraction)
        fit = Fits(devices, lambda own: vision.with_images(self.goal_of(own), encoder)).own(self._layout)
        needed = min(text.context, self.wanted_context)
        if not fit.at(needed):
            return None
        context = self._context_on(fit)
        if not self.offloads:
            text_merit = self._search.fits.own(self._layout).merit(text.context)
            context = vision.context_at_speed(fit, needed, context, text_merit)
        parallel = vision.with_encoder(self._planned_on(fit, context), encoder)
        return parallel if vision.keeps_enough(parallel, text, needed, settings.cache) else None

    def _asked_encoder(self, cpu_dtype: Dtype) -> EncoderPlan | None:
        if self.settings.images != "on" or not isinstance(tower := self.given_checkpoint.tower, Tower):
            return None
        usable = [gpu for gpu in self.picked if self.can_use(gpu)]
        dtype = self._dtype_on(usable, cpu_dtype)
        return vision.asked_encoder(tower, self.machine, usable, dtype, self._goal.card_fraction)

    @property
    def dtype(self) -> Dtype:
        return self._dtype_on(self.searched.gpus, self._cpu_dtype)

    @property
    def model(self) -> AnyModelSpec:
        """As the chosen devices run it."""
        return self.goal_of(self.searched.gpus).model

    @property
    def merit(self) -> float:
        """At `target_context`, as the search has weighed it."""
        return self._search.fits.shared(self._layout).merit(self.target_context) if self.target_context else 0.0

    @property
    def prefer(self) -> Preference | None:
        return self._goal.prefer

    @cached_property
    def options(self) -> list[ParallelPlan]:
        """One stage, with each number of ranks."""
        search, context = self._candidates.one_stage, self.target_context or self.wanted_context
        chosen_size = len(self._layout[0]) if len(self._layout) == 1 else None
        return [
            self.parallel if size == chosen_size else self._parallel_plan(search.option(context, size))
            for size in search.sizes
        ]

    def pipelines(self) -> list[ParallelPlan]:
        """Good ones of as many ranks as were chosen, and of one more."""
        search, num_ranks = self._candidates.pipelines, len(self.parallel.ranks)
        sizes = [size for size in search.sizes if num_ranks + (self.parallel.pp > 1) <= size <= num_ranks + 1]
        return [self._parallel_plan(search.option(self.target_context, size)) for size in sizes]

    def fewest_cards(self) -> list[list[Gpu]]:
        """Those of each stage, in one stage if that will do. They reach `target_context`, which must not be 0."""
        searches = (self._candidates.one_stage, self._search)
        layouts = (search.fastest(self.target_context, size) for size in self._search.sizes for search in searches)
        devices, real = self._search.fits.devices, {gpu.uuid: gpu for gpu in self.picked}
        return [[real[gpu.uuid] for place in stage if (gpu := devices[place])] for stage in next(filter(None, layouts))]

    def can_use(self, gpu: Gpu) -> bool:
        return can_use(self.machine, self.settings, gpu)

    def goal_of(self, devices: Devices, cpu_dtype: Dtype | None = None) -> Goal:
        gpus = [gpu for gpu in devices if gpu]
        dtype = self._dtype_on(gpus, cpu_dtype or self._cpu_dtype)
        # Without the fast kernels, a quantised matmul is slower than a dense one.
        is_fast = gpus and dtype != "float32" and not any(gpu.below(AMPERE) for gpu in gpus)
        key = (bool(is_fast), DTYPE_BYTES[dtype])
        if key not in self._goals:
            model = self._with_cheap_drafter if is_fast else self._goal.model
            goal = replace(self._goal, model=model, dtype_bytes=DTYPE_BYTES[dtype])
            encoder = self._asked_encoder(dtype)
            self._goals[key] = vision.with_images(goal, encoder) if encoder else goal
        return self._goals[key]

    @cached_property
    def _with_cheap_drafter(self) -> AnyModelSpec:
        model = self._goal.model
        return with_cheap_drafter(model) if model.is_native else model

    def _dtype_on(self, gpus: Sequence[Gpu], cpu_dtype: Dtype) -> Dtype:
        if self.settings.dtype or not gpus:
            return self.settings.dtype or cpu_dtype
        model = self._goal.model
        if model.embedder and model.dtype in (None, "float32") and model.parameters <= _SMALL_EMBEDDER_PARAMETERS:
            return "float32"
        # Cards older than Ampere have no bfloat16, which leaves only float32 for a model that overflows float16.
        if any(gpu.below(AMPERE) for gpu in gpus):
            return "float32" if model.overflows_float16 else "float16"
        return "float16" if model.dtype == "float16" and not model.overflows_float16 else "bfloat16"

    @cached_property
    def _cpu_dtype(self) -> Dtype:
        """A CPU multiplies float32 fastest, and takes 16 bits only when that is the way to reach the context."""
        if self.picked or self._candidates_in("float32").allowed.fastest(self.wanted_context):
            return "float32"
        return "bfloat16"

    @cached_property
    def _candidates(self) -> Candidates:
        return self._candidates_in(self._cpu_dtype)

    @property
    def _search(self) -> Search:
        return self._candidates.allowed

    def _candidates_in(self, cpu_dtype: Dtype) -> Candidates:
        goal_of = partial(self.goal_of, cpu_dtype=cpu_dtype)
        encoder = self._asked_encoder(cpu_dtype)
        if devices := self._fixed_devices():
            devices = vision.devices_beside(encoder, devices, self._goal.card_fraction)
            return fixed_candidates(devices, self.stage_sizes or (1,), goal_of)
        cards = list(dict.fromkeys(self.picked))
        usable = [gpu for gpu in cards if self.can_use(gpu)]
        least = sum(self.stage_sizes or ()) or self.settings.num_stages or 1
        if usable and (least == 1 or sum(not gpu.mig for gpu in usable) >= least):
            cards = usable  # otherwise the plan says why it cannot be launched
        cards = [vision.beside(encoder, gpu, self._goal.card_fraction) for gpu in cards]
        return free_candidates(cards, self.stage_sizes, self.settings.num_stages, goal_of)

    def _fixed_devices(self) -> Devices | None:
        """Where the settings leave no choice."""
        num_ranks, picked = sum(self.stage_sizes or ()), self.picked
        if not picked:
            return [None] * (num_ranks or 1)
        if self.machine.others:
            return pooled_devices(picked, num_ranks)
        if self.settings.split or (self.settings.share_gpu and num_ranks > len(set(picked))):
            return [picked[rank % len(picked)] for rank in range(num_ranks)]
        return None

    @cached_property
    def _fastest_as_wanted(self) -> Layout | None:
        return self._search.fastest(self.wanted_context)

    @cached_property
    def _layout(self) -> Layout:
        fastest = self._fastest_as_wanted or (self.target_context and self._search.fastest(self.target_context))
        return fastest or self._search.closest()

    def _context_on(self, fit: Fit) -> int:
        if not fit.at(self.wanted_context):
            return fit.longest_context
        if self.settings.context or not self.picked:
            return self.wanted_context
        return max(self.wanted_context, min(fit.default_context(self.wanted_context), self._goal.model.native_context))

    def _parallel_plan(self, layout: Layout) -> ParallelPlan:
        if layout not in self._plans:
            fit = self._search.fits.own(layout)
            parallel = self._planned_on(fit, self._context_on(fit))
            encoder = self._asked_encoder(self._cpu_dtype)
            self._plans[layout] = vision.with_encoder(parallel, encoder) if encoder else parallel
        return self._plans[layout]

    def _planned_on(self, fit: Fit, context: int) -> ParallelPlan:
        if context and (trial := fit.at(context)):
            return trial.parallel_plan(context, min(context, self.wanted_context))
        return fit.roomiest.parallel_plan(self._goal.min_context, self._goal.min_context)


def _asked_context(model: AnyModelSpec, settings: Settings) -> int | None:
    """None for the longest that fits."""
    if settings.context == "max":
        return None
    if settings.context is None:
        return min(model.native_context, USUAL_CONTEXT, settings.cache or USUAL_CONTEXT)
    if settings.context > (limit := yarn.longest_context(model)):
        raise InputError(
            f"A context of {settings.context:,} tokens is beyond this model's limit of {limit:,}.",
            f"Use --context {limit} or less.",
            fix=change(context=limit),
        )
    return settings.context
