"""The counters and histograms of one session's requests, under vLLM's names so that its dashboards work."""

import threading
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from tplocal.core.client.generation import Generation

_SECONDS = [round(scale * step, 6) for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)]
_TOKENS = [scale * step for scale in (1, 10, 100, 1000, 10_000, 100_000) for step in (1, 2, 5)]
_TOKENS_PER_STEP = [1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 8]


class Metrics:
    """They outlast a sleep. Only supervisors' threads record, one for each replica."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._model_name = model_name
        self._counting = threading.Lock()
        # For the status panel, since a Prometheus counter is not meant to be read back.
        self.generated_tokens = 0
        self.answer_steps = 0  # a step counts once for each answer in it
        self.latest_first_token_seconds: float | None = None

        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._generation_tokens = self._counter("generation_tokens", "Generated tokens.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked for in the cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        success = Counter(
            "vllm:request_success", "Finished requests.", ["model_name", "finished_reason"], registry=self.registry
        )
        self._success = {reason: success.labels(model_name, reason) for reason in ("stop", "length")}

        self._ttft = self._histogram("time_to_first_token_seconds", "From the submission to the first token.", _SECONDS)
        self._tpot = self._histogram(
            "request_time_per_output_token_seconds", "A request's mean time between tokens.", _SECONDS
        )
        self._e2e_latency = self._histogram(
            "e2e_request_latency_seconds", "From the submission to the last token.", _SECONDS
        )
        self._prompt_lengths = self._histogram("request_prompt_tokens", "The lengths of prompts.", _TOKENS)
        self._output_lengths = self._histogram("request_generation_tokens", "The lengths of answers.", _TOKENS)
        self._tokens_per_step = self._histogram(
            "request_tokens_per_step", "An answer's mean tokens a step.", _TOKENS_PER_STEP, prefix="tplocal"
        )

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"vllm:{name}", description, ["model_name"], registry=self.registry).labels(self._model_name)

    def _histogram(self, name: str, description: str, buckets: Sequence[float], prefix: str = "vllm") -> Histogram:
        histogram = Histogram(f"{prefix}:{name}", description, ["model_name"], registry=self.registry, buckets=buckets)
        return histogram.labels(self._model_name)

    def record_embeddings(self, request: Generation) -> None:
        """Call once it has all its vectors."""
        self._prompt_tokens.inc(request.prompt_tokens)
        self._prompt_lengths.observe(request.prompt_tokens)
        self._e2e_latency.observe(request.seconds)
        self._success["stop"].inc()

    def record_token(self, generation: Generation) -> None:
        """Call after the generation has received each token."""
        with self._counting:
            self.generated_tokens += 1
            if not generation.mid_step:
                self.answer_steps += 1
        self._generation_tokens.inc()
        if len(generation.tokens) == 1:
            self.latest_first_token_seconds = generation.seconds
            self._ttft.observe(generation.seconds)
            self._prompt_tokens.inc(generation.prompt_tokens)
            self._cache_queries.inc(generation.prompt_tokens)
            self._cache_hits.inc(generation.cached_tokens)
        if generation.finish_reason in ("stop", "length"):
            self._e2e_latency.observe(generation.seconds)
            self._prompt_lengths.observe(generation.prompt_tokens)
            self._output_lengths.observe(len(generation.tokens))
            if generation.tokens_per_second:
                self._tpot.observe(1 / generation.tokens_per_second)
            if generation.tokens_per_step:
                self._tokens_per_step.observe(generation.tokens_per_step)
            self._success[generation.finish_reason].inc()
