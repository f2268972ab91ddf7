"""NVIDIA's cards as NVML reports them. Any single query may fail, and none may hide the other cards."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import pynvml

from tplocal.core.errors import Problem, change
from tplocal.core.hardware.host import process_name
from tplocal.core.hardware.machine import Gpu, Holder, Link

PCI_DEVICES = Path("/sys/bus/pci/devices")

# pynvml defines the first of these as a tuple by mistake.
_P2P_READ, _P2P_WRITE, _P2P_NVLINK = 0, 1, 2
_P2P_OK = 0
_ACROSS_HOST_BRIDGE = 30


@dataclass
class Survey:
    """Cards whose memory NVML does not report have a `total_bytes` of 0."""

    gpus: list[Gpu] = field(default_factory=list)
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    driver: str | None = None
    problems: list[Problem] = field(default_factory=list)


def optional(query: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return query(*arguments, **options)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


@contextmanager
def initialised() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        optional(pynvml.nvmlShutdown)


def survey() -> Survey:
    try:
        with initialised():
            return _survey()
    except pynvml.NVMLError as error:
        return Survey(problems=_driver_problems(error))


def _survey() -> Survey:
    found = Survey(driver=optional(pynvml.nvmlSystemGetDriverVersion))
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            found.gpus += [_read_gpu(index, handle, device) for device in _mig_slices(handle) or [handle]]
            handles[index] = handle
        except pynvml.NVMLError as error:
            found.problems.append(
                Problem(
                    "gpu-lost",
                    "warning",
                    f"GPU {index} does not answer ({error}) and is left out.",
                    "Check its power cables and its slot, then reboot.",
                )
            )
    found.links = {(a, b): _link(handles[a], handles[b]) for a, b in combinations(handles, 2)}
    return found


def _mig_slices(card: Any) -> list[Any]:
    mode = optional(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or not mode[0]:
        return []
    places = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    slices = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places)
    return [device for device in slices if device is not None]


def _read_gpu(index: int, card: Any, device: Any) -> Gpu:
    """`device` is the card itself or one of its MIG slices."""
    # The first version counts the driver's reserve as used, which is the same thing to a plan.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    bus_bits = optional(pynvml.nvmlDeviceGetMemoryBusWidth, card)
    memory_mhz = optional(pynvml.nvmlDeviceGetMaxClockInfo, card, pynvml.NVML_CLOCK_MEM)
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, card)
    known_bandwidth = bus_bits and memory_mhz and device is card
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(device),
        name=optional(pynvml.nvmlDeviceGetName, device) or "NVIDIA GPU",
        total_bytes=memory.total if memory else 0,
        free_bytes=memory.free if memory else 0,
        capability=(capability[0], capability[1]) if capability else None,
        bandwidth_gb_s=round(bus_bits / 8 * memory_mhz * 2 / 1000) if known_bandwidth else None,
        # An idle card lowers its generation to save power, but its width is that of the slot.
        pcie_generation=optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, card) or None,
        pcie_width=optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, card) or None,
        numa=_numa_node(card),
        holders=_holders(device),
    )


def _numa_node(card: Any) -> int | None:
    if pci := optional(pynvml.nvmlDeviceGetPciInfo, card):
        # NVML writes the PCI domain with eight digits and Linux with four.
        with suppress(OSError, ValueError):
            node = int((PCI_DEVICES / os.fsdecode(pci.busId).lower()[-12:] / "numa_node").read_text())
            return node if node >= 0 else None
    return None


def _holders(device: Any) -> tuple[Holder, ...]:
    queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    used = {entry.pid: entry.usedGpuMemory for query in queries for entry in optional(query, device) or []}
    holders = (Holder(pid, process_name(pid), size) for pid, size in used.items())
    return tuple(sorted(holders, key=lambda holder: -(holder.used_bytes or 0)))


def _link(first: Any, second: Any) -> Link:
    def works(capability: int) -> bool:
        return bool(optional(pynvml.nvmlDeviceGetP2PStatus, first, second, capability) == _P2P_OK)

    if works(_P2P_NVLINK):
        return "nvlink"
    # NCCL does not use peer access through the CPU's host bridge.
    distance = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, first, second)
    near = distance is not None and distance < _ACROSS_HOST_BRIDGE
    return "p2p" if near and works(_P2P_READ) and works(_P2P_WRITE) else "pcie"


def _driver_problems(error: Any) -> list[Problem]:
    """None where the machine simply has no NVIDIA card."""
    absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    if absent and not _has_nvidia_card():
        return []
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        remedy = "The driver was updated while the old one was loaded. Reboot."
    elif absent:
        remedy = "Install the NVIDIA driver and reboot, or start the container with --gpus all."
    else:
        remedy = "See whether nvidia-smi works; a reboot usually mends this."
    message = f"The NVIDIA driver does not work: {error}."
    remedy += " To run on the CPU instead, use --gpus cpu."
    return [Problem("driver-broken", "error", message, remedy, change(gpus="cpu"))]


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False
