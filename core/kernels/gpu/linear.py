"""Matrix products. One row is bound by memory, not arithmetic, and a plain streaming sum beats cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tplocal.core.families.description import Activation
from tplocal.core.kernels.gpu.card import await_inputs, launch_options
from tplocal.core.kernels.gpu.pointwise import activate, gated_by


@triton.jit
def _row_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    ACTIVATION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With an activation, an output has two rows: its gate's, and `outputs` further on, its value's."""
    places = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    if ACTIVATION is None:
        rows = tl.minimum(places, outputs - 1)
    else:
        rows = tl.minimum(places // 2, outputs - 1) + places % 2 * outputs
    row_starts, columns = weight + rows.to(tl.int64)[:, None] * inputs, tl.arange(0, INPUT_BLOCK)[None, :]
    # Each weight is read once a step, so it should not push activations out of the L2 cache.
    tile = tl.load(row_starts + columns, columns < inputs, 0.0, eviction_policy="evict_first")
    await_inputs(EARLY)
    sums = tile.to(tl.float32) * tl.load(x + columns, columns < inputs, 0.0).to(tl.float32)
    for start in range(INPUT_BLOCK, inputs, INPUT_BLOCK):
        inside = start + columns < inputs
        tile = tl.load(row_starts + start + columns, inside, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if ACTIVATION is None:
        tl.store(out + places, result, places < outputs)
    else:
        gates, values = tl.split(tl.reshape(result, (ROW_BLOCK // 2, 2)))
        pairs = tl.program_id(0) * (ROW_BLOCK // 2) + tl.arange(0, ROW_BLOCK // 2)
        tl.store(out + pairs, gated_by(gates, values, ACTIVATION), pairs < outputs)


def _one_row(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    rows, inputs = weight.shape
    out = x.new_empty(1, rows // 2 if activation else rows)
    input_block = min(2048, triton.next_power_of_2(inputs))
    row_block = min(16, 4096 // input_block)
    _row_product[(triton.cdiv(rows, row_block),)](
        *(x, weight, bias, out, out.shape[1], inputs, activation, row_block, input_block),
        num_warps=8 if input_block == 2048 else 4,
        **launch_options(x.device),
    )
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _one_row(x, weight, bias, None) if len(x) == 1 else functional.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    if len(x) == 1:
        return _one_row(x, weight, bias, activation)
    return activate(functional.linear(x, weight, bias), activation, gated=True)
