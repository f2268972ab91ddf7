"""Matrix products. One row is bound by memory, not arithmetic, and a plain streaming sum beats cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


@triton.jit
def _row_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    row_starts = weight + tl.minimum(rows, outputs - 1).to(tl.int64)[:, None] * inputs
    sums = tl.zeros((OUTPUT_BLOCK, INPUT_BLOCK), tl.float32)
    for start in range(0, inputs, INPUT_BLOCK):
        columns = start + tl.arange(0, INPUT_BLOCK)[None, :]
        inside = columns < inputs
        # Each weight is read once a step, so it should not push activations out of the L2 cache.
        tile = tl.load(row_starts + columns, inside, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * tl.load(x + columns, inside, 0.0).to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows, rows < outputs).to(tl.float32)
    tl.store(out + rows, result, rows < outputs)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[0] != 1:
        return functional.linear(x, weight, bias)
    outputs, inputs = weight.shape
    out = x.new_empty(1, outputs)
    input_block = min(2048, triton.next_power_of_2(inputs))
    output_block = min(16, 4096 // input_block)
    warps = 8 if input_block == 2048 else 4
    _row_product[(triton.cdiv(outputs, output_block),)](
        x, weight, bias, out, outputs, inputs, output_block, input_block, num_warps=warps
    )
    return out
