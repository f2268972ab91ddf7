"""CUDA_VISIBLE_DEVICES, which NVML ignores."""

import re
from collections.abc import Sequence

from tplocal.core.hardware.machine import Gpu


def with_uuid_prefix(gpus: Sequence[Gpu], prefix: str) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.uuid.lower().startswith(prefix.lower())]


def apply_mask(gpus: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """The cards that the mask shows, in its order. Indices are those of nvidia-smi.

    As in CUDA and torch: the first entry decides between indices and UUIDs, an entry that names no
    single card ends the list, and a repeated card empties it.
    """
    if mask is None:
        return list(gpus)
    entries = [entry.strip() for entry in mask.split(",")]
    by_uuid = entries[0].upper().startswith(("GPU-", "MIG-"))
    shown: list[Gpu] = []
    for entry in entries:
        if by_uuid:
            found = with_uuid_prefix(gpus, entry) if len(entry) >= len("GPU-") else []
        else:
            index = re.match(r"\+?[0-9]+", entry)
            # The index of a card in MIG mode stands for its first slice.
            found = [gpu for gpu in gpus if index and gpu.index == int(index[0])][:1]
        if len(found) != 1:
            break
        if found[0] in shown:
            return []
        shown += found
    return shown
