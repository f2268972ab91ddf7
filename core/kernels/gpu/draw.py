"""Draw tokens by a race. One program takes a row, and usually reads it twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.interface import NOT_FINITE, SCRAMBLERS, Draw

_NOT_FINITE, _FIELDS = tl.constexpr(NOT_FINITE), tl.constexpr(len(Draw._fields))
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (tl.constexpr(each) for each in SCRAMBLERS)
_WIDEST_BLOCK = 8192


@triton.jit
def _scrambled(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * _FIRST_MULTIPLIER
    words = (words ^ (words >> 15)) * _SECOND_MULTIPLIER
    return words ^ (words >> 15)


@triton.jit
def _log_times(tokens: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    words = _scrambled(_scrambled(tokens.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The shortest times decide the race, and 1 - uniform would round them away.
    return tl.log(tl.where(uniform < 2.0**-10, uniform + 0.5 * uniform * uniform, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["best_stride"])
def _draw(
    scores: tl.tensor,
    draws: tl.tensor,
    best: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    best_stride: int,
    vocabulary: int,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    own, how = scores + row * row_stride, draws + row * _FIELDS
    temperature, top_k = tl.load(how), tl.load(how + 1).to(tl.int32)
    top_p, min_p = tl.load(how + 2), tl.load(how + 3)
    first_key, second_key = tl.load(how + 4).to(tl.uint32), tl.load(how + 5).to(tl.uint32)
    coldness, luck = 1 / tl.where(temperature > 0, temperature, 1.0), tl.where(temperature > 0, 1.0, 0.0)
    kth = tl.load(best + row * best_stride + tl.maximum(top_k - 1, 0)).to(tl.float32)
    lowest = tl.where(top_k > 0, kth, -float("inf"))

    dropped, winner, racing = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32), tl.full((), 1, tl.int32)
    while racing > 0:
        peaks, paces = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32)
        leaders = lanes
        for start in range(0, vocabulary, BLOCK):
            tokens = start + lanes
            x = tl.load(own + tokens, tokens < vocabulary, -float("inf")).to(tl.float32)
            peaks = tl.maximum(peaks, tl.where(x == x, x, float("inf")))
            pace = x * coldness - luck * _log_times(tokens, first_key, second_key)
            faster = (x >= lowest) & (x > dropped) & (pace > paces)
            paces, leaders = tl.where(faster, pace, paces), tl.where(faster, tokens, leaders)
        peak = tl.max(peaks)
        winner = tl.min(tl.where(paces == tl.max(paces), leaders, vocabulary))
        dropped = tl.load(own + winner).to(tl.float32)

        total, ahead = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, tl.where((top_p < 1) & (dropped < peak), vocabulary, 0), BLOCK):
            x = tl.load(own + start + lanes, start + lanes < vocabulary, -float("inf")).to(tl.float32)
            weights = tl.exp((x - peak) * coldness)
            total += tl.where(x >= lowest, weights, 0.0)
            ahead += tl.where(x > dropped, weights, 0.0)
        filtered = (tl.sum(ahead) > top_p * tl.sum(total)) | (tl.exp((dropped - peak) * coldness) < min_p)
        finite = tl.abs(peak) < float("inf")
        # Each round's winner scores higher than the last, and the likeliest token is never dropped.
        racing = (filtered & finite & (dropped < peak) & (tl.max(paces) > -float("inf"))).to(tl.int32)
        winner = tl.where(finite, winner, _NOT_FINITE)
    tl.store(out + row, winner)


def draw(scores: Tensor, draws: Tensor, best: Tensor) -> Tensor:
    rows, vocabulary = scores.shape
    out = scores.new_empty(rows, dtype=torch.int32)
    block = min(_WIDEST_BLOCK, triton.next_power_of_2(vocabulary))
    _draw[(rows,)](
        scores, draws, best, out, scores.stride(0), best.stride(0), vocabulary, block, num_warps=max(1, block // 256)
    )
    return out
