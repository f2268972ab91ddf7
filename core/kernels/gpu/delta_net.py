"""Gated DeltaNet. A decoding token takes one launch, which reads and writes each head's matrix once."""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.gpu.delta_chunks import run_chunks
from tplocal.core.kernels.gpu.delta_heads import (
    gated_norm,
    head_arguments,
    named_by,
    state_start,
    strength_and_decay,
    unit_length,
)
from tplocal.core.kernels.interface import Batch, DeltaWeights, RecurrentState


@triton.jit
def _convolved(
    inputs: tl.tensor,
    recent: tl.tensor,
    copy: tl.tensor,
    filters: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The row of `recent` that this writes is the one that nobody reads, so heads may share their channels.

    With `copy`, all rows go there instead, and heads that share a channel write the same numbers.
    """
    x = tl.load(inputs + channels, inside, 0.0).to(tl.float32)
    mixed = x * tl.load(filters + channels * TAPS + TAPS - 1, inside, 0.0)
    for age in tl.static_range(1, TAPS):
        places = (position + TAPS - age) % TAPS * CHANNELS + channels
        earlier = tl.load(recent + places, inside, 0.0)
        if copy is not None:
            tl.store(copy + places, earlier, inside)
        mixed += tl.where(position >= age, earlier, 0.0) * tl.load(
            filters + channels * TAPS + TAPS - 1 - age, inside, 0.0
        )
    if copy is None:
        tl.store(recent + position % TAPS * CHANNELS + channels, x, inside)
    else:
        tl.store(copy + position % TAPS * CHANNELS + channels, x, inside)
    return mixed * tl.sigmoid(mixed)


@triton.jit(do_not_specialize=["first_guessed_state"])
def _delta_step(
    qkvz: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_states: tl.tensor,
    matrices: tl.tensor,
    recent: tl.tensor,
    state_stride: int,
    filters: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    norm_scale: tl.tensor,
    eps: float,
    first_guessed_state: int,
    DRAFTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token updates its sequence's state. Each guess after it goes on from there, and into a state of its own."""
    head, row, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    in_key, in_value = dims < KEY_DIM, dims < VALUE_DIM
    position, start = tl.load(positions + row), state_start(slots, slot_states, row, state_stride)
    cells = matrices + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + dims[None, :]
    inside = in_key[:, None] & in_value[None, :]
    matrix = tl.where(position > 0, tl.load(cells + start, inside, 0.0), 0.0)
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + dims
    keys, scales = queries + KEY_HEADS * KEY_DIM, tl.load(norm_scale + dims, in_value, 0.0)

    for later in tl.static_range(1 + DRAFTS):
        inputs, ring = qkvz + row * (CHANNELS + HEADS * VALUE_DIM), recent + start
        copy = None
        if later > 0:
            tl.debug_barrier()  # other threads wrote the ring that is read next
            start = (first_guessed_state + later - 1).to(tl.int64) * state_stride
            copy = recent + start
        z = tl.load(inputs + CHANNELS + values, in_value, 0.0)
        strength, decay = strength_and_decay(gates, log_rates, step_biases, row, head, HEADS)
        query = _convolved(inputs, ring, copy, filters, queries, in_key, position, CHANNELS, TAPS)
        key = _convolved(inputs, ring, copy, filters, keys, in_key, position, CHANNELS, TAPS)
        value = _convolved(
            inputs, ring, copy, filters, values + 2 * KEY_HEADS * KEY_DIM, in_value, position, CHANNELS, TAPS
        )

        key = unit_length(key)[:, None]
        matrix *= tl.exp(decay)
        matrix += key * (strength * (value - tl.sum(key * matrix, 0)))[None, :]
        tl.store(cells + start, matrix, inside)
        read = tl.sum(unit_length(query)[:, None] * matrix, 0) * KEY_DIM**-0.5
        tl.store(out + row * HEADS * VALUE_DIM + values, gated_norm(read, z, scales, eps, VALUE_DIM), in_value)
        row, position = row + 1, position + 1


def delta_net(qkvz: Tensor, gates: Tensor, batch: Batch, state: RecurrentState, weights: DeltaWeights) -> Tensor:
    out = qkvz.new_empty(len(qkvz), qkvz.shape[1] - len(weights.convolution))
    arguments = head_arguments(batch, state, weights) | {"qkvz": qkvz, "gates": gates, "out": out}
    if batch.single_rows:
        arguments |= {"first_guessed_state": batch.first_guessed_state, "DRAFTS": batch.drafts}
        grid = (arguments["HEADS"], batch.single_rows - batch.drafts)
        _delta_step[grid](**named_by(_delta_step, arguments), num_warps=8)
    if batch.longest_chunk:
        run_chunks(batch, arguments)
    return out
