"""Room for the image encoder. The fit sees its card with less free memory, and its host with a larger base."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from msgspec import structs

from tplocal.core.checkpoint.vision import Tower
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.image_files import MAX_IMAGE_PIXELS
from tplocal.core.plan.device_rates import AMPERE
from tplocal.core.plan.fit import Fit
from tplocal.core.plan.fits import Devices
from tplocal.core.plan.memory import BUDGET_STEP_BYTES, GPU_RANK_HOST_BYTES, base_overhead_bytes, card_budget_bytes
from tplocal.core.plan.parallel_plan import EncoderPlan, ParallelPlan
from tplocal.core.plan.placement import Goal
from tplocal.core.plan.trial import CONTEXT_STEP
from tplocal.core.settings import DTYPE_BYTES, Dtype
from tplocal.core.spec.vision import FEATURE_CACHE_BYTES, NUM_KEPT_IMAGES
from tplocal.core.units import MIB, round_up

_TRANSFORMERS_BYTES = 200 * MIB
# While it is resized, the largest file is a Pillow image twice and an array twice.
_DECODING_BYTES = 14 * MAX_IMAGE_PIXELS
_KEPT_PIXELS_BYTES = 56 * MIB  # of the largest processed image, in float32
# An image's features on their way: in the encoder, its memfd, the launcher's message, and two images in rank 0.
_FEATURE_COPIES = 6
# The allocator rounds blocks up, and cuBLAS takes its workspace from it.
_WEIGHTS_SLACK = 1.05
_WORKSPACE_BYTES = 128 * MIB
_KEPT_MERIT = 0.98
_BISECTIONS = 3


def plan_encoder(tower: Tower, machine: Machine, gpu: Gpu | None, dtype_bytes: int) -> EncoderPlan:
    spec = tower.spec
    images_bytes = _DECODING_BYTES + (NUM_KEPT_IMAGES + 1) * _KEPT_PIXELS_BYTES
    features_bytes = FEATURE_CACHE_BYTES + _FEATURE_COPIES * spec.features_bytes(dtype_bytes)
    weights_bytes = spec.parameters * dtype_bytes
    return EncoderPlan(
        tower=tower,
        gpu=gpu,
        weights_bytes=weights_bytes,
        working_bytes=spec.peak_bytes(dtype_bytes) + int(weights_bytes * (_WEIGHTS_SLACK - 1)) + _WORKSPACE_BYTES,
        overhead_bytes=base_overhead_bytes(machine, on_gpu=gpu is not None),
        host_bytes=_TRANSFORMERS_BYTES + images_bytes + features_bytes + (GPU_RANK_HOST_BYTES if gpu else 0),
    )


def asked_encoder(
    tower: Tower, machine: Machine, cards: Sequence[Gpu], dtype: Dtype, card_fraction: float | None
) -> EncoderPlan:
    """For `--images on`. Its card is settled before the search, and an old one serves only if all are old."""
    cards = [gpu for gpu in cards if not gpu.below(AMPERE)] or cards
    encoder = plan_encoder(tower, machine, _roomiest_card(cards, card_fraction), DTYPE_BYTES[dtype])
    return encoder if _has_room(encoder, card_fraction) else plan_encoder(tower, machine, None, DTYPE_BYTES[dtype])


def spare_encoder(
    tower: Tower, machine: Machine, cards: Sequence[Gpu], dtype: Dtype, card_fraction: float | None, text: ParallelPlan
) -> EncoderPlan:
    """Unasked, after the search: on the card where the ranks of `text` leave the most, or else on the CPU."""
    encoder_on = partial(plan_encoder, tower, machine, dtype_bytes=DTYPE_BYTES[dtype])
    cards = [gpu for gpu in cards if not (dtype == "bfloat16" and gpu.below(AMPERE))]
    cards = [gpu for gpu in cards if _has_room(encoder_on(gpu), card_fraction)]
    return encoder_on(_roomiest_card(cards, card_fraction, text))


def _roomiest_card(cards: Sequence[Gpu], card_fraction: float | None, text: ParallelPlan | None = None) -> Gpu | None:
    """Of the launcher's host, beside the ranks of `text`. Of equals, the last."""

    def room(gpu: Gpu) -> int:
        memories = [rank.memory for rank in text.ranks if rank.gpu == gpu] if text else []
        return card_budget_bytes(gpu, card_fraction) - sum(each.total for each in memories)

    return max(reversed([gpu for gpu in cards if not gpu.host]), key=room, default=None)


