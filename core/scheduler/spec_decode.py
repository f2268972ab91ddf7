"""The scheduler's half of speculative decoding: whether the next step is a round, and with which draft tokens.

Each step takes the shape that promises the most tokens for its measured cost. A probe is a round that is run to learn:
a cost that is unknown or stale, or whether a drafter that was given up on has become right. Probes are paid from a
budget, which bounds the loss where nothing pays.
"""

from bisect import bisect_left
from itertools import accumulate
from math import prod
from operator import mul
from typing import TYPE_CHECKING, NamedTuple

from tplocal.core.protocol.config import SchedulerConfig
from tplocal.core.protocol.requests import Request
from tplocal.core.scheduler.acceptance import DrafterAcceptance, NgramLookup, SequenceEvidence
from tplocal.core.scheduler.step_costs import StepCosts, StepShape

if TYPE_CHECKING:
    from tplocal.core.scheduler.sequence import Sequence

# Costs and rates are estimates, so a round must promise this much more than a plain step.
_MIN_SPEEDUP = 1.03
# The budget, in plain steps. Each step adds this share, and each round what it gained or lost against plain steps.
_PROBE_SHARE = 0.01
_MAX_CREDIT = 1.0
_MAX_DEBT = 8.0
_MIN_CHARGE = 0.1  # or a round that noise has made look free would go on for good
# Leaving rounds makes the device wait for the host, which no step's own time includes.
_WAIT_SECONDS = 0.0003


class SpecDecodeState:
    """One sequence's."""

    def __init__(self, config: SchedulerConfig, request: Request) -> None:
        self.fixed_num_draft_tokens = request.fixed_num_draft_tokens if config.draft_shapes else 0
        self.ngrams = NgramLookup()
        self.drafter_evidence = SequenceEvidence()


class Drafting(NamedTuple):
    num_draft_tokens: int
    use_drafter: bool
    # For each sequence: nothing, or a prediction from `token_ids[-1]` on of the tokens in flight and then the drafts.
    lookups: list[list[int]]


class _Forecast(NamedTuple):
    """The tokens that a batch is expected to get from a round, by the number of drafts."""

    without_drafter: list[float]
    with_drafter: list[float]
    prefer_lookup: list[bool]  # for each sequence: its lookup is likelier than the drafter

    def tokens(self, shape: StepShape) -> float:
        return (self.with_drafter if shape.use_drafter else self.without_drafter)[shape.num_draft_tokens]


