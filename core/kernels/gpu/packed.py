"""Products with packed matrices, which are decoded on their way into the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.families.packed_weight import CHUNK
from tplocal.core.kernels.gpu.card import await_inputs, launch_options, multiprocessors
from tplocal.core.kernels.gpu.decoding import decoded, group_numbers, groups_at, tile_arguments
from tplocal.core.kernels.gpu.packed_long import long_product
from tplocal.core.kernels.gpu.packed_row import row_product
from tplocal.core.kernels.gpu.pointwise import activate, add_up
from tplocal.core.kernels.gpu.routing import expert_tile, group_by_expert
from tplocal.core.kernels.interface import PackedExperts, PackedMatrix
from tplocal.core.plan.capacity import SPLIT_ROWS

# By a tile's tokens: its outputs, its warps, and the programs that keep one multiprocessor busy.
_TILES = {8: (64, 4, 8), 16: (64, 4, 4), 32: (64, 4, 4), 64: (128, 8, 2)}


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _joined(runs: tl.tuple) -> tl.tensor:
    if len(runs) == 4:
        tile = _beside(_beside(runs[0], runs[1]), _beside(runs[2], runs[3]))
    elif len(runs) == 2:
        tile = _beside(runs[0], runs[1])
    else:
        tile = runs[0]
    return tile


@triton.jit(do_not_specialize=["count", "splits"])
def _packed_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    weights: tl.tensor,
    count: int,
    splits: int,
    outputs: int,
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
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    JOINED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The tile is [outputs, tokens]: only the left operand of a tensor core can come from registers.

    Every product ends in a wait, so JOINED fields of a chunk go into one.
    """
    await_inputs(EARLY)
    fields: tl.constexpr = 16 // BITS
    width: tl.constexpr = 128 // fields
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    rows, inside, chunks = columns, columns < outputs, tl.cdiv(inputs, 128)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    present, last = tokens < count, chunks * (tl.program_id(2) + 1) // splits
    if order is not None:
        expert, first, stop = expert_tile(edges, tl.program_id(0), EXPERTS, TOKENS)
        present = first + tl.arange(0, TOKENS)[None, :] < stop
        tokens = tl.load(order + first + tl.arange(0, TOKENS)[None, :], present, 0)
        rows += expert * outputs
        last = tl.where(first < stop, last, 0)

    row_starts = codes + rows.to(tl.int64) * (chunks * width) + tl.arange(0, width)[None, :]
    depth = tl.arange(0, JOINED * width)[:, None]
    token_starts = x + tokens // PAIRS_PER_ROW * inputs + depth
    result = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for chunk in range(chunks * tl.program_id(2) // splits, last):
        words = tl.load(row_starts + chunk * width, inside, 0)
        runs: tl.tuple = ()
        for field in tl.static_range(fields):
            at = chunk * 128 + field * width
            if groups is not None or field * width % GROUP == 0:
                group = groups_at(groups, tables, rows, inside, at, inputs, width, GROUP, TABLE_ROWS)
                scale, zero = group_numbers(scales, zeros, all_rows, rows, group, inside, BITS, ROW_BLOCK, FOR_DOT=True)
            runs += (decoded(words, scale, zero, field, CODE, BITS, x.dtype.element_ty, PAIRED),)
            if len(runs) == JOINED:
                start = at - (JOINED - 1) * width
                values = tl.load(token_starts + start, present & (start + depth < inputs), 0.0)
                result = tl.dot(_joined(runs), values, result, input_precision="ieee")
                runs = ()

    if bias is not None:
        result += tl.load(bias + rows, inside, 0.0).to(tl.float32)
    if weights is not None:
        result *= tl.load(weights + tokens, present, 0.0)
    tl.store(out + (tl.program_id(2) * count + tokens).to(tl.int64) * outputs + columns, result, inside & present)


def _launch(
    grid: tuple[int, int], tile: int, x: Tensor, matrix: PackedMatrix, out: Tensor, **given: Tensor | int | None
) -> None:
    """`grid` counts the tiles of tokens and the splits."""
    outputs, warps, _ = _TILES[tile]
    usual = dict.fromkeys(("bias", "order", "edges", "weights")) | {"EXPERTS": 1, "PAIRS_PER_ROW": 1}
    # float32's tiles are twice the size. A scale for each input of a field would fill shared memory if it were
    # pipelined, and Triton 3.6 fails to compile that for scattered groups.
    fields = 16 // matrix.bits
    light = x.element_size() == 2 and matrix.groups is None and matrix.group >= CHUNK // fields
    _packed_product[(grid[0], triton.cdiv(out.shape[-1], outputs), grid[1])](
        *(x, out),
        **usual | given | tile_arguments(matrix, x),
        count=out.shape[-2],
        splits=grid[1],
        outputs=out.shape[-1],
        TOKENS=tile,
        OUTPUTS=outputs,
        JOINED=fields if light else 1,
        num_warps=warps,
        num_stages=3 if light else 1,
        **launch_options(x.device),
    )


def packed_linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    count, outputs = len(x), len(matrix.codes)
    if count == 1 and matrix.groups is None:
        return row_product(x, matrix, outputs, bias)
    if count > SPLIT_ROWS:
        return long_product(x, matrix, bias)
    tile = min(64, max(8, triton.next_power_of_2(count)))
    tiles, (tile_outputs, _, programs) = triton.cdiv(count, tile), _TILES[tile]
    # A few tokens make too few tiles to fill a card, so the inputs are split as well.
    wanted = programs * multiprocessors(x.device) // (tiles * triton.cdiv(outputs, tile_outputs))
    splits = max(1, min(wanted, matrix.inputs // 256))
    parts = x.new_empty(splits, count, outputs, dtype=torch.float32)
    _launch((tiles, splits), tile, x, matrix, parts)
    return add_up(parts.transpose(0, 1), x.dtype, bias)


def mix_packed_experts(x: Tensor, experts: PackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
    (rows, count), ups, hidden = chosen.shape, len(experts.up.codes) // experts.count, x.shape[1]
    if rows == 1 and experts.up.groups is None and experts.down.groups is None:
        middle = activate(row_product(x, experts.up, ups, experts.up_bias, chosen), experts.activation, gated=True)
        return add_up(row_product(middle, experts.down, hidden, experts.down_bias, chosen, weights)[None], x.dtype)

    order, edges, tile, tiles = group_by_expert(chosen, experts.count)
    routing: dict[str, Tensor | int] = {"order": order, "edges": edges, "EXPERTS": experts.count}
    middle = x.new_empty(rows * count, ups)
    _launch((tiles, 1), tile, x, experts.up, middle, **routing, bias=experts.up_bias, PAIRS_PER_ROW=count)
    middle, out = activate(middle, experts.activation, gated=True), x.new_empty(rows * count, hidden)
    _launch((tiles, 1), tile, middle, experts.down, out, **routing, bias=experts.down_bias, weights=weights)
    return add_up(out.view(rows, count, hidden), x.dtype)
