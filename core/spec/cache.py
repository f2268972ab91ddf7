"""The paged KV cache, as layers declare it and as the planner sizes it.

Layers whose pages live equally long form a cache group, which has one pool of pages and one block table. A page has
the same number in every layer of its group, and each layer has its own tensors, so layers may differ in shape.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from tplocal.core.spec.quant import ELEMENT_BYTES
from tplocal.core.units import ceil_div, round_up

# full: a page holds PAGE_TOKENS tokens, until the sequence ends.
# window: the same, until they leave the sliding window.
# state: a page is one recurrent state, which every token overwrites.
CacheKind = Literal["full", "window", "state"]

PAGE_TOKENS = 16  # vLLM's block size
# Tokens that only pad a batch write here, so it is never handed out.
PADDING_PAGE = 0
# Pages are held this long after they leave a window, since the next turn resumes a little before this one's end.
TRAILING_PAGES = 2
# Windows and recurrent states are kept once in so many pages, which bounds what an edit far back must read again.
CHECKPOINT_PAGES = 256
# Each tensor of a state starts at a multiple of this, which kernels load fastest.
_STATE_ALIGNMENT_BYTES = 16


def max_window_pages(window: int) -> int:
    """The most pages that a decoding sequence holds for its sliding-window layers."""
    return ceil_div(window, PAGE_TOKENS) + 1 + TRAILING_PAGES


class Snapshot(NamedTuple):
    """The forward pass saves the recurrent state after so many of a chunk's tokens, which are fewer than all."""

    num_tokens: int
    page: int


NO_SNAPSHOT = Snapshot(0, PADDING_PAGE)


class CacheSpec(Struct, frozen=True):
    """One named tensor of a layer's cache."""

    name: str
    kind: CacheKind
    shape: tuple[int, ...]  # for one token, or for one state or page
    dtype: Literal["uint8", "float32"] | None = None  # otherwise that of the computation
    window: int = 0
    per_page: bool = False  # a page has one row, not one for each token

    def page_bytes(self, dtype_bytes: int) -> int:
        size = math.prod(self.shape) * (ELEMENT_BYTES[self.dtype] if self.dtype else dtype_bytes)
        if self.kind == "state" or self.per_page:
            return round_up(size, _STATE_ALIGNMENT_BYTES)
        return size * PAGE_TOKENS


class CacheGroup(Struct, frozen=True):
    kind: CacheKind
    num_pages: int  # in its pool, the padding page included
    window: int = 0  # the longest of its layers'
    num_host_pages: int = 0  # in the host cache


class CacheConfig(Struct, frozen=True):
    groups: tuple[CacheGroup, ...]  # at most one of each kind. The first is `full`, even if no layer is
    enable_prefix_caching: bool = True

    @property
    def keeps_every_prefix(self) -> bool:
        """Windows and recurrent states keep a prefix only at chosen points."""
        return all(group.kind == "full" for group in self.groups)

    def group(self, kind: CacheKind) -> CacheGroup | None:
        return next((group for group in self.groups if group.kind == kind), None)

    def total_bytes(self, page_bytes: Mapping[CacheKind, int]) -> int:
        return sum(group.num_pages * page_bytes.get(group.kind, 0) for group in self.groups)
