"""A long prompt times a packed matrix: a block of rows is decoded once, and cuBLAS multiplies by it.

Decoding inside the product would repeat the work for every tile of tokens, and stall the tensor cores meanwhile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.gpu.decoding import decoded, group_numbers, groups_at, tile_arguments
from tplocal.core.kernels.interface import PackedMatrix
from tplocal.core.plan.capacity import DECODED_BLOCK_BYTES
from tplocal.core.units import ceil_div, round_up

_TILE_ROWS = 64
# cuBLAS's widest tile.
_BLOCK_UNIT = 256


@triton.jit(do_not_specialize=["first_tile"])
def _decode_block(
    out: tl.tensor,
    first_tile: int,
    groups: tl.tensor,
    tables: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    all_rows: int,
    inputs: int,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    fields: tl.constexpr = 16 // BITS
    width: tl.constexpr = 128 // fields
    chunk, run = tl.program_id(0), tl.arange(0, width)[None, :]
    own_rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = first_tile * ROWS + own_rows
    inside = rows < all_rows
    words = tl.load(codes + (rows.to(tl.int64) * tl.cdiv(inputs, 128) + chunk) * width + run, inside, 0)
    for field in tl.static_range(fields):
        at = chunk * 128 + field * width
        if groups is not None or field * width % GROUP == 0:
            group = groups_at(groups, tables, rows, inside, at, inputs, width, GROUP, TABLE_ROWS)
            scale, zero = group_numbers(scales, zeros, all_rows, rows, group, inside, BITS, ROW_BLOCK, FOR_DOT=False)
        tile = decoded(words, scale, zero, field, CODE, BITS, out.dtype.element_ty, PAIRED)
        tl.store(out + own_rows * inputs + at + run, tile, inside & (at + run < inputs))


def long_product(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    outputs, inputs = len(matrix.codes), matrix.inputs
    most = max(1, DECODED_BLOCK_BYTES // (inputs * x.element_size() * _BLOCK_UNIT)) * _BLOCK_UNIT
    step = round_up(ceil_div(outputs, ceil_div(outputs, most)), _BLOCK_UNIT)
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(min(step, outputs), inputs)
    for start in range(0, outputs, step):
        block, columns = scratch[: outputs - start], slice(start, start + step)
        _decode_block[(ceil_div(inputs, 128), ceil_div(len(block), _TILE_ROWS))](
            block, start // _TILE_ROWS, **tile_arguments(matrix, x), ROWS=_TILE_ROWS
        )
        torch.mm(x, block.T, out=out[:, columns])
    return out if bias is None else out.add_(bias)
