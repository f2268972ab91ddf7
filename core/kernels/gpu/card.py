"""The properties of a card from which kernel settings follow."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def multiprocessors(device: torch.device) -> int:
    # Triton's interpreter runs on CPU tensors.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def starts_early(device: torch.device) -> bool:
    """From capability 9.0 on, a kernel can be launched while the one before it still runs."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def launch_options(device: torch.device) -> dict[str, Any]:
    """For a kernel that calls `await_inputs`."""
    return {"EARLY": True, "launch_pdl": True} if starts_early(device) else {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Before this, a kernel may read weights, and must touch no other memory."""
    if EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
