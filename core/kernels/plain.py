"""The kernels in plain torch: the CPU path, the fallback without Triton, and the tests' oracle."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.families.description import Activation
from tplocal.core.kernels.codes import decode_heads, decode_rows, encode_heads
from tplocal.core.kernels.interface import Batch, Experts, KvCache, NormWeights, PackedExperts, PackedMatrix
from tplocal.core.plan.capacity import DECODED_WEIGHTS, GATHERED_KEYS, MASK_ROWS

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def packed_linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    out = _packed_rows(x, matrix, 0, len(matrix.codes))
    return out if bias is None else out.add_(bias)


def _packed_rows(x: Tensor, matrix: PackedMatrix, first: int, count: int) -> Tensor:
    out, step = x.new_empty(len(x), count), max(1, DECODED_WEIGHTS // matrix.inputs)
    for start in range(0, count, step):
        stop = min(start + step, count)
        out[:, start:stop] = functional.linear(x, decode_rows(matrix, first + start, first + stop).to(x.dtype))
    return out


def add_norm(residual: Tensor, update: Tensor | None, norm: NormWeights) -> Tensor:
    if update is not None:
        residual += update
    return _normalise(residual, norm)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gates, values = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gates).mul_(values)


def rotate_and_store(
    qkv: Tensor, batch: Batch, cache: KvCache, rope: Tensor | None, norms: tuple[NormWeights, NormWeights] | None
) -> Tensor:
    kv_heads = cache.keys.shape[1]
    queries, keys, values = qkv.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if norms:
        queries.copy_(_normalise(queries, norms[0]))
        keys.copy_(_normalise(keys, norms[1]))
    if rope is not None:
        cos, sin = rope.index_select(0, batch.positions)[:, None].chunk(2, dim=-1)
        low, high = qkv[:, :-kv_heads, : rope.shape[1]].chunk(2, dim=-1)
        rotated_low = low * cos - high * sin
        high.copy_(high * cos + low * sin)
        low.copy_(rotated_low)
    for stored, exponents, fresh in (
        (cache.keys, cache.key_exponents, keys),
        (cache.values, cache.value_exponents, values),
    ):
        if exponents is not None:
            fresh, fresh_exponents = encode_heads(fresh)
            exponents.index_copy_(0, batch.write_rows, fresh_exponents)
        stored.index_copy_(0, batch.write_rows, fresh)
    return queries


def _recalled(stored: Tensor, exponents: Tensor | None, history: Tensor, dtype: torch.dtype) -> Tensor:
    """[KV heads, 1, history, head size]. With KV heads as the batch, no head is ever copied."""
    heads = stored.index_select(0, history)
    if exponents is not None:
        heads = decode_heads(heads, exponents.index_select(0, history), dtype)
    return heads.transpose(0, 1)[:, None]


def attend(queries: Tensor, batch: Batch, cache: KvCache, window: int | None, slopes: Tensor | None) -> Tensor:
    attended = queries.new_empty(queries.shape)
    row = 0
    for piece, history in zip(batch.pieces, batch.history_rows, strict=True):
        for start in range(piece.start, len(history), MASK_ROWS):
            stop = min(start + MASK_ROWS, len(history))
            oldest = max(0, start + 1 - window) if window else 0
            rows = slice(row, row + stop - start)
            attended[rows] = _attend_block(queries[rows], cache, history[oldest:stop], window, slopes)
            row = rows.stop
    return attended


def _attend_block(
    queries: Tensor, cache: KvCache, history: Tensor, window: int | None, slopes: Tensor | None
) -> Tensor:
    """The queries belong to the last tokens of `history`."""
    count, heads, head_dim = queries.shape
    kv_heads = cache.keys.shape[1]
    if kv_heads > 1 and kv_heads * len(history) > GATHERED_KEYS:
        tensors = [tensor for tensor in (queries, *vars(cache).values()) if tensor is not None]
        groups = zip(*(tensor.chunk(kv_heads, dim=1) for tensor in tensors), strict=True)
        slopes_of = [None] * kv_heads if slopes is None else slopes.chunk(kv_heads)
        parts = [
            _attend_block(q, KvCache(*own), history, window, slopes_of[head]) for head, (q, *own) in enumerate(groups)
        ]
        return torch.cat(parts, dim=1)

    keys = _recalled(cache.keys, cache.key_exponents, history, queries.dtype)
    values = _recalled(cache.values, cache.value_exponents, history, queries.dtype)
    if count == 1 and slopes is None:
        grouped = queries.reshape(kv_heads, 1, -1, head_dim)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(queries.shape)

    visible = torch.ones(count, len(history), dtype=torch.bool, device=queries.device)
    visible.tril_(len(history) - count)
    if window:
        visible.triu_(len(history) - count - window + 1)
    mask = visible
    if slopes is not None:
        places = torch.arange(len(history), dtype=torch.float32, device=queries.device)
        closeness = (places - places[-count:, None]).masked_fill_(~visible, -torch.inf)
        mask = (slopes.view(kv_heads, -1, 1, 1) * closeness).to(queries.dtype)
    grouped = queries.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    shape = (-1, heads // kv_heads, -1, -1)
    attended = functional.scaled_dot_product_attention(grouped, keys.expand(shape), values.expand(shape), mask)
    return attended.permute(2, 0, 1, 3).reshape(queries.shape)


def _normalise(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.scale, norm.bias, norm.eps)
    return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype).mul_(norm.scale)


def route(logits: Tensor, count: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    weights, chosen = logits.float().softmax(dim=1).topk(count)
    return chosen.int(), weights / weights.sum(dim=1, keepdim=True) if renormalise else weights


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    def run(expert: int, rows: Tensor) -> Tensor:
        middle = activate(functional.linear(rows, experts.up[expert]), experts.activation, gated=True)
        return functional.linear(middle, experts.down[expert])

    return _mix(x, run, chosen, weights)


def mix_packed_experts(x: Tensor, experts: PackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
    ups, downs = len(experts.up.codes) // experts.count, len(experts.down.codes) // experts.count

    def run(expert: int, rows: Tensor) -> Tensor:
        middle = activate(_packed_rows(rows, experts.up, expert * ups, ups), experts.activation, gated=True)
        return _packed_rows(middle, experts.down, expert * downs, downs)

    return _mix(x, run, chosen, weights)


def _mix(x: Tensor, run: Callable[[int, Tensor], Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        mixed.index_add_(0, rows, run(expert, x[rows]) * weights[rows, places, None])
    return mixed.to(x.dtype)
