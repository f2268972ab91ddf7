"""Cache-aware routing: a request goes to the replica where it costs least, in tokens to read and to wait for.

The launcher guesses what a replica holds from what it sent there. A wrong guess costs time, and changes no answer.
"""

import bisect
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tplocal.core.client.generation import Generation
from tplocal.core.spec.cache import PAGE_TOKENS

# Sharing a replica with one more answer counts as much as reading so many tokens.
_ANSWER_TOKENS = 512
# A prefix from which so many prompts have branched off is a system prompt, and no conversation's own.
_COMMON_BRANCHES = 4
# For each replica: a million tokens, in about 7 MiB.
_MAX_PAGES = 2**16


@dataclass(eq=False)
class Ticket:
    """A request that a replica was chosen for."""

    replica: int
    pages: list[int]  # for each whole page of its prompt, a hash of all tokens up to there
    held_pages: int
    unread_tokens: int
    generation: Generation | None = None  # once it is submitted

    @property
    def ended(self) -> bool:
        return bool(self.generation and (self.generation.finish_reason or self.generation.failure))

    @property
    def work(self) -> int:
        return _ANSWER_TOKENS + (0 if self.generation and self.generation.tokens else self.unread_tokens)


@dataclass
class _Replica:
    max_pages: int
    # By a page's hash, how many prompts were held just up to there. The least recently used come first.
    branches: OrderedDict[int, int] = field(default_factory=OrderedDict)
    last_turn: int = 0

    def held_pages(self, pages: Sequence[int]) -> int:
        return bisect.bisect(pages, False, key=lambda page: page not in self.branches)


class Router:
    """Any thread may call this."""

    def __init__(self, cache_tokens: Sequence[int]) -> None:
        self._replicas = [_Replica(min(_MAX_PAGES, tokens // PAGE_TOKENS)) for tokens in cache_tokens]
        self._open: list[Ticket] = []
        self._turn = 0
        self._lock = threading.Lock()

    def choose(self, candidates: Sequence[int], prompt: Sequence[int], num_tokens: int) -> Ticket:
        """`submitted` or `withdraw` must follow. Inputs that are never cached have tokens but no prompt."""
        pages = _page_hashes(prompt)
        with self._lock:
            self._open = [ticket for ticket in self._open if not ticket.ended]
            held = {index: self._replicas[index].held_pages(pages) for index in candidates}
            common = self._common_pages(pages)

            def cost(index: int) -> tuple[int, int]:
                work = sum(ticket.work for ticket in self._open if ticket.replica == index)
                return work - max(0, held[index] - common) * PAGE_TOKENS, self._replicas[index].last_turn

            chosen = min(candidates, key=cost)
            self._turn += 1
            self._replicas[chosen].last_turn = self._turn
            ticket = Ticket(chosen, pages, held[chosen], num_tokens - held[chosen] * PAGE_TOKENS)
            self._open.append(ticket)
            return ticket

    def _common_pages(self, pages: Sequence[int]) -> int:
        """The start that the prompt shares with an open request, or with many earlier ones.

        Holding that is no merit, or one replica would get every request. Each of the others reads it once.
        """
        common = max((_num_equal(pages, ticket.pages) for ticket in self._open), default=0)
        for replica in self._replicas:
            for count in range(replica.held_pages(pages), common, -1):
                if replica.branches[pages[count - 1]] >= _COMMON_BRANCHES:
                    common = count
                    break
        return common

    def submitted(self, ticket: Ticket, generation: Generation) -> None:
        with self._lock:
            ticket.generation = generation
            replica = self._replicas[ticket.replica]
            # Tails are dropped first, as in the cache itself, so what is held of any prompt is a prefix.
            for page in reversed(ticket.pages):
                replica.branches[page] = replica.branches.pop(page, 0)
            if ticket.held_pages:
                replica.branches[ticket.pages[ticket.held_pages - 1]] += 1
            while len(replica.branches) > replica.max_pages:
                replica.branches.popitem(last=False)

    def withdraw(self, ticket: Ticket) -> None:
        with self._lock:
            self._open.remove(ticket)


def _page_hashes(prompt: Sequence[int]) -> list[int]:
    hashes = [0]
    for stop in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[stop - PAGE_TOKENS : stop])))
    return hashes[1:]


def _num_equal(first: Sequence[int], second: Sequence[int]) -> int:
    return bisect.bisect(range(min(len(first), len(second))), False, key=lambda index: first[index] != second[index])
