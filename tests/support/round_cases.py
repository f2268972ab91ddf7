"""Random inputs for the kernels at the two ends of a round."""

import torch

from tplocal.core.worker.kernels.round_tensors import NO_TOKEN, TABLE_ROWS, RoundTensors


def random_round(num_seqs, width, seed):
    """Of few different tokens, so that drafts, lookups and stop tokens often match."""
    generator = torch.Generator().manual_seed(seed)

    def ints(low, high, *size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.int32)

    def mostly_ones(*size):
        return torch.where(ints(0, 8, *size) > 0, 1, ints(NO_TOKEN, 4, *size))

    starts = ints(0, 50, num_seqs)
    columns = [torch.randperm(9, generator=generator)[:num_seqs].int(), starts, ints(-1, 3, num_seqs)]
    columns += [ints(0, 2, num_seqs), starts + ints(0, 20, num_seqs), ints(0, 9, num_seqs), ints(0, 2, num_seqs)]
    return RoundTensors(
        headers=torch.stack(columns, dim=1),
        stop_tokens=torch.where(ints(0, 16, num_seqs, TABLE_ROWS) > 0, -1, ints(2, 4, num_seqs, TABLE_ROWS)),
        lookups=mostly_ones(num_seqs, TABLE_ROWS),
        param_table=torch.rand(num_seqs, TABLE_ROWS, 6, generator=generator),
        last_sampled=mostly_ones(9),
        last_accepted=ints(0, 8, 9),
        input_ids=ints(0, 1, num_seqs, width),
        positions=ints(0, 1, num_seqs, width),
        slots=ints(0, 1, num_seqs, width),
        sample_params=torch.zeros(num_seqs, width, 6),
        newest_ids=ints(0, 1, num_seqs),
        draft_positions=ints(0, 1, width, num_seqs),
        draft_slots=ints(0, 1, num_seqs),
        draft_params=torch.zeros(width, num_seqs, 6),
        sampled=mostly_ones(num_seqs, width),
        num_accepted=ints(0, 1, num_seqs),
        snapshot_pages=ints(0, 1, num_seqs),
    )
