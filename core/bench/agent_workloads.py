"""What a coding agent asks of an engine: small additions to a long prompt, requests side by side, and a cold prefix."""

import statistics
import time
from dataclasses import dataclass, replace

from tplocal.core.bench.workloads import Workload, start
from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.generation import Generation
from tplocal.core.errors import InputError

# A long prompt, a prompt beside a stream, and a prefix that is restored. Each is cut down to what the launch holds.
_GPU_LENGTHS = (100_000, 32_768, 40_000)
_CPU_LENGTHS = (2048, 1024, 1024)
_ADDED_TOKENS = 300
_SHORT_TOKENS = 32
_SHORT_DELAY_SECONDS = 0.5
_TOOL_SECONDS = 0.25  # between an agent's steps
_TIMED_STREAM_TOKENS = 64
_MIN_CONTEXT = 2048
_POLL_SECONDS = 0.001


@dataclass(frozen=True, kw_only=True)
class AgentResult:
    """Times are to the first token. All but that of the added tokens are single runs."""

    long_prompt_tokens: int
    long_prompt_seconds: float
    short_request_seconds: float  # sent during the long prompt
    added_tokens: int
    added_seconds: float
    beside_prompt_tokens: int
    stream_share: float  # of its rate alone, while that prompt is read
    prompt_slowdown: float  # of that prompt, over its time alone
    restored_tokens: int  # 0 without a host cache
    restore_seconds: float | None
    reread_seconds: float | None


def run_agent_bench(engine_client: EngineClient, usual: Workload) -> AgentResult:
    parallel = engine_client.plan.parallel
    config = parallel.scheduler_config
    if config.max_model_len < _MIN_CONTEXT or config.max_num_seqs < 2:
        raise InputError(f"An agent's workloads need a context of {_MIN_CONTEXT:,} tokens, and a batch of two.")
    long, beside, restored = _GPU_LENGTHS if parallel.gpus else _CPU_LENGTHS
    long = min(long, config.max_model_len - _ADDED_TOKENS - 2 * _SHORT_TOKENS)
    beside = min(beside, long, config.cache_tokens // 2)
    restored = min(restored, long, config.host_cache_tokens)
    bench = _Bench(engine_client, replace(usual, output_tokens=2))

    history = bench.prompt(long)
    reading = bench.submit(history)
    time.sleep(_SHORT_DELAY_SECONDS)
    short_request_seconds = _seconds(bench.submit(bench.prompt(_SHORT_TOKENS)))
    long_prompt_seconds = _seconds(reading)
    added = [bench.next_step_seconds(history + bench.prompt(_ADDED_TOKENS)) for _ in range(usual.runs)]
    stream_share, prompt_slowdown = bench.stream_beside_prompt(beside, config.max_model_len // 2 - _SHORT_TOKENS * 2)
    restored_tokens, restore_seconds, reread_seconds = bench.restore(restored) if restored else (0, None, None)
    return AgentResult(
        long_prompt_tokens=long,
        long_prompt_seconds=long_prompt_seconds,
        short_request_seconds=short_request_seconds,
        added_tokens=_ADDED_TOKENS,
        added_seconds=statistics.median(added),
        beside_prompt_tokens=beside,
        stream_share=stream_share,
        prompt_slowdown=prompt_slowdown,
        restored_tokens=restored_tokens,
        restore_seconds=restore_seconds,
        reread_seconds=reread_seconds,
    )


class _Bench:
    def __init__(self, engine_client: EngineClient, workload: Workload) -> None:
        self._client = engine_client
        self._workload = workload

    def prompt(self, num_tokens: int) -> list[int]:
        return replace(self._workload, prompt_tokens=num_tokens).prompt(self._client.plan)

    def submit(self, prompt: list[int]) -> Generation:
        return self._client.submit(prompt, self._workload.options, continues=True)

    def next_step_seconds(self, prompt: list[int]) -> float:
        """With the launcher's checks of the prompt, which count at this length."""
        time.sleep(_TOOL_SECONDS)
        began = time.perf_counter()
        generation = self.submit(prompt)
        return generation.submitted_at - began + _seconds(generation)

    def stream_beside_prompt(self, prompt_tokens: int, stream_tokens: int) -> tuple[float, float]:
        alone_seconds = _seconds(self.submit(self.prompt(prompt_tokens)))
        prompt = self.prompt(prompt_tokens)
        stream = start(self._client, replace(self._workload, prompt_tokens=_SHORT_TOKENS, output_tokens=stream_tokens))
        while len(stream.tokens) < _TIMED_STREAM_TOKENS and self._client.open_requests:
            time.sleep(_POLL_SECONDS)
        alone_rate = stream.tokens_per_second
        earlier_tokens = len(stream.tokens)
        seconds = _seconds(self.submit(prompt))
        rate = (len(stream.tokens) - earlier_tokens) / seconds
        stream.cancel()
        return rate / (alone_rate or rate), seconds / alone_seconds

    def restore(self, prompt_tokens: int) -> tuple[int, float, float]:
        """The tokens that came back from host RAM, the time that took, and the time that reading them had taken."""
        prompt = self.prompt(prompt_tokens)
        reread_seconds = _seconds(self.submit(prompt))
        time.sleep(_TOOL_SECONDS)
        self._client.evict_prefixes()
        time.sleep(_TOOL_SECONDS)
        again = self.submit(prompt).wait()
        return again.cached_tokens, _seconds(again), reread_seconds


def _seconds(generation: Generation) -> float:
    return generation.wait().first_token_seconds or 0.0
