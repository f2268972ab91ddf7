"""Head norms, rotary positions and the cache write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.interface import Batch, KvCache, NormWeights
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
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One program takes one head of one token: a query head, a key head or a value head.

    Column i below HALF turns together with column i + HALF. Columns from 2 * HALF on do not turn.
    """
    row, head = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside, turns, low = columns < HEAD_DIM, columns < 2 * HALF, columns < HALF
    partners = tl.where(low, columns + HALF, columns - HALF)
    position = tl.load(positions + row)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * HEAD_DIM
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)

    if head < heads + kv_heads:
        partner = tl.load(source + partners, turns, 0.0).to(tl.float32)
        if query_scale is not None:
            scale = query_scale if head < heads else key_scale
            inverse_rms = tl.rsqrt(tl.sum(x * x) / HEAD_DIM + eps)
            x *= inverse_rms * tl.load(scale + columns, inside, 0.0).to(tl.float32)
            partner *= inverse_rms * tl.load(scale + partners, turns, 0.0).to(tl.float32)
        if rope is not None:
            angles = rope + position * 2 * HALF + tl.where(low, columns, partners)
            x = x * tl.load(angles, turns, 1.0) + tl.where(low, -partner, partner) * tl.load(angles + HALF, turns, 0.0)

    target = source
    if head >= heads:
        page = tl.load(page_table + tl.load(slots + row) * table_width + position // PAGE)
        cache_row = page.to(tl.int64) * PAGE + position % PAGE
        cache = keys if head < heads + kv_heads else values
        target = cache + (cache_row * kv_heads + (head - heads) % kv_heads) * HEAD_DIM
    # A query is overwritten in place, and other threads have just read this one's columns.
    tl.debug_barrier()
    tl.store(target + columns, x, inside)


def rotate_and_store(
    qkv: Tensor, batch: Batch, cache: KvCache, rope: Tensor | None, norms: tuple[NormWeights, NormWeights] | None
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
        0 if rope is None else rope.shape[1] // 2,
        triton.next_power_of_2(head_dim),
        PAGE_TOKENS,
        num_warps=1,
    )
    return qkv[:, :heads]
