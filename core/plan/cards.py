"""The sets of cards that a plan chooses among."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, product

from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.plan.memory import card_budget_bytes

# Positions in the list of picked cards, in ascending order.
CardSet = tuple[int, ...]

# All the sets of nine unlike cards.
_MOST_SETS = 512
LINK_ORDER = ("nvlink", "p2p", "pcie")


def card_sets(machine: Machine, cards: Sequence[Gpu], card_fraction: float | None) -> list[CardSet]:
    """Every set that can work together, but for those that differ only by which twins they take. The smallest first."""
    runs: list[list[int]] = []
    for place, card in enumerate(cards):
        if place and _are_twins(machine, cards, cards[place - 1], card, card_fraction):
            runs[-1].append(place)
        else:
            runs.append([place])
    sets: Iterable[CardSet]
    if math.prod(len(run) + 1 for run in runs) <= _MOST_SETS:
        prefixes = ([run[:length] for length in range(len(run) + 1)] for run in runs)
        sets = (tuple(chain.from_iterable(parts)) for parts in product(*prefixes))
    else:
        sets = _likely_sets(machine, cards)
    # MIG slices cannot reach each other.
    usable = (each for each in sets if len(each) == 1 or (each and not any(cards[place].mig for place in each)))
    return sorted(usable, key=lambda each: (len(each), each))


def card_kind(card: Gpu, card_fraction: float | None) -> Hashable:
    """All that a fit reads of a card, besides its links."""
    memory = (card.total_bytes, card.free_bytes) if card.unified else card_budget_bytes(card, card_fraction)
    return card.name, card.capability, card.bandwidth_gb_s, memory


def _are_twins(machine: Machine, cards: Sequence[Gpu], first: Gpu, second: Gpu, card_fraction: float | None) -> bool:
    def traits(card: Gpu) -> Hashable:
        others = [other for other in cards if other is not first and other is not second]
        links = tuple(machine.link(card, other, group_size) for other in others for group_size in (2, 3))
        return card_kind(card, card_fraction), card.mig, card.numa, card.pcie_generation, card.pcie_width, links

    # A transport is remembered for particular cards.
    return set(machine.transports.values()) <= {"default"} and traits(first) == traits(second)


def _likely_sets(machine: Machine, cards: Sequence[Gpu]) -> set[CardSet]:
    """The roomiest cards, the fastest, and each card with its nearest."""
    whole = [place for place, card in enumerate(cards) if not card.mig]
    roomiest = sorted(whole, key=lambda place: -cards[place].free_bytes)
    fastest = sorted(roomiest, key=lambda place: -(cards[place].bandwidth_gb_s or 0))

    def nearest_to(seed: int) -> list[int]:
        def distance(place: int) -> tuple[int, bool]:
            link = "nvlink" if place == seed else machine.link(cards[seed], cards[place])
            return LINK_ORDER.index(link), cards[seed].numa != cards[place].numa

        return sorted(fastest, key=distance)

    orders = [roomiest, fastest, *map(nearest_to, whole)]
    sets = {tuple(sorted(order[: size + 1])) for order in orders for size in range(len(order))}
    return sets | {(place,) for place in range(len(cards))}
