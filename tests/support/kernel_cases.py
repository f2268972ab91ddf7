"""Inputs for the kernels, with scattered pages and NaN wherever nothing may be read."""

import random

import torch

from tplocal.core.engine.batching import BatchBuilder, Uploader
from tplocal.core.families.rope import Rope
from tplocal.core.kernels.codes import encode_heads, pack_codes, pack_zeros
from tplocal.core.kernels.interface import KvCache, NormWeights, PackedMatrix
from tplocal.core.layers.positions import rotary_table
from tplocal.core.messages import Piece
from tplocal.core.plan.capacity import Capacity
from tplocal.core.scheduling.pages import PAGE_TOKENS

# The start and the length of each piece.
PIECES = ((0, 1), (15, 1), (16, 1), (300, 1), (0, 2), (45, 140))


def packed_case(code, rows, inputs, group, device, *, row_block=1, zeros=False, scattered=False):
    """A random packed matrix, and its weights as worked out before the packing."""
    torch.manual_seed(rows + inputs)
    bits, groups = 4 if code == "int4" else 8, -(-inputs // group)
    codes = torch.randint(1 << bits, (rows, inputs), dtype=torch.uint8)
    codes[(codes & 127) == 127] = 0  # NaN in FP8
    spread = {"int4": 6, "int8": 100, "fp8": 100}[code] * inputs**0.5
    scales = ((torch.rand(groups, rows // row_block) + 0.5) / spread).bfloat16().float()
    offsets = torch.randint(1 << bits, (groups, rows), dtype=torch.uint8)
    tables, members = torch.arange(rows, dtype=torch.int32) * 2 // rows, (torch.arange(inputs) // group).repeat(2, 1)
    if scattered:
        members = torch.stack([each[torch.randperm(inputs)] for each in members])
    own = members[tables]
    numbers = codes.view(torch.float8_e4m3fn).float() if code == "fp8" else codes.float() - 2 ** (bits - 1)
    if zeros:
        numbers = codes.float() - offsets.T.gather(1, own)
    tensors = {"codes": pack_codes(codes, bits), "scales": scales if code == "fp8" else scales.bfloat16()}
    tensors |= {"zeros": pack_zeros(offsets, bits)} if zeros else {}
    tensors |= {"groups": members.int(), "tables": tables[::4].contiguous()} if scattered else {}
    matrix = PackedMatrix(code, inputs, group, row_block, **{name: each.to(device) for name, each in tensors.items()})
    return matrix, (numbers * scales.repeat_interleave(row_block, 1).T.gather(1, own)).to(device)


def as_fp8(cache):
    (keys, key_exponents), (values, value_exponents) = (encode_heads(each) for each in (cache.keys, cache.values))
    return KvCache(keys, values, key_exponents, value_exponents)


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
