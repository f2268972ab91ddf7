"""Machines written as their cards, such as 2x3090+3060."""

import re
from itertools import combinations
from typing import NamedTuple

from tplocal.core.errors import InputError
from tplocal.core.hardware.machine import Gpu, Link, Machine
from tplocal.core.settings import MAX_RANKS
from tplocal.core.units import GIB, MIB


class _Card(NamedTuple):
    name: str
    memory_mib: int
    capability: tuple[int, int]
    bandwidth_gb_s: int
    pcie_generation: int
    pcie_width: int = 16
    link: Link = "pcie"  # to cards of its own kind


CARDS = {
    "2080ti": _Card("GeForce RTX 2080 Ti", 11_264, (7, 5), 616, 3),
    "3060": _Card("GeForce RTX 3060", 12_288, (8, 6), 360, 4),
    "3080": _Card("GeForce RTX 3080", 10_240, (8, 6), 760, 4),
    "3080ti": _Card("GeForce RTX 3080 Ti", 12_288, (8, 6), 912, 4),
    "3090": _Card("GeForce RTX 3090", 24_576, (8, 6), 936, 4),
    "3090ti": _Card("GeForce RTX 3090 Ti", 24_564, (8, 6), 1008, 4),
    "4060ti": _Card("GeForce RTX 4060 Ti", 16_380, (8, 9), 288, 4, 8),
    "4070": _Card("GeForce RTX 4070", 12_282, (8, 9), 504, 4),
    "4080": _Card("GeForce RTX 4080", 16_376, (8, 9), 717, 4),
    "4090": _Card("GeForce RTX 4090", 24_564, (8, 9), 1008, 4),
    "5060ti": _Card("GeForce RTX 5060 Ti", 16_311, (12, 0), 448, 5, 8),
    "5070": _Card("GeForce RTX 5070", 12_227, (12, 0), 672, 5),
    "5070ti": _Card("GeForce RTX 5070 Ti", 16_303, (12, 0), 896, 5),
    "5080": _Card("GeForce RTX 5080", 16_303, (12, 0), 960, 5),
    "5090": _Card("GeForce RTX 5090", 32_607, (12, 0), 1792, 5),
    "a4000": _Card("RTX A4000", 16_376, (8, 6), 448, 4),
    "a5000": _Card("RTX A5000", 24_564, (8, 6), 768, 4),
    "a6000": _Card("RTX A6000", 49_140, (8, 6), 768, 4),
    "6000ada": _Card("RTX 6000 Ada", 49_140, (8, 9), 960, 4),
    "pro6000": _Card("RTX PRO 6000 Blackwell", 97_887, (12, 0), 1792, 5),
    "t4": _Card("T4", 15_360, (7, 5), 320, 3),
    "l4": _Card("L4", 23_034, (8, 9), 300, 4),
    "l40s": _Card("L40S", 46_068, (8, 9), 864, 4),
    "a100": _Card("A100-SXM4-80GB", 81_920, (8, 0), 2039, 4, link="nvlink"),
    "a800": _Card("A800-SXM4-80GB", 81_920, (8, 0), 2039, 4, link="nvlink"),
    "h100": _Card("H100 80GB HBM3", 81_559, (9, 0), 3352, 5, link="nvlink"),
    "h200": _Card("H200", 143_771, (9, 0), 4814, 5, link="nvlink"),
}
_TERM = re.compile(r"(?:([1-9][0-9]{0,3})x)?([a-z0-9]+)")
_LEAST_RAM_BYTES = 64 * GIB


def machine_of_cards(text: str) -> Machine | None:
    """None for a text that has neither a count nor a known card. The host has room to spare, so the cards decide."""
    terms = [_TERM.fullmatch(term) for term in text.lower().replace(" ", "").split("+")]
    counts = [(int(term[1] or 1), term[2]) for term in terms if term]
    if len(counts) < len(terms) or not any(term and (term[1] or term[2] in CARDS) for term in terms):
        return None
    if unknown := [key for _, key in counts if key not in CARDS]:
        remedy = f"Choose from {', '.join(CARDS)}, or write a machine file."
        raise InputError(f"{text} names the card {unknown[0]}, which tplocal does not know.", remedy)
    if sum(count for count, _ in counts) > MAX_RANKS:
        raise InputError(f"A machine may have at most {MAX_RANKS} cards.")
    cards = [CARDS[key] for count, key in counts for _ in range(count)]
    gpus = tuple(map(_gpu, range(len(cards)), cards))
    ram_bytes = max(_LEAST_RAM_BYTES, sum(gpu.total_bytes for gpu in gpus))
    pairs = combinations(range(len(cards)), 2)
    return Machine(
        name=" + ".join(f"{count} x {CARDS[key].name.removeprefix('GeForce ')}" for count, key in counts),
        gpus=gpus,
        links={(a, b): cards[a].link if cards[a] == cards[b] else "pcie" for a, b in pairs},
        ram_bytes=ram_bytes,
        shm_bytes=ram_bytes // 2,
        cpus=max(16, 8 * len(cards)),
    )


def _gpu(index: int, card: _Card) -> Gpu:
    return Gpu(
        index=index,
        uuid=f"GPU-{index:08x}",
        name=f"NVIDIA {card.name}",
        total_bytes=card.memory_mib * MIB,
        free_bytes=card.memory_mib * MIB,
        capability=card.capability,
        bandwidth_gb_s=card.bandwidth_gb_s,
        pcie_generation=card.pcie_generation,
        pcie_width=card.pcie_width,
    )
