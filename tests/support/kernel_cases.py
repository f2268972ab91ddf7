"""Inputs for the kernels, with scattered pages and NaN wherever nothing may be read."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tplocal.core.spec.cache import PAGE_TOKENS, Snapshot
from tplocal.core.spec.quant import TILE_ROWS
from tplocal.core.spec.rope import Rope
from tplocal.core.units import ceil_div
from tplocal.core.worker.kernels.codes import pack_codes, pack_zeros, quantize_kv
from tplocal.core.worker.kernels.interface import (
    QKV,
    DeltaNetWeights,
    KVCache,
    NormWeights,
    QKNorms,
    QuantMatrix,
    RecurrentState,
)
from tplocal.core.worker.kernels.metadata import AttentionMetadata, QuerySpan
from tplocal.core.worker.layers.positions import rotary_table

# A mixed batch of decode tokens and prefill chunks: each sequence's first position and query length.
MIXED_SPANS = ((0, 1), (15, 1), (16, 1), (300, 1), (0, 2), (45, 140))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}
# Triton's interpreter computes bfloat16 wrongly.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def normal(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def packed_case(code, rows, inputs, group, device, *, row_block=1, zeros=False, act_order=False):
    """A random quantised matrix, and its dequantised weights, worked out independently of the packing."""
    torch.manual_seed(rows + inputs)
    bits, groups = int(code[-1]), -(-inputs // group)
    codes = torch.randint(1 << bits, (rows, inputs), dtype=torch.uint8)
    codes[(codes & 127) == 127] = 0  # NaN in FP8
    spread = {"int4": 6, "int8": 100, "fp4": 3, "fp8": 100}[code] * inputs**0.5
    scales = ((torch.rand(groups, rows // row_block) + 0.5) / spread).bfloat16().half().float()
    offsets = torch.randint(1 << bits, (groups, rows), dtype=torch.uint8)
    tables, members = torch.arange(rows, dtype=torch.int32) * 2 // rows, (torch.arange(inputs) // group).repeat(2, 1)
    if act_order:
        members = torch.stack([each[torch.randperm(inputs)] for each in members])
    own = members[tables]
    numbers = codes.view(torch.float8_e4m3fn).float() if code == "fp8" else codes.float() - 2 ** (bits - 1)
    if zeros:
        numbers = codes.float() - offsets.T.gather(1, own)
    stored_scales = scales if code == "fp8" else scales.half() if code == "int8" else scales.bfloat16()
    if code == "fp4":
        exponents, mantissas = codes >> 1 & 3, (codes & 1) / 2
        numbers = torch.where(exponents > 0, (1 + mantissas) * 2.0**exponents / 2, mantissas) * (1 - 2.0 * (codes >> 3))
        scales, stored_scales = scales.log2().round().exp2(), (scales.log2().round() + 127).byte()

    def in_tiles(table):
        """[rows, ...] to [tiles, 16, ...]. The rows of the padding hold all ones, which is NaN in a scale."""
        padding = table.new_empty(-rows % TILE_ROWS, *table.shape[1:])
        padding.view(torch.uint8).fill_(255)
        return torch.cat((table, padding)).unflatten(0, (-1, TILE_ROWS))

    tensors = {
        "codes": in_tiles(pack_codes(codes, bits)).unflatten(1, (8, 2)).permute(0, 3, 2, 1, 4),
        "scales": in_tiles(stored_scales.T).mT if row_block == 1 else stored_scales.T[..., None],
    }
    tensors |= {"zeros": in_tiles(pack_zeros(offsets.T, bits)).mT} if zeros else {}
    tensors |= {"g_idx": members.int(), "tables": tables[::4]} if act_order else {}
    tensors = {name: each.contiguous().to(device) for name, each in tensors.items()}
    weights = numbers * scales.repeat_interleave(row_block, 1).T.gather(1, own)
    return QuantMatrix(code, rows, inputs, group, row_block, **tensors), weights.to(device)


def as_fp8(cache):
    keys, key_exponents = quantize_kv(cache.keys)
    values, value_exponents = quantize_kv(cache.values)
    return KVCache(keys, values, key_exponents, value_exponents)


def heads_of(qkv, cache, step=1):
    """With a step of 2, every other query is a gate."""
    queries, keys, values = qkv.tensor_split([-2 * cache.keys.shape[1], -cache.keys.shape[1]], dim=1)
    return QKV(queries[:, ::step], keys, values)


def _metadata(spans, device, block_table):
    """Spans of one length are a verify step. A third number asks for a snapshot after so many tokens."""
    torch.manual_seed(0)
    queries = [
        QuerySpan(slot, start, length, *(Snapshot(each, len(spans) + 1 + slot) for each in snapshot))
        for slot, (start, length, *snapshot) in enumerate(spans)
    ]
    num_draft_tokens = spans[0][1] - 1 if len({span[1] for span in spans}) == 1 else 0
    chunks = [query for query in queries if query.length > 1 + num_draft_tokens]
    num_decode_tokens = (len(spans) - len(chunks)) * (1 + num_draft_tokens)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    return AttentionMetadata(
        positions=ints([query.start + index for query in queries for index in range(query.length)]),
        slots=ints([query.slot for query in queries for _ in range(query.length)]),
        block_table=ints(block_table),
        num_decode_tokens=num_decode_tokens,
        num_draft_tokens=num_draft_tokens,
        cu_seqlens_q=ints(list(accumulate((chunk.length for chunk in chunks), initial=num_decode_tokens))),
        snapshots=ints([chunk.snapshot for chunk in chunks]),
        max_query_len=max((chunk.length for chunk in chunks), default=0),
    )


def _shuffled_pages(spans):
    counts = [ceil_div(start + length, PAGE_TOKENS) for start, length in spans]
    free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    return [[free.pop() if index < count else 0 for index in range(max(counts))] for count in counts]


def delta_case(key_heads, heads, key_dim, value_dim, dtype, device, spans):
    """Keys are nearly alike and decay is slow, which makes the updates depend most on each other."""
    metadata = _metadata(spans, device, [[len(spans) - slot] for slot in range(len(spans))])
    conv_dim = 2 * key_heads * key_dim + heads * value_dim
    rows = len(metadata.positions)
    qkvz = torch.randn(rows, conv_dim + heads * value_dim)
    qkvz[:, key_heads * key_dim : 2 * key_heads * key_dim] += 4
    num_states = 2 * len(spans) + 1
    states = torch.randn(num_states, heads * key_dim * value_dim + 4 * conv_dim).to(device)
    ssm_state, conv_state = states.tensor_split([-4 * conv_dim], dim=1)
    state = RecurrentState(ssm_state.unflatten(1, (heads, key_dim, -1)), conv_state.unflatten(1, (4, -1)))
    log = torch.full((rows, heads * (key_dim + value_dim + 1) + conv_dim), torch.nan, device=device)
    state = replace(state, log=log, pending=torch.zeros(len(spans), 4, dtype=torch.int32, device=device))
    for query, index in zip(metadata.queries, metadata.state_indices, strict=True):
        state.conv_state[index, query.start :] = torch.nan if not query.start else 0
        if not query.start:
            states[index] = torch.nan
    small = (
        each.to(device) for each in (torch.randn(conv_dim, 4) / 2, torch.randn(heads), torch.linspace(-8, 1, heads))
    )
    weights = DeltaNetWeights(*small, NormWeights((1 + torch.randn(value_dim) / 4).to(device, dtype), 1e-6))
    return qkvz.to(device, dtype), (torch.randn(rows, 2 * heads) + 1).to(device, dtype), metadata, state, weights


def side_by_side(layers):
    """Copies of those states, which are columns of one tensor as in a launch. So are their logs."""
    parts = [tensor.flatten(1) for layer in layers for tensor in (layer.ssm_state, layer.conv_state)]
    states = torch.cat(parts, dim=1).split([part.shape[1] for part in parts], dim=1)
    logs = torch.cat([layer.log for layer in layers], dim=1).split([layer.log.shape[1] for layer in layers], dim=1)
    pending = layers[0].pending.clone()
    return [
        RecurrentState(ssm_state.view_as(layer.ssm_state), conv_state.view_as(layer.conv_state), log, pending)
        for layer, ssm_state, conv_state, log in zip(layers, states[::2], states[1::2], logs, strict=True)
    ]


def one_token(metadata, row):
    """A plain decode step for that token of a verify step."""
    token = slice(row, row + 1)
    return replace(
        metadata,
        positions=metadata.positions[token].clone(),
        slots=metadata.slots[token].clone(),
        num_decode_tokens=1,
        num_draft_tokens=0,
    )


def attention_case(heads, kv_heads, head_dim, dtype, device, spans=MIXED_SPANS):
    metadata = _metadata(spans, device, _shuffled_pages(spans))
    context = max(map(sum, spans))

    def normal(*shape):
        return torch.randn(shape).to(device, dtype)

    cache = KVCache(
        *(
            normal((int(metadata.block_table.max()) + 1) * PAGE_TOKENS, kv_heads, head_dim).fill_(torch.nan)
            for _ in range(2)
        )
    )
    for query, rows in zip(metadata.queries, metadata.history_rows, strict=True):
        for tensor in (cache.keys, cache.values):
            tensor[rows[: query.start]] = normal(query.start, kv_heads, head_dim)
    norms = QKNorms(*(NormWeights(normal(head_dim) / 4, 1e-6, offset=1) for _ in range(2)), values=True)
    qkv = normal(len(metadata.positions), heads + 2 * kv_heads, head_dim)
    return qkv, metadata, cache, rotary_table(Rope(head_dim, 1e4), context, device), norms
