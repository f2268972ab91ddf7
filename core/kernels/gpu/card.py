"""The properties of a card from which kernel settings follow."""

from functools import cache

import torch


@cache
def multiprocessors(device: torch.device) -> int:
    # Triton's interpreter runs on CPU tensors.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
