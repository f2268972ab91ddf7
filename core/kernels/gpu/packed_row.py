"""One row times a packed matrix. It is bound by memory only if a weight costs about two instructions.

So a code is never converted: masked in place, it is read as a tiny float32, and the input is scaled up to match.
"""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.gpu.card import await_inputs, launch_options
from tplocal.core.kernels.gpu.decoding import FP4_BITS, FP8_BITS, group_numbers, matrix_arguments
from tplocal.core.kernels.interface import PackedMatrix

_INPUT_LIFT = tl.constexpr(90)  # as a power of two; it leaves room for inputs up to 2 ** 37
_ROWS, _INPUTS_AT_ONCE, _WARP = 8, 2048, 32


@triton.jit
def _weighted(
    words: tl.tensor, values: tl.tensor, PLACE: tl.constexpr, CODE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The values times the codes that start at that bit."""
    if CODE == "fp8":
        return (words << 24 - PLACE >> 4 & FP8_BITS).to(tl.float32, bitcast=True) * (values * 2.0**_INPUT_LIFT)
    elif CODE == "fp4":  # noqa: RET505 (Triton compiles what follows a return)
        return (words << 28 - PLACE >> 6 & FP4_BITS).to(tl.float32, bitcast=True) * (values * 2.0**_INPUT_LIFT)
    else:
        # A float32 grows evenly with its lowest 24 bits.
        shift: tl.constexpr = 8 if PLACE >= 24 else 0
        tiny = (words >> shift & (1 << BITS) - 1 << PLACE - shift).to(tl.float32, bitcast=True)
        return tiny * (values * 2.0 ** (_INPUT_LIFT - PLACE + shift))


@triton.jit
def _code_words(row_starts: tl.tensor, lanes: tl.tensor, present: tl.tensor, row_pairs: int) -> tl.tensor:
    return tl.load(row_starts + lanes * 4, present & (lanes * 4 < row_pairs), 0, eviction_policy="evict_first")


@triton.jit
def _packed_row_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    outputs: int,
    x_stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    all_rows: int,
    inputs: int,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Tiles are [lanes, rows, 4 pairs of words], so a thread has 16 bytes of every row and loads its inputs once."""
    fields: tl.constexpr = 16 // BITS
    width: tl.constexpr = 128 // fields
    together: tl.constexpr = max(1, min(fields, GROUP // width))  # the fields that share a scale
    lowered: tl.constexpr = 120 if CODE == "fp8" else 126 if CODE == "fp4" else 149

    pair = tl.program_id(1)
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None]
    rows, present = columns, columns < outputs
    if chosen is not None:
        await_inputs(EARLY)
        rows += tl.load(chosen + pair) * outputs
    row_pairs = tl.cdiv(inputs, 128) * (width // 2)
    row_starts = codes.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64) * row_pairs + tl.arange(0, 4)[None, None, :]
    own_inputs = x + pair * x_stride + tl.arange(0, 8)[None, None, :]
    sums = tl.zeros((LANES, ROWS, 1), tl.float32)
    first_lanes = tl.arange(0, LANES)[:, None, None]
    words = _code_words(row_starts, first_lanes, present, row_pairs)
    if chosen is None:
        await_inputs(EARLY)
    for start in range(0, row_pairs // 4, LANES):
        lanes = start + first_lanes
        if BITS == 4:  # twice the arithmetic for a byte: enough to hide a load behind
            following = _code_words(row_starts, lanes + LANES, present, row_pairs)
        firsts = lanes // (width // 8) * 128 + lanes % (width // 8) * 8
        for run in tl.static_range(fields // together):
            first = firsts + run * together * width
            scale, zero = group_numbers(
                scales,
                zeros,
                all_rows,
                rows,
                first // GROUP,
                present & (first < inputs),
                BITS,
                ROW_BLOCK,
                FOR_DOT=False,
            )
            products, plain_sum = tl.zeros((LANES, ROWS, 4), tl.float32), tl.zeros((LANES, 1, 4), tl.float32)
            for field in tl.static_range(run * together, (run + 1) * together):
                at = firsts + field * width
                even, odd = tl.split(tl.load(own_inputs + at, at < inputs, 0.0).to(tl.float32).reshape(LANES, 1, 4, 2))
                plain_sum += even + odd
                products += _weighted(words, even, BITS * field, CODE, BITS)
                products += _weighted(words, odd, BITS * field + 16, CODE, BITS)
            part = tl.sum(products, 2, keep_dims=True) * 2.0 ** (lowered - _INPUT_LIFT)
            if lowered == 149:  # integers
                part -= zero * tl.sum(plain_sum, 2, keep_dims=True)
            sums += part * scale
        words = following if BITS == 4 else _code_words(row_starts, lanes + LANES, present, row_pairs)
    result = tl.sum(sums, 0, keep_dims=True)
    if bias is not None:
        result += tl.load(bias + rows, present).to(tl.float32)
    if weights is not None:
        result *= tl.load(weights + pair)
    tl.store(out + pair * outputs + columns, result, present)


def _lanes(matrix: PackedMatrix) -> int:
    """The threads along a row. Those beyond its end cost as much as the others, so at most a seventh may be."""
    needed = matrix.codes.shape[1] // 8
    lanes: int = min(_INPUTS_AT_ONCE * matrix.bits // 128, triton.next_power_of_2(needed))
    while lanes > _WARP and -needed % lanes > needed // 6:
        lanes //= 2
    return lanes


def row_product(
    x: Tensor,
    matrix: PackedMatrix,
    outputs: int,
    bias: Tensor | None = None,
    chosen: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """With `chosen`, a row of the result for each of those experts, from its own row of `x` or from the only one."""
    pairs = 1 if chosen is None else chosen.numel()
    out = x.new_empty(pairs, outputs)
    lanes = _lanes(matrix)
    rows = _ROWS * max(1, _WARP // lanes)
    _packed_row_product[(triton.cdiv(outputs, rows), pairs)](
        *(x, out, bias, chosen, weights, outputs, x.stride(0) if len(x) > 1 else 0),
        **matrix_arguments(matrix),
        ROWS=rows,
        LANES=lanes,
        num_warps=max(1, lanes // _WARP),
        **launch_options(x.device),
    )
    return out
