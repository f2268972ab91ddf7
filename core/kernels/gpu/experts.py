"""Mixtures of experts. The routing never leaves the card, and only the chosen experts are read.

One token streams through its experts' rows. Several tokens are grouped by expert, so that each chosen
expert is read once for a whole tile of them. A pair is one token with one of its experts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.gpu.pointwise import gated_by
from tplocal.core.kernels.interface import Experts


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))
    # By their bits, which have an order even for NaN: the choice must stay a valid index. The weights carry NaN on.
    remaining = tl.where(experts < EXPERTS, odds.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    places = tl.full((BLOCK,), COUNT, tl.int32)
    for place in tl.static_range(COUNT):
        best = experts == tl.argmax(remaining, 0)
        places = tl.where(best, place, places)
        remaining = tl.where(best, -1, remaining)
    taken = places < COUNT
    total = tl.sum(tl.where(taken, odds, 0.0) if RENORMALISE else odds)
    tl.store(chosen + row * COUNT + places, experts, taken)
    tl.store(weights + row * COUNT + places, odds / total, taken)


def route(logits: Tensor, count: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty((rows, count), dtype=torch.int32)
    weights = logits.new_empty((rows, count), dtype=torch.float32)
    _route[(rows,)](logits, chosen, weights, experts, count, renormalise, triton.next_power_of_2(experts), num_warps=1)
    return chosen, weights


@triton.jit
def _stream_up(
    x: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    channels: int,
    hidden: int,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel, pair = tl.program_id(0), tl.program_id(1)
    row = tl.load(chosen + pair).to(tl.int64) * 2 * channels + channel
    gate_row = up + row * hidden
    gates, values = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, hidden, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < hidden
        inputs = tl.load(x + columns, inside, 0.0).to(tl.float32)
        gates += inputs * tl.load(gate_row + columns, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        value_row = gate_row + channels * hidden
        values += inputs * tl.load(value_row + columns, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    gate, value = tl.sum(gates), tl.sum(values)
    if bias is not None:
        gate += tl.load(bias + row).to(tl.float32)
        value += tl.load(bias + row + channels).to(tl.float32)
    tl.store(out + pair * channels + channel, gated_by(gate, value, ACTIVATION))


@triton.jit
def _stream_down(
    x: tl.tensor,
    down: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    channels: int,
    hidden: int,
    COUNT: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One output, summed over all of the token's experts."""
    pairs = tl.arange(0, PAIR_BLOCK)[:, None]
    rows = tl.load(chosen + pairs, pairs < COUNT, 0).to(tl.int64) * hidden + tl.program_id(0)
    sums = tl.zeros((PAIR_BLOCK, BLOCK), tl.float32)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32) / BLOCK
    for start in range(0, channels, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (pairs < COUNT) & (columns < channels)
        tile = tl.load(down + rows * channels + columns, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        sums += tile * tl.load(x + pairs * channels + columns, inside, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.sum(sums * tl.load(weights + pairs, pairs < COUNT, 0.0)))


def group_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, int, int]:
    """The pairs in the order of their experts, each expert's edges in that, a tile's height, and the most tiles."""
    ordered, order = chosen.flatten().sort()
    numbers = torch.arange(experts + 1, dtype=torch.int32, device=chosen.device)
    # Two tile heights only: the warm-up runs the smallest and the largest step, and so compiles both.
    height = 64 if len(order) >= 24 * experts else 16
    tiles = len(order) // height + min(experts, len(order))
    return order, torch.searchsorted(ordered, numbers, out_int32=True), height, tiles


@triton.jit
def expert_tile(edges: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr) -> Any:
    """A tile's expert, its first place in the order, and that expert's end.

    The grid is sized for the worst routing, so its last tiles may have no pairs, and start at or past the end.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(edges + experts + 1, experts < EXPERTS, 0) - tl.load(edges + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, HEIGHT)
    earlier = (tl.cumsum(tiles, 0) <= tile) & (experts < EXPERTS - 1)
    expert = tl.sum(earlier.to(tl.int32))
    first = tl.load(edges + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * HEIGHT
    return expert, first, tl.load(edges + expert + 1)


@triton.jit
def _grouped_product(
    x: tl.tensor,
    matrices: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    ACTIVATION: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    """Expert e has the pairs order[edges[e]:edges[e + 1]]. Without `weights`, this is the gated product."""
    expert, first, stop = expert_tile(edges, tl.program_id(1), EXPERTS, PAIR_BLOCK)
    if first < stop:
        places = first + tl.arange(0, PAIR_BLOCK)[:, None]
        present = places < stop
        pairs = tl.load(order + places, present, 0)
        columns = tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)[None, :]
        halves: tl.constexpr = 2 if weights is None else 1
        matrix = matrices + (expert.to(tl.int64) * halves * outputs + columns) * inputs
        result = tl.zeros((PAIR_BLOCK, OUTPUT_BLOCK), tl.float32)
        values = tl.zeros((PAIR_BLOCK, OUTPUT_BLOCK), tl.float32)
        for start in range(0, inputs, INPUT_BLOCK):
            steps = start + tl.arange(0, INPUT_BLOCK)
            rows = tl.load(
                x + pairs // PAIRS_PER_ROW * inputs + steps[None, :], present & (steps < inputs)[None, :], 0.0
            )
            inside = (steps < inputs)[:, None] & (columns < outputs)
            result = tl.dot(rows, tl.load(matrix + steps[:, None], inside, 0.0), result, input_precision="ieee")
            if weights is None:
                second_half = tl.load(matrix + outputs * inputs + steps[:, None], inside, 0.0)
                values = tl.dot(rows, second_half, values, input_precision="ieee")
        if bias is not None:
            biases = bias + expert * halves * outputs + columns
            result += tl.load(biases, columns < outputs, 0.0).to(tl.float32)
            if weights is None:
                values += tl.load(biases + outputs, columns < outputs, 0.0).to(tl.float32)
        if weights is None:
            result = gated_by(result, values, ACTIVATION)
        else:
            result *= tl.load(weights + pairs, present, 0.0)
        tl.store(out + pairs * outputs + columns, result, present & (columns < outputs))


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    (rows, count), (total, hidden, channels) = chosen.shape, experts.down.shape
    middle = x.new_empty(rows * count, channels)
    if rows == 1:
        out, pair_block = x.new_empty(1, hidden), triton.next_power_of_2(count)
        up_block, down_block = (
            min(2048, triton.next_power_of_2(hidden)),
            min(2048 // pair_block, triton.next_power_of_2(channels)),
        )
        _stream_up[(channels, count)](
            x, experts.up, experts.up_bias, chosen, middle, channels, hidden, experts.activation, up_block
        )
        _stream_down[(hidden,)](
            middle,
            experts.down,
            experts.down_bias,
            chosen,
            weights,
            out,
            channels,
            hidden,
            count,
            pair_block,
            down_block,
        )
        return out

    order, edges, pair_block, tiles = group_by_expert(chosen, total)
    out = x.new_empty(rows * count, hidden)
    for source, matrices, bias, scales, target, pairs_per_row, output_block in (
        (x, experts.up, experts.up_bias, None, middle, count, 64),
        (middle, experts.down, experts.down_bias, weights, out, 1, 128),
    ):
        _grouped_product[(triton.cdiv(target.shape[1], output_block), tiles)](
            *(source, matrices, bias, order, edges, scales, target, target.shape[1], source.shape[1]),
            *(experts.activation, pairs_per_row, total),
            *(pair_block, output_block, 128 // x.element_size()),
            num_stages=3,
        )
    return out.view(rows, count, hidden).sum(dim=1)
