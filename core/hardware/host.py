"""The RAM, cores and shared memory that this process may really use, inside a container too."""

import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

NUMA_NODES = Path("/sys/devices/system/node")
CPU_INFO = Path("/proc/cpuinfo")
HOST_CACHE_NAME = "tplocal-host-cache"


class Cgroups:
    """This process's control groups, v1 and v2. A limit on any ancestor applies as well."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def available_bytes(self) -> int | None:
        amounts = []
        for folder in self._folders("memory"):
            stat = _table(folder / "memory.stat")
            # Page cache counts as usage, but the kernel reclaims it before it kills anything.
            reclaimable = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("inactive_file", "active_file"))
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
            limits = (
                _number(folder / "memory.max"),
                _number(folder / "memory.limit_in_bytes"),
                stat.get("hierarchical_memory_limit"),
            )
            amounts += [max(0, limit - max(0, used - reclaimable)) for limit in limits if limit is not None]
        return min(amounts, default=None)

    def cpus(self) -> float | None:
        """The tightest CFS quota, in cores."""
        quotas = []
        for folder in self._folders("cpu"):
            # The quota and its period: v2 has both in one file, and v1 a file for each.
            words = _read(folder / "cpu.max").split()
            if not words:
                words = [_read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def oom_kills(self) -> int | None:
        for folder in self._folders("memory"):
            for name in ("memory.events", "memory.oom_control"):
                if (kills := _table(folder / name).get("oom_kill")) is not None:
                    return kills
        return None

    def _folders(self, controller: str) -> Iterator[Path]:
        """From this process's own group up to the top. A container may show the top alone."""
        base = self._root / "sys/fs/cgroup"
        for line in _read(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = base / controller if controllers else base
                group = PurePosixPath(path.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents) if ".." not in folder.parts)


def _read(path: Path) -> str:
    """Empty if it cannot be read. The kernel's files hold paths, so they are decoded as file names are."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def available_ram_bytes(cgroups: Cgroups) -> int:
    limit = cgroups.available_bytes()
    host = psutil.virtual_memory().available
    return host if limit is None else min(host, limit)


def plannable_ram_bytes(cgroups: Cgroups) -> int:
    """What is available, and what the host caches of running launches hold, since those give way."""
    everywhere: dict[int, int] = {}  # by inode
    in_own_cgroup: dict[int, int] = {}
    own = Path("/proc", str(os.getpid()))
    for process in Path("/proc").glob("[0-9]*"):
        if process == own or "tplocal" in _read(process / "cmdline"):
            sizes = _host_cache_sizes(process)
            everywhere |= sizes
            if sizes and _read(process / "cgroup") == _read(own / "cgroup"):
                in_own_cgroup |= sizes
    limit = cgroups.available_bytes()
    host = psutil.virtual_memory().available + sum(everywhere.values())
    return host if limit is None else min(host, limit + sum(in_own_cgroup.values()))


def _host_cache_sizes(process: Path) -> dict[int, int]:
    sizes = {}
    with suppress(OSError):  # another user's, or gone
        for fd in (process / "fd").iterdir():
            with suppress(OSError):
                if fd.readlink().name.startswith(f"memfd:{HOST_CACHE_NAME}"):
                    stat = fd.stat()
                    sizes[stat.st_ino] = 512 * stat.st_blocks
    return sizes


def usable_cpus(cgroups: Cgroups) -> int:
    cpus = len(os.sched_getaffinity(0))
    return max(1, min(cpus, math.floor(cgroups.cpus() or cpus)))


def cores_of_node(node: int) -> list[int]:
    """The cores of a NUMA node that this process may use. The kernel lists them as in 0-7,16-23."""
    spans = (span.split("-") for span in _read(NUMA_NODES / f"node{node}" / "cpulist").strip().split(",") if span)
    cores = {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    return sorted(cores & os.sched_getaffinity(0))


def free_shm_bytes() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    except OSError:
        return 0


def has_amd_cpu() -> bool:
    """The first processor's entry tells. Reading all of them wakes every core."""
    try:
        with CPU_INFO.open("rb") as file:
            return b"AuthenticAMD" in file.read(256)
    except OSError:
        return False


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def process_name(pid: int) -> str | None:
    try:
        return psutil.Process(pid).name()
    except (psutil.Error, OSError, ValueError):
        return None