def _has_room(encoder: EncoderPlan, card_fraction: float | None) -> bool:
    """On a card that holds nothing else."""
    return not encoder.gpu or encoder.total_bytes <= card_budget_bytes(encoder.gpu, card_fraction)


def beside(encoder: EncoderPlan | None, gpu: Gpu, card_fraction: float | None) -> Gpu:
    """The card, with a budget that is smaller by the encoder's memory if that is on it."""
    if not (encoder and encoder.gpu == gpu) or gpu.unified:
        return gpu
    beyond_cap = card_budget_bytes(gpu, None) - card_budget_bytes(gpu, card_fraction)
    taken = beyond_cap + round_up(encoder.total_bytes, BUDGET_STEP_BYTES)
    return structs.replace(gpu, free_bytes=gpu.free_bytes - taken)


def devices_beside(encoder: EncoderPlan | None, devices: Devices, card_fraction: float | None) -> Devices:
    return [gpu and beside(encoder, gpu, card_fraction) for gpu in devices]


def with_images(goal: Goal, encoder: EncoderPlan) -> Goal:
    return replace(goal, images=encoder.tower.spec.inputs, encoder_ram_bytes=encoder.ram_bytes)


def context_at_speed(fit: Fit, needed: int, longest: int, text_merit: float) -> int:
    """A context beyond the needed one is not worth shares so uneven that every answer is slower than without images."""
    enough = _KEPT_MERIT * min(text_merit, fit.merit(needed))
    if fit.merit(longest) >= enough:
        return longest
    low, high = needed, longest
    for _ in range(_BISECTIONS):
        middle = low + (high - low) // (2 * CONTEXT_STEP) * CONTEXT_STEP
        low, high = (middle, high) if fit.merit(middle) >= enough else (low, middle)
    return low


def keeps_enough(parallel: ParallelPlan, text: ParallelPlan, needed: int, asked_cache: int | None) -> bool:
    """The needed context, and as much of an asked KV cache as the plan without images had."""
    cache_tokens = min(asked_cache or 0, text.scheduler_config.cache_tokens)
    return parallel.context >= needed and parallel.scheduler_config.cache_tokens >= cache_tokens


def with_encoder(parallel: ParallelPlan, encoder: EncoderPlan) -> ParallelPlan:
    """For a plan that was made on cards from `beside`. Its ranks get the real one back, and keep their budgets."""
    if not (card := encoder.gpu):
        return replace(parallel, encoder=encoder)
    sharers = max(1, sum(gpu.uuid == card.uuid for gpu in parallel.gpus))
    stages = [
        replace(
            stage,
            ranks=[
                replace(rank, gpu=card, free_bytes=card.free_bytes // sharers)
                if rank.gpu and rank.gpu.uuid == card.uuid
                else rank
                for rank in stage.ranks
            ],
        )
        for stage in parallel.stages
    ]
    return replace(parallel, stages=stages, encoder=encoder)


def without_encoder(parallel: ParallelPlan) -> ParallelPlan:
    """For a replica that another's encoder serves."""
    freed = parallel.encoder.ram_bytes if parallel.encoder else 0
    host_ram = replace(parallel.host_ram, need_bytes=parallel.host_ram.need_bytes - freed)
    return replace(parallel, encoder=None, host_ram=host_ram)
