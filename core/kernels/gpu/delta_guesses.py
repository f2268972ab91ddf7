"""DeltaNet for one token and the guesses after it. The token updates its sequence's state, and each guess a spare one.

The convolution has a launch of its own: beside a head's matrix and a loop over rows, it overflows the registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tplocal.core.kernels.gpu.delta_heads import (
    gated_norm,
    head_warps,
    named_by,
    recur,
    state_start,
    strength_and_decay,
)
from tplocal.core.kernels.interface import Batch

_CHANNEL_BLOCK = 512


@triton.jit
def _state_after(row: tl.tensor, own: tl.tensor, first_guessed_state: int, state_stride: int) -> tl.tensor:
    return tl.where(row > 0, tl.cast(first_guessed_state + row - 1, tl.int64) * state_stride, own)


@triton.jit(do_not_specialize=["first_guessed_state"])
def _convolve_guesses(
    qkvz: tl.tensor,
    mixed: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_states: tl.tensor,
    recent: tl.tensor,
    state_stride: int,
    filters: tl.tensor,
    first_guessed_state: int,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """Rows are independent: the one place of the sequence's own ring that changes is the one that nobody reads."""
    row, channels = tl.program_id(1), tl.program_id(0) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    position, own = tl.load(positions + row), state_start(slots, slot_states, row, state_stride)
    target, inside = _state_after(row, own, first_guessed_state, state_stride), channels < CHANNELS
    total = tl.zeros((CHANNEL_BLOCK,), tl.float32)
    for age in tl.static_range(TAPS):
        places = (position + TAPS - age) % TAPS * CHANNELS + channels
        if row >= age:
            x = tl.load(qkvz + (row - age) * (CHANNELS + HEADS * VALUE_DIM) + channels, inside, 0.0).to(tl.float32)
        else:
            x = tl.load(recent + own + places, inside, 0.0)
        if row > 0 or age == 0:
            tl.store(recent + target + places, x, inside)
        total += tl.where(position >= age, x, 0.0) * tl.load(filters + channels * TAPS + TAPS - 1 - age, inside, 0.0)
    tl.store(mixed + row * CHANNELS + channels, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["first_guessed_state", "rows"])
def _recur_guesses(
    qkvz: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_states: tl.tensor,
    matrices: tl.tensor,
    state_stride: int,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    norm_scale: tl.tensor,
    eps: float,
    first_guessed_state: int,
    rows: int,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0), tl.arange(0, BLOCK)
    in_key, in_value, own = dims < KEY_DIM, dims < VALUE_DIM, state_start(slots, slot_states, 0, state_stride)
    cells, inside = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + dims[None, :], in_key[:, None] & in_value[None, :]
    matrix = tl.where(tl.load(positions) > 0, tl.load(matrices + own + cells, inside, 0.0), 0.0)
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + dims
    scales = tl.load(norm_scale + dims, in_value, 0.0)
    for row in range(rows):
        inputs = mixed + row * CHANNELS
        query = tl.load(inputs + queries, in_key, 0.0)
        key = tl.load(inputs + KEY_HEADS * KEY_DIM + queries, in_key, 0.0)
        value = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + values, in_value, 0.0)
        z = tl.load(qkvz + row * (CHANNELS + HEADS * VALUE_DIM) + CHANNELS + values, in_value, 0.0)
        strength, decay = strength_and_decay(gates, log_rates, step_biases, row, head, HEADS)
        target = matrices + _state_after(row, own, first_guessed_state, state_stride) + cells
        matrix, read = recur(matrix, target, inside, query, key, value, strength, decay, KEY_DIM)
        tl.store(out + row * HEADS * VALUE_DIM + values, gated_norm(read, z, scales, eps, VALUE_DIM), in_value)


def run_guesses(batch: Batch, arguments: dict[str, Any]) -> None:
    rows, channels = batch.single_rows, arguments["CHANNELS"]
    arguments = arguments | {
        "mixed": arguments["qkvz"].new_empty(rows, channels, dtype=torch.float32),
        "first_guessed_state": batch.first_guessed_state,
        "rows": rows,
        "CHANNEL_BLOCK": _CHANNEL_BLOCK,
    }
    _convolve_guesses[(triton.cdiv(channels, _CHANNEL_BLOCK), rows)](**named_by(_convolve_guesses, arguments))
    _recur_guesses[(arguments["HEADS"],)](**named_by(_recur_guesses, arguments), num_warps=head_warps(arguments))
