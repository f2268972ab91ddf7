"""How likely draft tokens are to be accepted: those of an n-gram lookup, and those of a drafter."""

import sys

# The longest of these that the text has had before is followed.
_NGRAM_SIZES = (2, 4, 8, 16)
# Priors: how often a match of 2, 4, 8 and 16 or more tokens goes on.
_NGRAM_ACCEPTANCE = (0.2, 0.5, 0.7, 0.85)
# Those rates are exponential moving averages with this weight.
_EMA_WEIGHT = 0.08

# Until the first rounds show otherwise, a drafter is taken to be right so often.
_DRAFTER_ACCEPTANCE = 0.7
# A prior counts as so many draft tokens.
_LAUNCH_PRIOR_WEIGHT = 2
_SEQUENCE_PRIOR_WEIGHT = 4
_DEPTH_PRIOR_WEIGHT = 8
# Evidence fades by this factor: a sequence's with each of its tokens, and the launch's with each round.
_SEQUENCE_DECAY = 1 - 1 / 32
_LAUNCH_DECAY = 1 - 1 / 512


class NgramLookup:
    """Prompt lookup decoding: the text is expected to go on as it did after the latest match of its last n-gram.

    A prediction is scored against the next token whether or not a step verified it, so backing off costs nothing.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which str.rfind searches without an index
        self._match_end = 0  # the position of the predicted token
        self._match_len = 0
        self._rates = list(_NGRAM_ACCEPTANCE)

    @property
    def has_match(self) -> bool:
        return self._match_len > 0

    def update(self, token_ids: list[int]) -> None:
        """A search may read the whole text, so there is only one, however many tokens are new."""
        new_token_ids = token_ids[len(self._text) :]
        self._text += "".join(map(_character, new_token_ids))
        for token_id in new_token_ids:
            if not self.has_match:
                break
            predicted = token_ids[self._match_end] == token_id
            bucket = _bucket(self._match_len)
            self._rates[bucket] += _EMA_WEIGHT * (float(predicted) - self._rates[bucket])
            self._match_end += 1
            self._match_len = self._match_len + 1 if predicted else 0
        if new_token_ids and not self.has_match:
            self._search()

    def acceptance_rates(self, num_tokens: int) -> list[float]:
        """For each further token of the match, given that those before it were right."""
        return [self._rates[_bucket(self._match_len + index)] for index in range(num_tokens)]

    def continuation(self, token_ids: list[int], num_tokens: int) -> list[int]:
        """A match near the end of the text repeats itself."""
        cycle = token_ids[self._match_end : self._match_end + num_tokens]
        return [cycle[index % len(cycle)] for index in range(num_tokens)]

    def _search(self) -> None:
        end = len(self._text) - 1
        for size in _NGRAM_SIZES:
            if (start := self._text.rfind(self._text[-size:], 0, end)) < 0:
                break
            self._match_end = end = start + size
            self._match_len = size


class Evidence:
    """Fading counts of the draft tokens that were put to the test, and of those that passed."""

    def __init__(self) -> None:
        self.trials = 0.0
        self.hits = 0.0

    def fade(self, factor: float) -> None:
        self.trials *= factor
        self.hits *= factor

    def rate(self, prior: float, prior_weight: float) -> float:
        return (self.hits + prior * prior_weight) / (self.trials + prior_weight)


class SequenceEvidence(Evidence):
    """It fades with the text and not with rounds, so that after a long pause one good probe is believed."""

    def __init__(self) -> None:
        super().__init__()
        self._num_tokens = 0

    def advance(self, num_tokens: int) -> None:
        self.fade(_SEQUENCE_DECAY ** (num_tokens - self._num_tokens))
        self._num_tokens = num_tokens


class DrafterAcceptance:
    """What a launch has learnt of its drafter, across requests.

    Given the drafts before it, a sequence's draft is accepted at the sequence's own rate times a factor for its depth.
    The rate is the text's, and starts from the launch's mean. The factors are the drafter's: one trained a token ahead
    falls off with depth. A depth that goes unused drifts back to 1, and so earns another try.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self._first_drafts = Evidence()
        self._prior = _DRAFTER_ACCEPTANCE
        # From the second draft on. A trial counts as the hit that a first draft would have expected.
        self._depths = [Evidence() for _ in range(max_draft_tokens - 1)]
        self._factors = [1.0] * max_draft_tokens

    def acceptance_rates(self, sequence: SequenceEvidence, num_tokens: int) -> list[float]:
        """For each draft, given that those before it were accepted."""
        rate = sequence.rate(self._prior, _SEQUENCE_PRIOR_WEIGHT)
        return [min(rate * factor, 1.0) for factor in self._factors[:num_tokens]]

    def record(self, sequence: SequenceEvidence, num_drafted: int, num_accepted: int) -> None:
        rate = sequence.rate(self._prior, _SEQUENCE_PRIOR_WEIGHT)
        num_tested = min(num_drafted, num_accepted + 1)  # nothing is learnt of those after a rejection
        sequence.trials += sum(self._factors[:num_tested])
        sequence.hits += num_accepted

        self._first_drafts.fade(_LAUNCH_DECAY)
        self._first_drafts.trials += 1
        self._first_drafts.hits += min(num_accepted, 1)
        self._prior = self._first_drafts.rate(_DRAFTER_ACCEPTANCE, _LAUNCH_PRIOR_WEIGHT)
        for depth, evidence in enumerate(self._depths, start=1):
            evidence.fade(_LAUNCH_DECAY)
            if depth < num_tested:
                evidence.trials += rate
            if depth < num_accepted:
                evidence.hits += 1
            self._factors[depth] = evidence.rate(1.0, _DEPTH_PRIOR_WEIGHT)


def _character(token_id: int) -> str:
    return chr(token_id % (sys.maxunicode + 1))


def _bucket(match_len: int) -> int:
    return min(match_len.bit_length() - 2, len(_NGRAM_ACCEPTANCE) - 1)
