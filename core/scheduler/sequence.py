"""One request, as the scheduler tracks it."""

from tplocal.core.protocol.reports import FinishReason, SampledToken
from tplocal.core.protocol.requests import Request
from tplocal.core.scheduler.page_pool import page_hash
from tplocal.core.scheduler.spec_decode import SpecDecodeState
from tplocal.core.spec.cache import PAGE_TOKENS


class Sequence:
    def __init__(self, request: Request, spec_decode: SpecDecodeState) -> None:
        self.request = request
        self.spec_decode = spec_decode
        self.token_ids = list(request.prompt)
        self.num_in_flight = 0  # tokens that a queued step will sample and that have not been read back yet
        self.num_cached_tokens: int | None = None  # the prefix cache hit, settled at the first admission
        self.finished = False
        self.grammar_bitmask = request.grammar_bitmask  # used up by the step that samples
        # The number of output tokens from which each needs a bitmask.
        self.constrained_from = request.constrained_from if request.grammar_bitmask is None else 0
        self.prompt_logprobs: list[SampledToken] = []

        # Valid while the sequence runs.
        self.slot = -1  # its row in the block tables and in all other per-sequence state on the ranks
        self.num_computed_tokens = 0  # once every queued step has run. Unverified draft tokens do not count
        self.num_published_pages = 0  # those offered to the prefix cache
        self.resume_points: list[int] = []  # in pages: where another prompt is likely to branch off
        self.latest_snapshot = b""  # the hash under which its output's recurrent state was last saved

        self._page_hashes: list[bytes] = []

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_in_flight

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - len(self.request.prompt)

    @property
    def num_full_pages(self) -> int:
        """Those whose tokens are all computed and known."""
        return min(self.num_computed_tokens, len(self.token_ids)) // PAGE_TOKENS

    @property
    def num_unconstrained_tokens(self) -> int:
        """How many more tokens it may sample without a bitmask."""
        limit = self.request.max_tokens
        if self.constrained_from is not None:
            limit = min(limit, self.constrained_from)
        return limit - self.num_output_tokens

    @property
    def awaits_grammar(self) -> bool:
        constrained = self.constrained_from is not None and self.num_output_tokens >= self.constrained_from
        return constrained and self.grammar_bitmask is None

    @property
    def missing_prompt_logprobs(self) -> range:
        """The positions whose logits are still wanted for them."""
        wanted = self.request.sampling_params.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), len(self.request.prompt) - 1 if wanted else 0)

    def page_hash(self, index: int) -> bytes:
        while len(self._page_hashes) <= index:
            start = len(self._page_hashes) * PAGE_TOKENS
            parent = self._page_hashes[-1] if self._page_hashes else b""
            self._page_hashes.append(page_hash(parent, self.token_ids[start : start + PAGE_TOKENS]))
        return self._page_hashes[index]

    def append(self, token_id: int) -> FinishReason | None:
        if token_id < 0:  # the sampler's mark for logits that are not finite
            return "error"
        self.token_ids.append(token_id)
        if token_id in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.token_ids) - len(self.request.prompt) >= self.request.max_tokens else None
