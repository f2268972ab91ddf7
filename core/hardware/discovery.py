"""Put together what NVML, the CUDA driver and the host report."""

import os
import sys
from pathlib import Path

import msgspec

from tplocal.core.errors import MachineError, Problem
from tplocal.core.hardware import cuda_probe, host, nvml
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.hardware.transport_memory import read_transports
from tplocal.core.hardware.visible import apply_mask

_JETSON_MARK = Path("/etc/nv_tegra_release")


def discover() -> Machine:
    if not sys.platform.startswith("linux"):
        raise MachineError("tplocal runs on Linux only.", "On Windows, use WSL 2.", code="unsupported-system")
    cgroups = host.Cgroups()
    ram_bytes = host.available_ram_bytes(cgroups)
    found = nvml.survey()
    if any(not gpu.total_bytes for gpu in found.gpus) or (not found.gpus and _JETSON_MARK.exists()):
        _complete_from_cuda(found, ram_bytes)

    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = apply_mask(found.gpus, mask)
    if hidden := len(found.gpus) - len(visible):
        message = f"CUDA_VISIBLE_DEVICES={mask!r} hides {hidden} of this machine's {len(found.gpus)} GPUs."
        found.problems.append(Problem("gpus-hidden", "info", message, "To use them: unset CUDA_VISIBLE_DEVICES"))
    return Machine(
        local=True,
        gpus=tuple(visible),
        links=found.links,
        driver=found.driver,
        ram_bytes=ram_bytes,
        shm_bytes=host.free_shm_bytes(),
        cpus=host.usable_cpus(cgroups),
        wsl=host.is_wsl(),
        problems=tuple(found.problems),
        transports=read_transports(),
    )


def _complete_from_cuda(found: nvml.Survey, ram_bytes: int) -> None:
    probed = [msgspec.convert(card | {"index": index}, Gpu) for index, card in enumerate(cuda_probe.probe())]
    by_uuid = {gpu.uuid: gpu for gpu in probed}
    if probed and not found.gpus:
        found.gpus, found.problems = probed, []
    for place, gpu in enumerate(found.gpus):
        if (card := by_uuid.get(gpu.uuid)) and (card.unified or not gpu.total_bytes):
            found.gpus[place] = msgspec.structs.replace(
                gpu,
                total_bytes=card.total_bytes,
                # CUDA counts the page cache as used, although a unified card can take it.
                free_bytes=ram_bytes if card.unified else card.free_bytes,
                capability=card.capability,
                unified=card.unified,
            )
        elif not gpu.total_bytes:
            message = f"Neither NVML nor CUDA reports the memory of GPU {gpu.index}, so it counts as full."
            found.problems.append(Problem("gpu-memory-unknown", "warning", message, "See what nvidia-smi shows."))
