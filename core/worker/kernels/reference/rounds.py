"""The beginning and the end of a round, a sequence at a time. interface.py says what they do."""

import torch

from tplocal.core.worker.kernels.interface import SampleParams
from tplocal.core.worker.kernels.round_tensors import NO_TOKEN, RoundHeader, RoundTensors


def begin_round(tensors: RoundTensors) -> None:
    width = tensors.input_ids.shape[1]
    for index, header in enumerate(map(RoundHeader._make, tensors.headers.tolist())):
        offset = int(tensors.last_accepted[header.slot]) if header.is_chained else 0
        token_id = int(tensors.last_sampled[header.slot]) if header.token_id < 0 else header.token_id
        predicted, *drafts = tensors.lookups[index, offset : offset + width].tolist()
        if not header.use_drafter:
            drafts = [max(draft, 0) for draft in drafts]
        elif predicted != token_id:
            drafts = [NO_TOKEN] * len(drafts)
        tensors.input_ids[index] = torch.tensor([token_id, *drafts])
        tensors.positions[index] = header.start + offset + torch.arange(width)
        tensors.slots[index] = header.slot
        tensors.sample_params[index] = tensors.param_table[index, offset : offset + width]
    tensors.newest_ids.copy_(tensors.input_ids[:, 0])
    tensors.draft_positions.copy_(tensors.positions.T)
    tensors.draft_slots.copy_(tensors.slots[:, 0])
    tensors.draft_params.copy_(tensors.sample_params.transpose(0, 1))
    tensors.draft_params[..., SampleParams._fields.index("top_k")] = 0


def accept_drafts(tensors: RoundTensors) -> None:
    for index, header in enumerate(map(RoundHeader._make, tensors.headers.tolist())):
        input_ids, positions, sampled, stop_tokens = (
            each[index].tolist()
            for each in (tensors.input_ids, tensors.positions, tensors.sampled, tensors.stop_tokens)
        )
        num_accepted = 0
        for row in range(1, 1 if input_ids[0] in stop_tokens else len(input_ids)):
            matches = input_ids[row] == sampled[row - 1] and sampled[row] != NO_TOKEN
            if not matches or input_ids[row] in stop_tokens or positions[row] > header.last_position:
                break
            num_accepted = row
        tensors.sampled[index, num_accepted + 1 :] = NO_TOKEN
        tensors.last_sampled[header.slot] = sampled[num_accepted]
        tensors.last_accepted[header.slot] = tensors.num_accepted[index] = num_accepted
        tensors.snapshot_pages[index] = header.snapshot_page
