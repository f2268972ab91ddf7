"""Matrix products, dense or packed, alone or as a mixture of experts."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.families.description import Activation
from tplocal.core.kernels.codes import decode_rows
from tplocal.core.kernels.interface import Experts, PackedExperts, PackedMatrix
from tplocal.core.kernels.plain.pointwise import activate
from tplocal.core.plan.capacity import DECODED_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    return activate(linear(x, weight, bias), activation, gated=True)


def packed_linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    return _packed_rows(x, matrix, bias, 0, len(matrix.codes))


def _packed_rows(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, first: int, count: int) -> Tensor:
    out, step = x.new_empty(len(x), count), max(1, DECODED_WEIGHTS // matrix.inputs)
    for start in range(0, count, step):
        stop = min(start + step, count)
        out[:, start:stop] = functional.linear(x, decode_rows(matrix, first + start, first + stop).to(x.dtype))
    return out if bias is None else out.add_(bias[first : first + count])


def route(logits: Tensor, count: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    weights, chosen = logits.float().softmax(dim=1).topk(count)
    return chosen.int(), weights / weights.sum(dim=1, keepdim=True) if renormalise else weights


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    def product(rows: Tensor, matrices: Tensor, bias: Tensor | None, expert: int) -> Tensor:
        return linear(rows, matrices[expert], None if bias is None else bias.view(len(matrices), -1)[expert])

    def run(expert: int, rows: Tensor) -> Tensor:
        middle = activate(product(rows, experts.up, experts.up_bias, expert), experts.activation, gated=True)
        return product(middle, experts.down, experts.down_bias, expert)

    return _mix(x, run, chosen, weights)


def mix_packed_experts(x: Tensor, experts: PackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
    ups, downs = len(experts.up.codes) // experts.count, len(experts.down.codes) // experts.count

    def run(expert: int, rows: Tensor) -> Tensor:
        both = _packed_rows(rows, experts.up, experts.up_bias, expert * ups, ups)
        middle = activate(both, experts.activation, gated=True)
        return _packed_rows(middle, experts.down, experts.down_bias, expert * downs, downs)

    return _mix(x, run, chosen, weights)


def _mix(x: Tensor, run: Callable[[int, Tensor], Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        mixed.index_add_(0, rows, run(expert, x[rows]) * weights[rows, places, None])
    return mixed.to(x.dtype)
