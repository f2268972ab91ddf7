"""The beginning and the end of a round. In torch each would be some fifteen launches, for a few dozen integers.

Neither uses PDL: the kernels after them load positions and slots before their own wait.
"""

import triton
import triton.language as tl

from tplocal.core.spec.limits import SAMPLING_ROWS
from tplocal.core.worker.kernels.interface import SampleParams
from tplocal.core.worker.kernels.round_tensors import NO_TOKEN, TABLE_ROWS, RoundHeader, RoundTensors
from tplocal.core.worker.kernels.triton.device import next_power_of_2

_HEADER_WORDS = tl.constexpr(len(RoundHeader._fields))
_SLOT, _START, _TOKEN_ID, _IS_CHAINED, _LAST_POSITION, _SNAPSHOT_PAGE, _USE_DRAFTER = map(
    tl.constexpr, range(_HEADER_WORDS.value)
)
_NUM_PARAMS = tl.constexpr(len(SampleParams._fields))
_BLOCK_PARAMS = tl.constexpr(next_power_of_2(_NUM_PARAMS.value))
_TOP_K = tl.constexpr(SampleParams._fields.index("top_k"))
_MAX_WIDTH = tl.constexpr(SAMPLING_ROWS)
_TABLE_ROWS = tl.constexpr(TABLE_ROWS)
_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit(do_not_specialize=["width", "draft_stride"])
def _begin_round_kernel(
    headers: tl.tensor,
    lookups: tl.tensor,
    param_table: tl.tensor,
    last_sampled: tl.tensor,
    last_accepted: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    sample_params: tl.tensor,
    newest_ids: tl.tensor,
    draft_positions: tl.tensor,
    draft_slots: tl.tensor,
    draft_params: tl.tensor,
    width: int,
    draft_stride: int,
) -> None:
    """Grid: (sequences,)."""
    sequence = tl.program_id(0)
    header = headers + sequence * _HEADER_WORDS
    slot = tl.load(header + _SLOT)
    offset = tl.load(last_accepted + slot) * tl.load(header + _IS_CHAINED)
    token_id = tl.load(header + _TOKEN_ID)
    token_id = tl.where(token_id < 0, tl.load(last_sampled + slot), token_id)
    first_row = sequence * _TABLE_ROWS + offset
    rows = tl.arange(0, _MAX_WIDTH)
    mask = rows < width
    lookup = tl.load(lookups + first_row + rows, mask, 0)
    if_on_track = tl.where(tl.load(lookups + first_row) == token_id, lookup, _NO_TOKEN)
    drafts = tl.where(tl.load(header + _USE_DRAFTER) > 0, if_on_track, tl.maximum(lookup, 0))
    own_positions = tl.load(header + _START) + offset + rows
    tokens = sequence * width + rows
    draft_tokens = rows * draft_stride + sequence
    tl.store(input_ids + tokens, tl.where(rows == 0, token_id, drafts), mask)
    tl.store(positions + tokens, own_positions, mask)
    tl.store(slots + tokens, slot, mask)
    tl.store(newest_ids + sequence, token_id)
    tl.store(draft_positions + draft_tokens, own_positions, mask)
    tl.store(draft_slots + sequence, slot)

    fields = tl.arange(0, _BLOCK_PARAMS)[None, :]
    field_mask = mask[:, None] & (fields < _NUM_PARAMS)
    values = tl.load(param_table + (first_row + rows[:, None]) * _NUM_PARAMS + fields, field_mask, 0.0)
    tl.store(sample_params + tokens[:, None] * _NUM_PARAMS + fields, values, field_mask)
    without_top_k = tl.where(fields == _TOP_K, 0.0, values)
    tl.store(draft_params + draft_tokens[:, None] * _NUM_PARAMS + fields, without_top_k, field_mask)


@triton.jit(do_not_specialize=["width"])
def _accept_drafts_kernel(
    headers: tl.tensor,
    stop_tokens: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    sampled: tl.tensor,
    last_sampled: tl.tensor,
    last_accepted: tl.tensor,
    num_accepted: tl.tensor,
    snapshot_pages: tl.tensor,
    width: int,
) -> None:
    """Grid: (sequences,)."""
    sequence = tl.program_id(0)
    header = headers + sequence * _HEADER_WORDS
    rows = tl.arange(0, _MAX_WIDTH)
    mask = rows < width
    tokens = sequence * width + rows
    own_ids = tl.load(input_ids + tokens, mask, 0)
    own_sampled = tl.load(sampled + tokens, mask, _NO_TOKEN)
    expected = tl.load(sampled + tokens - 1, mask & (rows > 0), 0)
    stops = tl.load(stop_tokens + sequence * _TABLE_ROWS + tl.arange(0, _TABLE_ROWS))
    is_stop = tl.max((own_ids[:, None] == stops[None, :]).to(tl.int32), 1) > 0
    too_far = tl.load(positions + tokens, mask, 0) > tl.load(header + _LAST_POSITION)
    rejected = is_stop | ((rows > 0) & ((own_ids != expected) | (own_sampled == _NO_TOKEN) | too_far))
    count = tl.maximum(tl.min(tl.where(rejected, rows, _MAX_WIDTH)) - 1, 0)

    slot = tl.load(header + _SLOT)
    tl.store(sampled + tokens, _NO_TOKEN, mask & (rows > count))
    tl.store(last_sampled + slot, tl.sum(tl.where(rows == count, own_sampled, 0)))
    tl.store(last_accepted + slot, count)
    tl.store(num_accepted + sequence, count)
    tl.store(snapshot_pages + sequence, tl.load(header + _SNAPSHOT_PAGE))


def begin_round(tensors: RoundTensors) -> None:
    num_seqs, width = tensors.input_ids.shape
    _begin_round_kernel[(num_seqs,)](
        headers=tensors.headers,
        lookups=tensors.lookups,
        param_table=tensors.param_table,
        last_sampled=tensors.last_sampled,
        last_accepted=tensors.last_accepted,
        input_ids=tensors.input_ids,
        positions=tensors.positions,
        slots=tensors.slots,
        sample_params=tensors.sample_params,
        newest_ids=tensors.newest_ids,
        draft_positions=tensors.draft_positions,
        draft_slots=tensors.draft_slots,
        draft_params=tensors.draft_params,
        width=width,
        draft_stride=tensors.draft_positions.stride(0),
        num_warps=1,
    )


def accept_drafts(tensors: RoundTensors) -> None:
    num_seqs, width = tensors.input_ids.shape
    _accept_drafts_kernel[(num_seqs,)](
        headers=tensors.headers,
        stop_tokens=tensors.stop_tokens,
        input_ids=tensors.input_ids,
        positions=tensors.positions,
        sampled=tensors.sampled,
        last_sampled=tensors.last_sampled,
        last_accepted=tensors.last_accepted,
        num_accepted=tensors.num_accepted,
        snapshot_pages=tensors.snapshot_pages,
        width=width,
        num_warps=1,
    )
