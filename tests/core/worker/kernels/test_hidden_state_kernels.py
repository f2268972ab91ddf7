"""Storing and joining hidden states, against whole histories: on the GPU, or else in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch

from support.kernel_cases import DEVICE, DTYPES, assert_close, normal
from tplocal.core.spec.limits import HIDDEN_STATE_RING
from tplocal.core.worker.kernels import gpu, reference
from tplocal.core.worker.kernels.interface import NormWeights, StoredStates

WIDTH = 40
# Slots 0 and 2 share their first page, and so the states of their first 16 tokens.
BLOCK_TABLE = [[3, 1, 6], [5, 2, 7], [3, 4, 8]]
# A step's sequences: the slot, the first position, the tokens, and how many of those are right.
STEPS = [
    [(0, 0, 21, 21), (1, 0, 3, 3)],  # prefills, of which the first is longer than a ring
    [(1, 3, 1, 1), (0, 21, 2, 2), (2, 16, 1, 1)],  # a prefix hit
    [(0, 23, 8, 1), (1, 4, 8, 8)],  # all draft tokens are rejected, and all accepted
    [(0, 24, 8, 8), (1, 12, 8, 2)],  # one ends at a page's end, and one rejects a page's last token
    [(0, 32, 1, 1), (1, 14, 2, 2)],
    [(1, 16, 1, 1), (2, 17, 1, 1)],
]
KERNELS = pytest.mark.parametrize("kernels", [gpu, reference], ids=["triton", "reference"])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def stored_for(tokens, ring, page_ends):
    slots, positions = zip(*tokens, strict=True)
    metadata = SimpleNamespace(slots=ints(slots), positions=ints(positions), block_table=ints(BLOCK_TABLE))
    return StoredStates(ring, page_ends, metadata)


@KERNELS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_each_token_gets_the_state_of_the_one_before(kernels, dtype):
    histories = normal(dtype, 3, 48, WIDTH)
    histories[2, :16] = histories[0, :16]
    ring = histories.new_full((3, HIDDEN_STATE_RING, WIDTH), torch.nan)
    page_ends = histories.new_full((9, WIDTH), torch.nan)

    def states_before(tokens):
        return torch.stack([histories[slot, position - 1] * (position > 0) for slot, position in tokens])

    for step in STEPS:
        newest = [(slot, start) for slot, start, _, _ in step]
        embeddings = normal(dtype, len(newest), WIDTH)
        joined = kernels.join_states(embeddings, None, None, stored_for(newest, ring, page_ends), None)
        assert torch.equal(joined, torch.cat((embeddings, states_before(newest)), dim=1))

        tokens = [(slot, start + offset) for slot, start, length, _ in step for offset in range(length)]
        is_right = ints([offset < num_right for _, _, length, num_right in step for offset in range(length)]).bool()
        hidden_states = torch.stack([histories[token] for token in tokens]).masked_fill_(~is_right[:, None], 9)
        stored = stored_for(tokens, ring, page_ends)
        joined = kernels.join_states(normal(dtype, len(tokens), WIDTH), None, hidden_states, stored, None)
        assert torch.equal(joined[is_right, WIDTH:], states_before(tokens)[is_right])
        kernels.store_states(hidden_states, stored)


@KERNELS
@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_are_looked_up_and_both_halves_normalised(kernels, dtype):
    table, hidden_states, scales = normal(dtype, 11, WIDTH), normal(dtype, 4, WIDTH) * 5, normal(dtype, 2, WIDTH)
    norms = tuple(NormWeights(scale, 1e-6, offset=1) for scale in scales)
    joined = kernels.join_states(table, ints([7, -1, 10, 7]), hidden_states, None, norms)
    halves = torch.stack((table[[7, 0, 10, 7]], hidden_states), dim=1).float()
    expected = torch.nn.functional.rms_norm(halves, (WIDTH,), eps=1e-6) * (1 + scales.float())
    assert_close(joined, expected.flatten(1))
