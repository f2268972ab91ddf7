"""Fill a rank's weights from the checkpoint, reading only its slices, a bounded block at a time."""

import math
import mmap
import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.checkpoint.files import damaged
from tplocal.core.checkpoint.headers import StoredTensor
from tplocal.core.engine.mapped_files import MappedFiles, copy_out
from tplocal.core.families.weights import Slice, shard_weights
from tplocal.core.messages import Assignment
from tplocal.core.plan.capacity import READ_BLOCK_BYTES, READ_THREADS

_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_NORMALISED_ROWS = 256


@dataclass(frozen=True)
class _Block:
    """`rows` runs of `run_bytes`, `stride` bytes apart in the file, that make up `target`."""

    stored: StoredTensor
    offset: int
    rows: int
    run_bytes: int
    stride: int
    target: Tensor
    mapped: Tensor | None  # the same values in a memory-mapped .bin file, where `offset` means nothing


def load_weights(assignment: Assignment, weights: dict[str, Tensor], report: Callable[[int, int], None]) -> None:
    """`report` gets the bytes filled so far and the total."""
    if assignment.tensors is None:
        _randomise(weights, assignment.rank)
        return

    blocks: list[_Block] = []
    mapped, to_normalise = MappedFiles(), []
    for prefix, weight in shard_weights(assignment.model, assignment.shard):
        slices, tensor = weight.slices, weights[prefix + weight.role]
        for part, target in zip(slices, tensor.split([part.local_shape[0] for part in slices]), strict=True):
            blocks += _blocks(assignment.tensors[prefix + part.name], part, target, mapped)
        if weight.unit_rows:
            to_normalise.append(tensor)

    threads = min(READ_THREADS, assignment.threads)
    buffer_bytes = max(block.rows * block.run_bytes for block in blocks)
    buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
    for _ in range(threads):
        buffers.put(torch.empty(buffer_bytes, dtype=torch.uint8, pin_memory=assignment.pinned_memory))

    def fill(block: _Block) -> int:
        buffer = buffers.get()
        try:
            raw = buffer[: block.rows * block.run_bytes]
            _read(block, raw)
            block.target.copy_(raw.view(_STORED_DTYPES[block.stored.dtype]).view(block.target.shape))
        finally:
            buffers.put(buffer)
        return block.target.nbytes

    done, total = 0, sum(block.target.nbytes for block in blocks)
    with ThreadPoolExecutor(threads) as pool:
        for filled in pool.map(fill, blocks):
            done += filled
            report(done, total)
    for tensor in to_normalise:
        for rows in tensor.split(_NORMALISED_ROWS):
            rows.copy_(functional.normalize(rows.float()))


def _blocks(stored: StoredTensor, part: Slice, target: Tensor, mapped: MappedFiles) -> Iterator[_Block]:
    element_bytes = _STORED_DTYPES[stored.dtype].itemsize
    stride = math.prod(stored.shape[1:]) * element_bytes
    offset = stored.offset + part.span.start * math.prod(stored.shape[part.axis + 1 :]) * element_bytes
    run_bytes = math.prod(target.shape[1:]) * element_bytes
    block_rows = max(1, READ_BLOCK_BYTES // stride)
    source = mapped.tensor(stored).narrow(part.axis, part.span.start, part.span.size) if stored.pickled_as else None
    for start in range(0, len(target), block_rows):
        rows = target[start : start + block_rows]
        yield _Block(
            stored,
            offset + start * stride,
            len(rows),
            run_bytes,
            stride,
            rows,
            None if source is None else source[start : start + block_rows],
        )


def _read(block: _Block, raw: Tensor) -> None:
    if block.mapped is not None:
        copy_out(block.mapped, raw.view(block.mapped.dtype).view(block.mapped.shape))
        return
    path = Path(block.stored.path)
    extent = (block.rows - 1) * block.stride + block.run_bytes
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < block.offset + extent:
            raise damaged(path, "became shorter after it was checked")
        if block.run_bytes == block.stride:
            file.seek(block.offset)
            if file.readinto(raw.numpy().data) != extent:
                raise damaged(path, "ended while it was being read")
            return
        # Columns: a read for each row would be slow, and a mapping touches only the pages it needs.
        lead = block.offset % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(file.fileno(), lead + extent, offset=block.offset - lead, access=mmap.ACCESS_COPY) as view:
            runs = torch.frombuffer(view, dtype=torch.uint8, offset=lead)
            raw.view(block.rows, -1).copy_(runs.as_strided((block.rows, block.run_bytes), (block.stride, 1)))


def _randomise(weights: dict[str, Tensor], seed: int) -> None:
    torch.manual_seed(seed)
    for name, weight in weights.items():
        if name.endswith(".scale"):
            weight.fill_(1)
        else:
            weight.normal_(std=0.02)
