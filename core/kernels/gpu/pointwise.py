"""The small operations between products, each fused into one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.families.description import Activation
from tplocal.core.kernels.interface import RmsNorm

_GATE_BLOCK = 1024


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: int,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0) * width + columns
    stored = tl.load(residual + offsets, inside, 0.0)
    scales = tl.load(scale + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        stored = (stored.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(stored.dtype)
        tl.store(residual + offsets, stored, inside)
    x = stored.to(tl.float32)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * scales, inside)


def add_norm(residual: Tensor, update: Tensor | None, norm: RmsNorm) -> Tensor:
    rows, width = residual.shape
    out = residual.new_empty(rows, width)
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 256))
    _add_norm[(rows,)](residual, update, norm.scale, out, width, norm.eps, block, num_warps=warps)
    return out


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, width: int, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = tl.load(x + row * 2 * width + columns, inside).to(tl.float32)
    values = tl.load(x + (row * 2 + 1) * width + columns, inside).to(tl.float32)
    if ACTIVATION == "silu":
        gates *= tl.sigmoid(gates)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z); the constant is 2 * sqrt(2 / pi).
        gates *= tl.sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates))
    else:
        gates = tl.where(gates < 0, 0.0, gates)
    tl.store(out + row * width + columns, gates * values, inside)


def gate(x: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _gate[(rows, triton.cdiv(width, _GATE_BLOCK))](x, out, width, activation, _GATE_BLOCK)
    return out
