"""Gumbel-max sampling against the reference: on the GPU, or else in Triton's interpreter."""

import pytest
import torch

from support.kernel_cases import DEVICE, DTYPES, normal
from tplocal.core.worker.kernels import gpu, reference
from tplocal.core.worker.kernels.interface import NOT_FINITE, SampleParams


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [300, 9000, pytest.param(128_256, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_sampling_gives_the_tokens_of_the_reference(dtype, vocab_size):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.9, 0), (2, 0, 0.05, 0), (1.5, 7, 0.8, 0), (3, 0, 1, 0.4)]
    params = [
        SampleParams(*each, 77 * row, 2**24 - 1 - row)
        for row, each in enumerate(filters * (8 if DEVICE == "cuda" else 2))
    ]
    logits = normal(dtype, len(params), vocab_size) * 3
    params = torch.tensor(params, device=DEVICE)
    logits[:, ::3] = -torch.inf
    logits[-1, 5] = torch.nan
    logits[-2, 7] = torch.inf
    logits[-3] = -torch.inf
    top_logits = logits.topk(7).values
    expected = reference.sample(logits, params, top_logits).tolist()
    assert gpu.sample(logits, params, top_logits).tolist() == expected
    assert expected[-3:] == [NOT_FINITE] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_columns", [90, pytest.param(32_768, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_named_columns_are_sampled_as_in_the_whole_vocabulary(dtype, num_columns):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (3, 0, 1, 0), (3, 0, 0.02, 0), (1.5, 7, 0.8, 0), (1, 0, 1, 0)]
    params = torch.tensor([SampleParams(*each, 77 * row, 5) for row, each in enumerate(filters)], device=DEVICE)
    token_ids = normal(torch.float32, 3 * num_columns).argsort()[:num_columns].int()
    logits = normal(dtype, len(params), num_columns)
    logits[0, 5] = 9  # greedy breaks a tie by the column
    logits[-1, 5] = torch.nan
    whole = logits.new_full((len(params), 3 * num_columns), -torch.inf).index_copy_(1, token_ids.long(), logits)
    top_logits = logits.topk(7).values
    expected = reference.sample(whole, params, top_logits).tolist()
    assert reference.sample(logits, params, top_logits, token_ids).tolist() == expected
    assert gpu.sample(logits, params, top_logits, token_ids).tolist() == expected
