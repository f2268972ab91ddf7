"""The host cache: its messages, and the layout of the file in which a rank keeps its part of each page.

The file has a key table for each cache group, and then each group's pages. A key is erased before its page is written
and set afterwards, so the tables are true whenever a rank is killed. The file has no name, and ends with the launcher.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from tplocal.core.spec.cache import CacheConfig, CacheKind

# A page's hash, and its index in its sequence. All zeros mark an empty page.
KEY = struct.Struct("16sI")


class HostEntry(NamedTuple):
    host_page: int
    page_hash: bytes
    page_index: int


class Region(NamedTuple):
    """One cache group's part of the file, in bytes."""

    keys: int
    pages: int
    page_bytes: int
    end: int


def file_layout(cache: CacheConfig, page_bytes: Mapping[CacheKind, int]) -> dict[CacheKind, Region]:
    """The key tables lie at the same offsets in every rank's file."""
    keys = 0
    pages = KEY.size * sum(group.num_host_pages for group in cache.groups)
    regions = {}
    for group in cache.groups:
        size = page_bytes.get(group.kind, 0)
        regions[group.kind] = Region(keys, pages, size, pages + group.num_host_pages * size)
        keys += KEY.size * group.num_host_pages
        pages = regions[group.kind].end
    return regions


class SetHostIndex(Struct, tag=True):
    """From the launcher: use the host cache, which holds these. None gives its RAM back, until the next of these."""

    entries: dict[CacheKind, list[HostEntry]] | None


class HostTransfer(Struct, frozen=True, kw_only=True, tag=True):
    """From the scheduler to every rank, between steps. Its parts happen in this order."""

    await_store: int = 0  # that one reads a page which is about to be overwritten
    # As in `CacheUpdate`, but a negative source is the host page `~source`.
    copies: dict[CacheKind, list[tuple[int, int]]] = {}
    store_id: int = 0  # counts from 1
    stores: dict[CacheKind, list[tuple[int, HostEntry]]] = {}  # from a page of the device, in the background
    clear: bool = False
