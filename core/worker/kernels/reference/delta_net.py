"""Gated DeltaNet in the chunkwise parallel form, one tile of one sequence's tokens at a time, in float32."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.spec.cache import PADDING_PAGE, PAGE_TOKENS
from tplocal.core.worker.kernels.interface import L2_NORM_EPS, DeltaNetWeights, LoggedStates, RecurrentState
from tplocal.core.worker.kernels.metadata import AttentionMetadata
from tplocal.core.worker.kernels.reference.pointwise import apply_norm

_TILE_TOKENS = 64


class _Updates(NamedTuple):
    """What each token does to the state. Each is [v_heads, tokens, ...]."""

    keys: Tensor
    deltas: Tensor
    log_decays: Tensor


def delta_net(
    qkvz: Tensor, ba: Tensor, metadata: AttentionMetadata, state: RecurrentState, weights: DeltaNetWeights
) -> Tensor:
    conv_dim = len(weights.convolution)
    out = qkvz.new_empty(len(qkvz), qkvz.shape[1] - conv_dim)
    first_token = 0
    for query, state_index in zip(metadata.queries, metadata.state_indices, strict=True):
        ssm_state = state.ssm_state[state_index]
        conv_state = state.conv_state[state_index]
        if metadata.num_draft_tokens:
            ssm_state = ssm_state.clone()
            conv_state = conv_state.clone()
        if query.start == 0:
            ssm_state.zero_()
            conv_state.zero_()
        edges = {*range(0, query.length, _TILE_TOKENS), query.snapshot.num_tokens, query.length}
        for offset, stop in pairwise(sorted(edges)):
            if offset and offset == query.snapshot.num_tokens:
                state.ssm_state[query.snapshot.page] = ssm_state
                state.conv_state[query.snapshot.page] = conv_state
            tokens = slice(first_token, first_token + stop - offset)
            qkv, z = qkvz[tokens].float().tensor_split([conv_dim], dim=1)
            mixed_qkv = _causal_conv1d(qkv, conv_state, query.start + offset, weights.convolution)
            attn_out, updates = _gated_delta_rule(mixed_qkv, ba[tokens].float(), ssm_state, weights)
            if metadata.num_draft_tokens:
                _write_log(state, tokens, qkv, updates)
            out[tokens] = apply_norm(attn_out, weights.norm).flatten(1) * functional.silu(z)
            first_token = tokens.stop
    return out


def commit_states(
    states: LoggedStates, metadata: AttentionMetadata, num_accepted: Tensor, snapshot_pages: Tensor
) -> None:
    sequences = zip(
        metadata.queries, metadata.state_indices, num_accepted.tolist(), snapshot_pages.tolist(), strict=True
    )
    for index, (query, page, count, snapshot_page) in enumerate(sequences):
        if page == PADDING_PAGE:
            continue
        for state in states.layers:
            if query.start == 0:
                state.ssm_state[page] = 0
                state.conv_state[page] = 0
            for offset in range(1 + count):
                position = query.start + offset
                if position % PAGE_TOKENS == 0 and snapshot_page != PADDING_PAGE:
                    state.ssm_state[snapshot_page] = state.ssm_state[page]
                    state.conv_state[snapshot_page] = state.conv_state[page]
                _replay_token(state, page, index * query.length + offset, position)


def _log_parts(state: RecurrentState, tokens: slice | int) -> list[Tensor]:
    assert state.log is not None
    return list(state.log[tokens, : sum(state.log_widths)].split(state.log_widths, dim=-1))


def _write_log(state: RecurrentState, tokens: slice, conv_inputs: Tensor, updates: _Updates) -> None:
    deltas, keys, inputs, decays = _log_parts(state, tokens)
    deltas.copy_(updates.deltas.transpose(0, 1).flatten(1))
    keys.copy_(updates.keys[:: len(updates.keys) // state.k_heads].transpose(0, 1).flatten(1))
    inputs.copy_(conv_inputs)
    decays.copy_(updates.log_decays[..., 0].T.exp())


def _replay_token(state: RecurrentState, page: int, token: int, position: int) -> None:
    deltas, keys, inputs, decays = _log_parts(state, token)
    v_heads = len(decays)
    keys = keys.view(state.k_heads, -1, 1).repeat_interleave(v_heads // state.k_heads, dim=0)
    state.ssm_state[page].mul_(decays[:, None, None]).addcmul_(keys, deltas.view(v_heads, 1, -1))
    state.conv_state[page, position % state.conv_state.shape[1]] = inputs


def _causal_conv1d(qkv: Tensor, conv_state: Tensor, position: int, weight: Tensor) -> Tensor:
    """With SiLU. Updates `conv_state` in place."""
    num_tokens = len(qkv)
    inputs = torch.cat([conv_state.roll(-position, 0), qkv])  # the oldest first
    conv_state.copy_(inputs[num_tokens:].roll(position + num_tokens, 0))
    out = inputs[1 : 1 + num_tokens] * weight[:, 0]
    for tap in range(1, len(conv_state)):
        out.addcmul_(inputs[1 + tap : 1 + tap + num_tokens], weight[:, tap])
    return functional.silu(out)


def _gated_delta_rule(
    mixed_qkv: Tensor, ba: Tensor, ssm_state: Tensor, weights: DeltaNetWeights
) -> tuple[Tensor, _Updates]:
    """The output is [tokens, v_heads, v_dim]. This updates `ssm_state` in place."""
    num_tokens = len(mixed_qkv)
    v_heads, k_dim, v_dim = ssm_state.shape
    qk, v = mixed_qkv.tensor_split([-v_heads * v_dim], dim=1)
    qk = qk.reshape(num_tokens, 2, -1, k_dim).permute(1, 2, 0, 3)
    qk = qk * (qk.square().sum(dim=-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    q, k = qk.repeat_interleave(v_heads // qk.shape[1], dim=1)  # [v_heads, tokens, k_dim]
    v = v.unflatten(1, (v_heads, -1)).transpose(0, 1)

    b, a = ba.T[..., None].chunk(2)  # [v_heads, tokens, 1]
    beta = b.sigmoid()
    log_decay = -weights.A_log.exp()[:, None, None] * functional.softplus(a + weights.dt_bias[:, None, None])
    g = log_decay.cumsum(dim=1)
    g_last = g[:, -1:]
    decay = (g - g.mT).tril_().exp_().tril_()  # from each token to each later one

    # A token's update depends on the earlier ones, through a triangular system (the UT transform).
    v_new = beta * (v - g.exp() * (k @ ssm_state))
    if num_tokens > 1:
        v_new = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), v_new, upper=False, unitriangular=True)
    out: Tensor = g.exp() * (q @ ssm_state) + (decay * (q @ k.mT)) @ v_new
    ssm_state.mul_(g_last.exp()).baddbmm_((k * (g_last - g).exp()).mT, v_new)
    return out.mul_(k_dim**-0.5).transpose(0, 1), _Updates(k, v_new, log_decay)
