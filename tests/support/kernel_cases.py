"""Inputs for the kernels, with scattered pages and NaN wherever nothing may be read."""

import random

import torch

from tplocal.core.engine.batching import BatchBuilder, Uploader
from tplocal.core.families.rope import Rope
from tplocal.core.kernels.interface import KvCache, NormWeights
from tplocal.core.layers.positions import rotary_table
from tplocal.core.messages import Piece
from tplocal.core.plan.capacity import Capacity
from tplocal.core.scheduling.pages import PAGE_TOKENS

# The start and the length of each piece.
PIECES = ((0, 1), (15, 1), (16, 1), (300, 1), (0, 2), (45, 140))


def attention_case(heads, kv_heads, head_dim, dtype, device, spans=PIECES):
    torch.manual_seed(0)
    device = torch.device(device)
    context = max(start + length for start, length in spans)
    page_counts = [(start + length - 1) // PAGE_TOKENS + 1 for start, length in spans]
    free = random.Random(0).sample(range(1, sum(page_counts) + 1), sum(page_counts))
    pieces = [
        Piece(slot, start, [0] * length, True, 0, [free.pop() for _ in range(page_counts[slot])])
        for slot, (start, length) in enumerate(spans)
    ]
    capacity = Capacity(context=context, pages=sum(page_counts) + 1, max_batch=len(spans), chunk_tokens=context)
    builder = BatchBuilder(capacity, Uploader(device, pinned_memory=False))
    builder.add_pages(pieces)
    batch = builder.batch(pieces, builder.columns(pieces))

    def normal(*shape):
        return torch.randn(shape).to(device, dtype)

    cache = KvCache(*(normal(capacity.pages * PAGE_TOKENS, kv_heads, head_dim).fill_(torch.nan) for _ in range(2)))
    for piece, rows in zip(pieces, batch.history_rows, strict=True):
        for tensor in (cache.keys, cache.values):
            tensor[rows[: piece.start]] = normal(piece.start, kv_heads, head_dim)
    norms = NormWeights(1 + normal(head_dim) / 4, 1e-6), NormWeights(1 + normal(head_dim) / 4, 1e-6)
    qkv = normal(len(batch.tokens), heads + 2 * kv_heads, head_dim)
    return qkv, batch, cache, rotary_table(Rope(head_dim, 1e4), context, device), norms
