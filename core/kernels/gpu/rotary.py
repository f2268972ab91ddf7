"""Head norms, rotary positions and the cache write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.interface import Batch, KvCache, RmsNorm
from tplocal.core.scheduling.pages import PAGE_TOKENS


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rope: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_width: int,
    heads: int,
    kv_heads: int,
    eps: float,
    HEAD_DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One program takes one head of one token: a query head, a key head or a value head."""
    row, head = tl.program_id(0), tl.program_id(1)
    half: tl.constexpr = HEAD_DIM // 2
    columns = tl.arange(0, HALF_BLOCK)
    inside = columns < half
    position = tl.load(positions + row)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * HEAD_DIM + columns
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + half, inside, 0.0).to(tl.float32)

    if head < heads + kv_heads:
        if query_scale is not None:
            scale = query_scale if head < heads else key_scale
            inverse_rms = tl.rsqrt(tl.sum(low * low + high * high) / HEAD_DIM + eps)
            low *= inverse_rms * tl.load(scale + columns, inside, 0.0).to(tl.float32)
            high *= inverse_rms * tl.load(scale + half + columns, inside, 0.0).to(tl.float32)
        cos = tl.load(rope + position * HEAD_DIM + columns, inside)
        sin = tl.load(rope + position * HEAD_DIM + half + columns, inside)
        low, high = low * cos - high * sin, high * cos + low * sin

    target = source
    if head >= heads:
        page = tl.load(page_table + tl.load(slots + row) * table_width + position // PAGE)
        cache_row = page.to(tl.int64) * PAGE + position % PAGE
        cache = keys if head < heads + kv_heads else values
        target = cache + (cache_row * kv_heads + (head - heads) % kv_heads) * HEAD_DIM + columns
    tl.store(target, low, inside)
    tl.store(target + half, high, inside)


def rotate_and_store(
    qkv: Tensor, batch: Batch, cache: KvCache, rope: Tensor, norms: tuple[RmsNorm, RmsNorm] | None
) -> Tensor:
    rows, all_heads, head_dim = qkv.shape
    kv_heads = cache.keys.shape[1]
    heads = all_heads - 2 * kv_heads
    _rotate_and_store[(rows, all_heads)](
        qkv,
        cache.keys,
        cache.values,
        rope,
        norms[0].scale if norms else None,
        norms[1].scale if norms else None,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
        heads,
        kv_heads,
        norms[0].eps if norms else 0.0,
        head_dim,
        triton.next_power_of_2(head_dim // 2),
        PAGE_TOKENS,
        num_warps=1,
    )
    return qkv[:, :heads]
