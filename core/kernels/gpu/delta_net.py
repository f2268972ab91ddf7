"""Gated DeltaNet. A decoding token takes one launch, which reads and writes each head's matrix once."""

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.gpu.card import await_inputs, launch_options
from tplocal.core.kernels.gpu.delta_chunks import run_chunks
from tplocal.core.kernels.gpu.delta_guesses import run_guesses
from tplocal.core.kernels.gpu.delta_heads import (
    gated_norm,
    head_arguments,
    head_warps,
    named_by,
    recur,
    state_start,
    strength_and_decay,
)
from tplocal.core.kernels.interface import Batch, DeltaWeights, RecurrentState


@triton.jit
def _convolved(
    inputs: tl.tensor,
    recent: tl.tensor,
    filters: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The row of `recent` that this writes is the one that nobody reads, so heads may share their channels."""
    x = tl.load(inputs + channels, inside, 0.0).to(tl.float32)
    mixed = x * tl.load(filters + channels * TAPS + TAPS - 1, inside, 0.0)
    for age in tl.static_range(1, TAPS):
        earlier = tl.load(recent + (position + TAPS - age) % TAPS * CHANNELS + channels, inside, 0.0)
        mixed += tl.where(position >= age, earlier, 0.0) * tl.load(
            filters + channels * TAPS + TAPS - 1 - age, inside, 0.0
        )
    tl.store(recent + position % TAPS * CHANNELS + channels, x, inside)
    return mixed * tl.sigmoid(mixed)


@triton.jit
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
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    head, row, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    in_key, in_value = dims < KEY_DIM, dims < VALUE_DIM
    position, start = tl.load(positions + row), state_start(slots, slot_states, row, state_stride)
    cells = matrices + start + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + dims[None, :]
    inside = in_key[:, None] & in_value[None, :]
    matrix = tl.where(position > 0, tl.load(cells, inside, 0.0), 0.0)

    inputs, ring = qkvz + row * (CHANNELS + HEADS * VALUE_DIM), recent + start
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + dims
    z, scales = tl.load(inputs + CHANNELS + values, in_value, 0.0), tl.load(norm_scale + dims, in_value, 0.0)
    strength, decay = strength_and_decay(gates, log_rates, step_biases, row, head, HEADS)
    query = _convolved(inputs, ring, filters, queries, in_key, position, CHANNELS, TAPS)
    key = _convolved(inputs, ring, filters, KEY_HEADS * KEY_DIM + queries, in_key, position, CHANNELS, TAPS)
    value = _convolved(inputs, ring, filters, 2 * KEY_HEADS * KEY_DIM + values, in_value, position, CHANNELS, TAPS)

    _, read = recur(matrix, cells, inside, query, key, value, strength, decay, KEY_DIM)
    tl.store(out + row * HEADS * VALUE_DIM + values, gated_norm(read, z, scales, eps, VALUE_DIM), in_value)


def delta_net(qkvz: Tensor, gates: Tensor, batch: Batch, state: RecurrentState, weights: DeltaWeights) -> Tensor:
    out = qkvz.new_empty(len(qkvz), qkvz.shape[1] - len(weights.convolution))
    arguments = head_arguments(batch, state, weights) | {"qkvz": qkvz, "gates": gates, "out": out}
    if batch.drafts:
        run_guesses(batch, arguments)
    elif batch.single_rows:
        _delta_step[(arguments["HEADS"], batch.single_rows)](
            **named_by(_delta_step, arguments), num_warps=head_warps(arguments), **launch_options(out.device)
        )
    if batch.longest_chunk:
        run_chunks(batch, arguments)
    return out
