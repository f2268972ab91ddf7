"""Gated DeltaNet: delta_decode.cu takes single tokens and drafts, and delta_chunks.py takes prompts."""

from torch import Tensor

from tplocal.core.kernels.cuda.launcher import kernel, type_name
from tplocal.core.kernels.gpu.card import launch_options
from tplocal.core.kernels.gpu.delta_chunks import run_chunks
from tplocal.core.kernels.gpu.delta_heads import head_arguments
from tplocal.core.kernels.interface import UNIT_EPS, Batch, DeltaWeights, RecurrentState
from tplocal.core.units import ceil_div, round_up


def _decode(
    qkvz: Tensor, gates: Tensor, out: Tensor, batch: Batch, state: RecurrentState, weights: DeltaWeights
) -> None:
    _, heads, key_dim, value_dim = state.matrices.shape
    channels, taps = weights.convolution.shape
    tokens = 1 + batch.drafts
    state_stride = state.matrices.stride(0)
    # A lane holds this many neighbouring columns of the state, which it loads as one.
    width = 1 if value_dim % 4 or state_stride % 4 or state.matrices.storage_offset() % 4 else 4
    kernel(
        "delta_decode",
        qkvz.device,
        T=type_name(qkvz.dtype),
        CONV_T=type_name(weights.convolution.dtype),
        HEADS=heads,
        KEY_HEADS=(channels - heads * value_dim) // (2 * key_dim),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        TAPS=taps,
        UNIT_EPS=UNIT_EPS,
        MAX_TOKENS=1 + round_up(batch.drafts, 4),
        WIDTH=width,
        THREADS=32 * ceil_div(value_dim, 4 * width),
        USE_PDL=launch_options(qkvz.device)["USE_PDL"],
    )(
        (heads, batch.single_rows // tokens, 1),
        qkvz=qkvz,
        gates=gates,
        out=out,
        positions=batch.positions,
        slots=batch.slots,
        slot_states=batch.slot_states,
        ssm_state=state.matrices,
        conv_state=state.recent,
        state_stride=state_stride,
        first_draft_state=batch.first_guessed_state,
        tokens=tokens,
        conv_weight=weights.convolution,
        A_log=weights.log_rates,
        dt_bias=weights.step_biases,
        norm_weight=weights.norm.scale,
        eps=weights.norm.eps,
    )


def delta_net(qkvz: Tensor, gates: Tensor, batch: Batch, state: RecurrentState, weights: DeltaWeights) -> Tensor:
    out = qkvz.new_empty(len(qkvz), qkvz.shape[1] - len(weights.convolution))
    if batch.single_rows:
        _decode(qkvz, gates, out, batch, state, weights)
    if batch.longest_chunk:
        run_chunks(batch, head_arguments(batch, state, weights) | {"qkvz": qkvz, "gates": gates, "out": out})
    return out
