"""Choose tokens from logits, on rank 0 and on its device.

A token's random draw depends on the request's seed and the token's position alone, so a seeded
request gets the same draws whatever it is batched with and however often it is pre-empted.
"""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from tplocal.core.engine.batching import Uploader
from tplocal.core.plan.capacity import SAMPLING_ROWS
from tplocal.core.sampling import Sampling

# Takes the place of the token where the model's logits were not finite.
NOT_FINITE = -1

# A slot's count of a token is twice the times it was generated, plus one if the prompt has it.
_IN_PROMPT, _GENERATED = 1, 2
# A parallel sum rounds unevenly, and could otherwise land on a forbidden token, which weighs nothing.
_LEAST_WEIGHT = 1e-30


@dataclass(frozen=True)
class Row:
    sampling: Sampling
    slot: int
    seed: int
    position: int
    allowed: bytes | None = None  # a bit for each token

    def draw(self) -> float:
        """Uniform in (0, 1], and exact in float32."""
        digest = hashlib.blake2b(f"{self.seed} {self.position}".encode(), digest_size=3).digest()
        return (int.from_bytes(digest) + 1) / 2**24


class Sampler:
    def __init__(self, slots: int, vocabulary: int, upload: Uploader) -> None:
        self.upload = upload
        self._bits = upload([1 << place for place in range(8)], torch.uint8)
        self._counts = torch.zeros(slots, vocabulary, dtype=torch.int32, device=upload.device)

    def begin(self, slot: int, tokens: list[int], prompt_length: int) -> None:
        """Set a slot up for a sequence with penalties."""
        counts, history = self._counts[slot].zero_(), self.upload(tokens, torch.int64)
        generated = history[prompt_length:]
        counts.index_fill_(0, history[:prompt_length], _IN_PROMPT)
        counts.index_add_(0, generated, torch.full_like(generated, _GENERATED, dtype=torch.int32))

    def sample(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """One int32 token for each row."""
        groups = enumerate(logits.split(SAMPLING_ROWS))
        return torch.cat([self._sample(part, rows[index * SAMPLING_ROWS :][: len(part)]) for index, part in groups])

    def _sample(self, logits: Tensor, rows: list[Row]) -> Tensor:
        scores = logits.float()
        finite = scores.sum(dim=1).isfinite()
        slots = None
        if any(row.sampling.penalised for row in rows):
            slots = self.upload([row.slot for row in rows], torch.int64)
            scores = self._penalise(scores, self._counts.index_select(0, slots), rows)
        if any(row.allowed or row.sampling.logit_bias for row in rows):
            scores = self._steer(scores.clone(), rows)
        tokens = scores.argmax(dim=1) if all(row.sampling.greedy for row in rows) else self._draw(scores, rows)
        if slots is not None:
            places = slots * scores.shape[1] + tokens
            self._counts.view(-1).index_add_(0, places, torch.full_like(places, _GENERATED, dtype=torch.int32))
        return torch.where(finite, tokens, NOT_FINITE).int()

    def _columns(self, values: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self.upload(values, torch.float32).T[:, :, None].unbind()

    def _penalise(self, scores: Tensor, counts: Tensor, rows: list[Row]) -> Tensor:
        """The repetition penalty counts the prompt, as in transformers; the others do not, as at OpenAI."""
        options = [row.sampling for row in rows]
        repetition, presence, frequency = self._columns(
            [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in options]
        )
        scores = torch.where(counts > 0, scores * torch.where(scores > 0, 1 / repetition, repetition), scores)
        generated = counts // _GENERATED
        return scores.sub_(presence * (generated > 0)).sub_(frequency * generated)

    def _steer(self, scores: Tensor, rows: list[Row]) -> Tensor:
        for own, row in zip(scores, rows, strict=True):
            if bias := row.sampling.logit_bias:
                own.index_add_(0, self.upload(list(bias)), self.upload(list(bias.values()), torch.float32))
            if row.allowed:
                forbidden = (self.upload.raw(row.allowed)[:, None] & self._bits) == 0
                own.masked_fill_(forbidden.view(-1)[: len(own)], -torch.inf)
        return scores

    def _draw(self, scores: Tensor, rows: list[Row]) -> Tensor:
        """Temperature, top-k, top-p and min-p, in the order of transformers."""
        vocabulary = scores.shape[1]
        temperature, top_k, top_p, min_p, draw = self._columns(
            [(*_filters(row.sampling, vocabulary), row.draw()) for row in rows]
        )
        ordered, tokens = scores.sort(dim=1, descending=True, stable=True)
        weights = ordered.sub_(ordered[:, :1].clone()).div_(temperature).exp_()  # the likeliest weighs 1
        cumulative = weights.cumsum(dim=1)
        # Every filter keeps a prefix of the order, so each is the index of the last token that it keeps.
        last = top_k.long() - 1
        last = torch.minimum(last, torch.searchsorted(cumulative, top_p * cumulative.gather(1, last)))
        last = torch.minimum(last, (weights >= min_p).sum(dim=1, keepdim=True) - 1).clamp_(min=0)
        chosen = torch.minimum(last, torch.searchsorted(cumulative, draw * cumulative.gather(1, last)))
        return tokens.gather(1, chosen)[:, 0]


def _filters(sampling: Sampling, vocabulary: int) -> tuple[float, float, float, float]:
    if sampling.greedy:
        return 1, 1, 1, 0
    top_k = min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary
    return sampling.temperature, top_k, sampling.top_p, max(sampling.min_p, _LEAST_WEIGHT)
