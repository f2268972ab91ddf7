"""What the two kernels at the ends of a round read and write. All is int32, but for the sampling parameters."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# Rows of the tables below: a sequence starts up to 7 positions later than the host knows, and has up to 8 tokens.
TABLE_ROWS = 16
# In `input_ids`, for the drafter to fill in. In `sampled`, a token that does not count.
NO_TOKEN = -2


class RoundHeader(NamedTuple):
    slot: int
    start: int
    token_id: int  # negative for the slot's `last_sampled`
    is_chained: int  # whether the slot's `last_accepted` must be added to `start`
    last_position: int
    snapshot_page: int
    use_drafter: int


@dataclass(frozen=True, kw_only=True)
class RoundTensors:
    """For B sequences with K draft tokens each."""

    # From the host. Row i of `lookups` and of `param_table` is for position `start` + i.
    headers: Tensor  # [B, RoundHeader]
    stop_tokens: Tensor  # [B, TABLE_ROWS], filled up with NOT_FINITE, which ends an answer too
    lookups: Tensor  # [B, TABLE_ROWS], filled up with NO_TOKEN
    param_table: Tensor  # [B, TABLE_ROWS, SampleParams]
    # By slot, and kept from step to step.
    last_sampled: Tensor
    last_accepted: Tensor
    # From `begin_round`, for the target.
    input_ids: Tensor  # [B, K + 1]
    positions: Tensor  # [B, K + 1]
    slots: Tensor  # [B, K + 1]
    sample_params: Tensor  # [B, K + 1, SampleParams]
    # The same for the drafter, a step at a time. Its `top_k` is 0. Rows may be padded, so that each is aligned.
    newest_ids: Tensor  # [B]
    draft_positions: Tensor  # [K + 1, B]
    draft_slots: Tensor  # [B]
    draft_params: Tensor  # [K + 1, B, SampleParams]
    # For `accept_drafts`, and from it.
    sampled: Tensor  # [B, K + 1]
    num_accepted: Tensor  # [B]
    snapshot_pages: Tensor  # [B]
