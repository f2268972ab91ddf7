"""The scheduler's half of speculative decoding: n-gram lookup, acceptance rates, and how many tokens to draft."""

import sys
from collections.abc import Iterator
from itertools import accumulate, count, islice, repeat
from operator import mul

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.requests import Request

# The costs are predictions, so a draft must promise this much more than a plain step.
_MIN_SPEEDUP = 1.1
# The longest of these that the text has had before is followed.
_NGRAM_SIZES = (2, 4, 8, 16)
# Priors: how often a match of 2, 4, 8 and 16 or more tokens goes on, and how often a draft model is right.
_NGRAM_ACCEPTANCE = (0.2, 0.5, 0.7, 0.85)
_DRAFT_MODEL_ACCEPTANCE = 0.7
# The rates are exponential moving averages with this weight.
_EMA_WEIGHT = 0.08
# A draft model that is not used drifts back to its prior at this pace, and so earns another try.
_RECOVERY_WEIGHT = 0.004
# Of tokens that arrive together, such as a prompt's, only the last so many are scored.
_SCORED_TOKENS = 16


class NgramLookup:
    """Prompt lookup decoding: the text is expected to go on as it did after the latest match of its last n-gram.

    A prediction is scored against the next token whether or not a step verified it, so backing off costs nothing.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which str.rfind searches without an index
        self._match_end = 0  # the position of the predicted token
        self._match_len = 0
        self._rates = list(_NGRAM_ACCEPTANCE)

    def update(self, token_ids: list[int]) -> None:
        if skipped := token_ids[len(self._text) : -_SCORED_TOKENS]:
            self._text += "".join(map(_character, skipped))
            self._match_len = 0
        for token_id in token_ids[len(self._text) :]:
            self._text += _character(token_id)
            predicted = bool(self._match_len) and token_ids[self._match_end] == token_id
            if self._match_len:
                bucket = _bucket(self._match_len)
                self._rates[bucket] = _moving_average(self._rates[bucket], predicted)
            if predicted:
                self._match_end += 1
                self._match_len += 1
            else:
                self._search()

    def acceptance_rates(self) -> Iterator[float]:
        """For each further draft token, given that those before it were accepted."""
        return (self._rates[_bucket(length)] for length in count(self._match_len)) if self._match_len else repeat(0.0)

    def record(self, num_drafted: int, num_accepted: int) -> None:
        """`update` learns this from the tokens."""

    def continuation(self, token_ids: list[int], num_tokens: int) -> list[int]:
        """A match near the end of the text repeats itself."""
        cycle = token_ids[self._match_end : self._match_end + num_tokens]
        return [cycle[index % len(cycle)] for index in range(num_tokens)]

    def _search(self) -> None:
        self._match_end = self._match_len = 0
        end = len(self._text) - 1
        for size in _NGRAM_SIZES:
            if (start := self._text.rfind(self._text[-size:], 0, end)) < 0:
                break
            self._match_end = end = start + size
            self._match_len = size


class _DraftModelAcceptance:
    def __init__(self) -> None:
        self._rate = _DRAFT_MODEL_ACCEPTANCE
        self._num_tokens = 0

    def update(self, token_ids: list[int]) -> None:
        if self._rate < _DRAFT_MODEL_ACCEPTANCE and len(token_ids) > self._num_tokens:
            self._rate += _RECOVERY_WEIGHT * (_DRAFT_MODEL_ACCEPTANCE - self._rate)
        self._num_tokens = len(token_ids)

    def acceptance_rates(self) -> Iterator[float]:
        return repeat(self._rate)

    def record(self, num_drafted: int, num_accepted: int) -> None:
        for _ in range(num_accepted):
            self._rate = _moving_average(self._rate, True)
        if num_accepted < num_drafted:
            self._rate = _moving_average(self._rate, False)


class SpecDecodeState:
    """One sequence's. It reads no clock, so a seeded request that runs alone takes the same steps every time."""

    def __init__(self, scheduler_config: SchedulerConfig, request: Request) -> None:
        self._costs = dict(zip(scheduler_config.draft_lengths, scheduler_config.draft_costs, strict=True))
        self._request = request
        self.ngrams = NgramLookup()
        self.acceptance = _DraftModelAcceptance() if scheduler_config.has_draft_model else self.ngrams

    def num_draft_tokens(self, token_ids: list[int], room: int) -> int:
        """The draft length with the highest expected speed-up, which may be 0. A step may give `room` tokens."""
        request = self._request
        lengths = [length for length in self._costs if length < room]
        if request.fixed_num_draft_tokens is not None:
            return request.fixed_num_draft_tokens if request.fixed_num_draft_tokens in lengths else 0
        if not lengths:
            return 0
        self.acceptance.update(token_ids)
        accepted = list(islice(accumulate(self.acceptance.acceptance_rates(), mul), max(lengths)))
        speedups = {0: _MIN_SPEEDUP} | {
            length: (1 + sum(accepted[:length])) / self._costs[length] for length in lengths
        }
        return max(speedups, key=speedups.__getitem__)


def _moving_average(rate: float, accepted: bool) -> float:
    return rate + _EMA_WEIGHT * (float(accepted) - rate)


def _character(token_id: int) -> str:
    return chr(token_id % (sys.maxunicode + 1))


def _bucket(match_len: int) -> int:
    return min(match_len.bit_length() - 2, len(_NGRAM_ACCEPTANCE) - 1)
