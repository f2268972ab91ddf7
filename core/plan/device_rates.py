"""What a rank gets through in a second on its device: bytes of memory, and FLOPs of matmuls."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tplocal.core.hardware.machine import Gpu, Machine

# Older cards have no bfloat16, and run the reference kernels.
AMPERE = (8, 0)
_HOPPER = (9, 0)

# The share of a card's rated bandwidth that the matmuls reach.
_BANDWIDTH_SHARE = 0.90
_UNKNOWN_GPU_GB_S = 250.0
_CORE_GB_S, _HOST_GB_S = 10.0, 50.0
_CORE_FLOPS = 60e9

# Dense TFLOP/s at the boost clock, for 16-bit inputs that are summed in float32, as cuBLAS and our kernels sum them.
# Each key is a pattern for a whole name, without its brand.
_RATED_TFLOPS = {
    "2080 Ti": 54,
    "3060": 25,
    "3080": 60,
    "3080 Ti": 68,
    "3090": 71,
    "3090 Ti": 80,
    "4060 Ti": 44,
    "4070": 58,
    "4080": 97,
    "4090": 165,
    "5060 Ti": 47,
    "5070": 62,
    "5070 Ti": 88,
    "5080": 113,
    "5090": 210,
    "A4000": 77,
    "A5000": 111,
    "A6000": 155,
    "6000 Ada( Generation)?": 364,
    "PRO 6000 Blackwell.*": 504,
    "(Tesla )?T4": 65,
    "L4": 121,
    "L40S": 362,
    r"A[18]00\b.*": 312,
    "H[18]00 PCIe": 756,
    r"(H100|H200|H800)\b.*": 989,
    r"H20\b.*": 148,
}
# Any other card is taken to have the FLOPs for each byte of bandwidth that are usual from its capability on.
# For the rated cards, that estimate is within 40%.
_FLOPS_PER_BYTE = {(0, 0): 15, (7, 0): 140, (8, 9): 280, (12, 0): 220}
# GeForce cards sum in float32 at half the rate of their professional twins. That leaves them the power to hold their
# boost clock, so they reach their rating. The other share is an H100's.
_GEFORCE = re.compile(r"\b[1-9]0[5-9]0\b|\bGeForce\b")
_GEFORCE_TENSOR_SHARE, _TENSOR_SHARE = 1.0, 0.78
# Matmuls in float32 use no tensor cores, and no card does more than this without them.
_FLOAT32_FLOPS = 40e12


class DeviceRates(NamedTuple):
    bytes_per_second: float
    flops: float  # a second
    name: str  # ranks whose names differ may round differently
    fast_kernels: bool  # otherwise it runs the reference kernels
    pdl: bool  # programmatic dependent launch, which hides part of the gap between kernels


def device_rates(machine: Machine, gpus: Sequence[Gpu | None], dtype_bytes: int) -> list[DeviceRates]:
    """For each rank. Ranks on one device divide it."""
    host_flops = _CORE_FLOPS * min(host.cpus for host in machine.hosts)
    rates = []
    for gpu, rate, sharers in zip(gpus, bandwidths(machine, gpus), machine.ranks_per_device(gpus), strict=True):
        if gpu is None:
            rates.append(DeviceRates(rate, host_flops / sharers, "CPU", fast_kernels=False, pdl=False))
            continue
        # A MIG slice is named after its card, of which it has only a part.
        name = "" if gpu.mig else gpu.name
        flops = _reached_flops(name, gpu.capability or AMPERE, gpu.bandwidth_gb_s or _UNKNOWN_GPU_GB_S)
        if dtype_bytes == 4:
            flops = min(flops / 2, _FLOAT32_FLOPS)
        pdl = gpu.capability is not None and not gpu.below(_HOPPER)
        rates.append(DeviceRates(rate, flops / sharers, gpu.name, fast_kernels=not gpu.below(AMPERE), pdl=pdl))
    return rates


def bandwidths(machine: Machine, gpus: Sequence[Gpu | None]) -> list[float]:
    """The bytes a second that each rank can count on. Ranks on one device divide it."""
    host = min(*(each.cpus * _CORE_GB_S for each in machine.hosts), _HOST_GB_S)
    slowest = min((gpu.bandwidth_gb_s for gpu in gpus if gpu and gpu.bandwidth_gb_s), default=_UNKNOWN_GPU_GB_S)
    rated = [(gpu.bandwidth_gb_s or slowest) if gpu else host for gpu in gpus]
    sharers = machine.ranks_per_device(gpus)
    return [_BANDWIDTH_SHARE * 1e9 * gb_s / count for gb_s, count in zip(rated, sharers, strict=True)]


@lru_cache(maxsize=256)
def _reached_flops(name: str, capability: tuple[int, int], bandwidth_gb_s: float) -> float:
    is_geforce = bool(_GEFORCE.search(name))
    share = _GEFORCE_TENSOR_SHARE if is_geforce else _TENSOR_SHARE
    short_name = name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("RTX ")
    for pattern, tflops in _RATED_TFLOPS.items():
        if re.fullmatch(pattern, short_name):
            return share * tflops * 1e12
    flops_per_byte = _FLOPS_PER_BYTE[max(first for first in _FLOPS_PER_BYTE if first <= capability)]
    return share * flops_per_byte * bandwidth_gb_s * 1e9 / (2 if is_geforce else 1)
