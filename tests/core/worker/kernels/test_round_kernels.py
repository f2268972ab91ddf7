"""The kernels at the two ends of a round, against the reference."""

from dataclasses import replace

import pytest
import torch

from support.kernel_cases import DEVICE
from support.round_cases import random_round
from tplocal.core.worker.kernels import gpu, reference


@pytest.mark.parametrize(("num_seqs", "width"), [(1, 2), (3, 5), (8, 8)])
def test_a_round_begins_and_ends_as_in_the_reference(num_seqs, width):
    accepted = set()
    for seed in range(32 // num_seqs):
        expected = random_round(num_seqs, width, seed)
        actual = replace(expected, **{name: each.to(DEVICE, copy=True) for name, each in vars(expected).items()})
        for name in ("begin_round", "accept_drafts"):
            getattr(reference, name)(expected)
            getattr(gpu, name)(actual)
            torch.testing.assert_close(vars(actual), vars(expected), check_device=False, atol=0, rtol=0)
        accepted.update(expected.num_accepted.tolist())
    assert {0, 1} <= accepted
    assert max(accepted) >= min(3, width - 1)
