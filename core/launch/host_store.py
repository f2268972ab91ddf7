"""The host cache's files. The launcher owns them, so they outlive the ranks that fill them: a sleep, or a crash."""

import hashlib
import os
import resource
import time
from pathlib import Path

import msgspec

from tplocal.core.hardware.host import HOST_CACHE_NAME, Cgroups, available_ram_bytes
from tplocal.core.launch.process import RankProcess
from tplocal.core.models.registry import AnyModelSpec
from tplocal.core.plan.host_cache import with_host_pages
from tplocal.core.plan.parallel_plan import ParallelPlan
from tplocal.core.plan.plan import Plan
from tplocal.core.protocol.host_cache import KEY, HostEntry, SetHostIndex, file_layout
from tplocal.core.spec.cache import CacheKind
from tplocal.core.spec.limits import HOST_CACHE_FLOOR_BYTES
from tplocal.core.spec.rope import DynamicScaling, LongScaling

_CHECK_SECONDS = 0.5


class HostStore:
    """One memfd for each rank: no name, no /dev/shm, no disk. Only the launch's own thread calls this."""

    def __init__(self) -> None:
        self._fds: list[int] = []
        self._identity = b""
        self._earlier: ParallelPlan | None = None  # for which the files were made
        self._driver_rank: RankProcess | None = None
        self._given_way = False
        self._checked_at = 0.0

    def keeping_size(self, plan: Plan) -> Plan:
        """Free RAM is never twice the same, and a new size would lose what is stored."""
        if not (self._earlier and plan.parallel.host_cache_bytes and _identity(plan) == self._identity):
            return plan
        return with_host_pages(plan, _sizes(self._earlier), self._earlier.host_cache_bytes)

    def open_for(self, plan: Plan) -> list[int]:
        """By rank. What earlier ranks stored is kept only for the same weights in the same layout."""
        identity = _identity(plan) if plan.parallel.host_cache_bytes else b""
        if not (self._earlier and identity == self._identity and _sizes(plan.parallel) == _sizes(self._earlier)):
            self.close()
        file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # it holds for a memfd too
        if identity and not self._fds and not 0 <= file_limit < plan.parallel.host_cache_bytes:
            self._fds = [os.memfd_create(HOST_CACHE_NAME) for _ in plan.parallel.ranks]
            self._identity = identity
            self._earlier = plan.parallel
        return self._fds

    def attach(self, driver_rank: RankProcess) -> None:
        """Once the ranks are ready, and before any request."""
        self._driver_rank = driver_rank
        if self._fds and not self._given_way:
            driver_rank.send(SetHostIndex(self._entries()))

    def detach(self) -> None:
        """Once the ranks have ended."""
        self._driver_rank = None

    def check(self) -> None:
        """Give the RAM back when the machine or the cgroup runs short, and start again once there is room."""
        if not self._fds or time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        try:
            available_bytes = available_ram_bytes(Cgroups())
        except OSError:  # a reading needs a descriptor, and ranks that run need none
            return
        short = available_bytes < HOST_CACHE_FLOOR_BYTES * (2 if self._given_way else 1)
        if self._driver_rank and short != self._given_way:  # ranks may be reading, so they empty the files themselves
            self._driver_rank.send(SetHostIndex(None if short else {}))
        elif short and not self._driver_rank:
            for fd in self._fds:
                os.ftruncate(fd, 0)
        self._given_way = short

    def close(self) -> None:
        for fd in self._fds:
            os.close(fd)
        self._fds = []
        self._earlier = None

    def _entries(self) -> dict[CacheKind, list[HostEntry]]:
        """The pages that every rank has stored, tails first."""
        assert self._earlier
        cache = self._earlier.scheduler_config.cache
        regions = file_layout(cache, {})
        entries = {}
        for group in cache.groups:
            tables = [_read_keys(fd, regions[group.kind].keys, group.num_host_pages) for fd in self._fds]
            common = set.intersection(*tables)
            entries[group.kind] = sorted(common, key=lambda entry: -entry.page_index)
        return entries


def _read_keys(fd: int, offset: int, num_pages: int) -> set[HostEntry]:
    keys = KEY.iter_unpack(os.pread(fd, num_pages * KEY.size, offset))  # the file may end sooner
    return {HostEntry(page, page_hash, index) for page, (page_hash, index) in enumerate(keys) if any(page_hash)}


def _sizes(parallel: ParallelPlan) -> list[int]:
    return [group.num_host_pages for group in parallel.scheduler_config.cache.groups]


def _identity(plan: Plan) -> bytes:
    """All that the bytes of a page depend on, apart from its tokens."""
    checkpoints = [each for each in (plan.checkpoint, plan.checkpoint.draft) if each]
    paths = sorted({tensor.path for each in checkpoints for tensor in (each.tensors or {}).values()})
    files = [(path, (stat := Path(path).stat()).st_size, stat.st_mtime_ns) for path in paths]
    shards = [rank.shard for rank in plan.parallel.ranks]
    models = [each.model for each in checkpoints]
    context = plan.parallel.context if any(map(_rotates_by_context, models)) else None
    return hashlib.blake2b(msgspec.msgpack.encode((models, files, shards, plan.dtype, context))).digest()


def _rotates_by_context(model: AnyModelSpec) -> bool:
    """These RoPE scalings are fixed at the planned context, which free memory may change at a wake."""
    ropes = [layer.mixer.rope for layer in model.layers] if model.is_native else []
    return any(rope and isinstance(rope.scaling, DynamicScaling | LongScaling) for rope in ropes)