class DraftPolicy:
    def __init__(self, config: SchedulerConfig) -> None:
        self._has_drafter = config.has_drafter
        self._batch_sizes = config.cuda_graph_batch_sizes
        # By the number of sequences, the least work first.
        most_seqs = max((batch_size for batch_size, _ in config.draft_shapes), default=0)
        self._rounds = {num_seqs: _round_shapes(config, num_seqs) for num_seqs in range(1, most_seqs + 1)}
        self._costs = StepCosts()
        self._drafter = DrafterAcceptance(max((length for _, length in config.draft_shapes), default=0))
        self._credit = _MAX_CREDIT
        self._round_size = 0  # the sequences of the last step, if that was a round

    def choose(self, sequences: "list[Sequence]", limits: list[int], longest: int) -> Drafting | None:
        """None is a plain step. Sequence i may accept `limits[i]` drafts, and no round may have more than `longest`.

        A choice spends nothing, so the scheduler need not act on it.
        """
        shapes = [shape for shape in self._rounds.get(len(sequences), ()) if shape.num_draft_tokens <= longest]
        if not shapes or not any(limits):
            return None
        fixed = [length for each in sequences if (length := each.spec_decode.fixed_num_draft_tokens) is not None]
        if fixed:
            return self._fixed_drafting(sequences, min(fixed), shapes)

        forecast = self._forecast(sequences, limits, max(shape.num_draft_tokens for shape in shapes))
        shape = self._best_shape(len(sequences), shapes, forecast)
        if not shape.num_draft_tokens:
            return None
        lookups: list[list[int]] = []
        for sequence, prefer_lookup in zip(sequences, forecast.prefer_lookup, strict=True):
            ngrams = sequence.spec_decode.ngrams
            if prefer_lookup or (ngrams.has_match and not shape.use_drafter):
                lookups.append(ngrams.continuation(sequence.token_ids, _lag(sequence) + shape.num_draft_tokens))
            else:
                lookups.append([])
        return Drafting(shape.num_draft_tokens, shape.use_drafter, lookups)

    def record_step(self, num_seqs: int, num_draft_tokens: int, use_drafter: bool, seconds: float) -> None:
        """For every step without a prefill, and before the acceptance of its sequences."""
        if num_seqs not in self._rounds or seconds <= 0:
            return
        shape = plain = self._plain_shape(num_seqs)
        if num_draft_tokens:
            shape = next(each for each in self._rounds[num_seqs] if each[1:] == (num_draft_tokens, use_drafter))
        if self._costs.record(shape, seconds):
            self._credit = _MAX_CREDIT  # any debt was run up at costs that are now in doubt

        self._credit = min(max(self._credit, -_MAX_DEBT) + _PROBE_SHARE, _MAX_CREDIT)
        if plain_cost := self._costs.expected(plain):
            if num_draft_tokens:
                self._credit -= max((self._costs.expected(shape) or 0.0) / plain_cost - 1, _MIN_CHARGE)
            elif self._round_size:
                self._credit -= self._costs.cost_of(_WAIT_SECONDS) / plain_cost
        self._round_size = num_seqs if num_draft_tokens else 0

    def record_acceptance(self, sequence: "Sequence", num_drafted: int, num_accepted: int, by_drafter: bool) -> None:
        """A lookup's rates need none of this: they are learnt from the tokens."""
        if sequence.spec_decode.fixed_num_draft_tokens is not None:  # a benchmark's rounds leave only their costs
            self._credit = _MAX_CREDIT
            return
        self._credit += num_accepted / max(self._round_size, 1)
        if by_drafter:
            self._drafter.record(sequence.spec_decode.drafter_evidence, num_drafted, num_accepted)

    def _plain_shape(self, num_seqs: int) -> StepShape:
        return StepShape(self._batch_sizes[bisect_left(self._batch_sizes, num_seqs)])

    def _fixed_drafting(self, sequences: "list[Sequence]", length: int, shapes: list[StepShape]) -> Drafting | None:
        if all(shape.num_draft_tokens != length for shape in shapes):
            return None
        lookups = [[] if self._has_drafter else _arbitrary_lookup(sequence, length) for sequence in sequences]
        return Drafting(length, self._has_drafter, lookups)

    def _forecast(self, sequences: "list[Sequence]", limits: list[int], longest: int) -> _Forecast:
        # The expected number of sequences that accept each draft, in a round without and with the drafter.
        without_drafter = [0.0] * longest
        with_drafter = [0.0] * longest
        prefer_lookup = []
        for sequence, limit in zip(sequences, limits, strict=True):
            state = sequence.spec_decode
            length = min(limit, longest)
            by_drafter = []
            if self._has_drafter:
                state.drafter_evidence.advance(len(sequence.token_ids))
                by_drafter = _survival(self._drafter.acceptance_rates(state.drafter_evidence, length))

            state.ngrams.update(sequence.token_ids)
            lookup_share = 0.0  # the chance that the device takes the lookup in place of the drafter's tokens
            if state.ngrams.has_match:
                lag = _lag(sequence)
                rates = state.ngrams.acceptance_rates(lag + length)
                on_track = prod(rates[:lag])  # the tokens in flight must follow the match too
                by_lookup = _survival(rates[lag:])
                _add(without_drafter, by_lookup, on_track)
                if sum(by_lookup) > sum(by_drafter):
                    lookup_share = on_track
                    _add(with_drafter, by_lookup, lookup_share)
            _add(with_drafter, by_drafter, 1 - lookup_share)
            prefer_lookup.append(lookup_share > 0)
        num_seqs = float(len(sequences))
        return _Forecast(
            list(accumulate(without_drafter, initial=num_seqs)),
            list(accumulate(with_drafter, initial=num_seqs)),
            prefer_lookup,
        )

    def _best_shape(self, num_seqs: int, shapes: list[StepShape], forecast: _Forecast) -> StepShape:
        costs = self._costs
        plain = self._plain_shape(num_seqs)
        plain_cost = costs.expected(plain)
        if not plain_cost or not costs.optimistic(plain):
            return plain
        # Most matches soon end, so a lookup's first round must also pay for the way back.
        way_back = 0.0 if self._round_size else costs.cost_of(_WAIT_SECONDS)
        rates = {plain: _MIN_SPEEDUP * num_seqs / plain_cost}
        for shape in shapes:
            if cost := costs.expected(shape):
                cost = max(cost, plain_cost)  # whatever noise says
                rates[shape] = forecast.tokens(shape) / (cost if shape.use_drafter else cost + way_back)
        best = max(rates, key=rates.__getitem__)
        if num_seqs / costs.optimistic(plain) > rates[best]:
            return plain
        if self._credit <= 0:
            return best

        # The least work is tried first, since its cost then bounds that of all that contain it.
        for shape in shapes:
            break_even = forecast.tokens(shape) / rates[best] - (0.0 if shape.use_drafter else way_back)
            if shape == best or max(plain_cost, costs.optimistic(shape)) >= break_even:
                continue
            if all(costs.optimistic(other) < break_even for other in shapes if shape.contains(other)):
                return shape
        if best != plain:
            return best

        # Only a round shows whether the drafter has become right. This takes the one that is expected to lose least.
        probes = [shape for shape in shapes if shape.use_drafter]
        return max(probes, key=lambda shape: rates.get(shape, 0.0), default=plain)


def _round_shapes(config: SchedulerConfig, num_seqs: int) -> list[StepShape]:
    """A round is padded to the smallest batch size that has its number of drafts."""
    batch_sizes = {length: size for size, length in sorted(config.draft_shapes, reverse=True) if size >= num_seqs}
    sources = (False, True) if config.has_drafter else (False,)
    shapes = [StepShape(size, length, source) for length, size in batch_sizes.items() for source in sources]
    return sorted(shapes, key=lambda shape: shape.batch_size * (1 + shape.num_draft_tokens))


def _lag(sequence: "Sequence") -> int:
    """The most tokens that the device may be ahead of `token_ids`."""
    return sequence.num_in_flight + sequence.num_unverified


def _arbitrary_lookup(sequence: "Sequence", num_draft_tokens: int) -> list[int]:
    """A benchmark's drafts. They differ, as real ones do: equal tokens would go to the same experts."""
    prompt = sequence.request.prompt
    first = len(sequence.token_ids) * num_draft_tokens
    return [prompt[(first + index) % len(prompt)] for index in range(_lag(sequence) + num_draft_tokens)]


def _survival(rates: list[float]) -> list[float]:
    """The chance that each draft is accepted, from its chance given those before it."""
    return list(accumulate(rates, mul))


def _add(totals: list[float], chances: list[float], weight: float) -> None:
    for index, chance in enumerate(chances):
        totals[index] += weight * chance
