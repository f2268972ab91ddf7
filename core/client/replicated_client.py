"""One client in front of several replicas, so that no front end needs to know of them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import astuple, replace

from tplocal.core.client.engine_client import EngineClient
from tplocal.core.client.generation import Embeddings, Generation
from tplocal.core.client.metrics import Metrics
from tplocal.core.client.request_defaults import RequestDefaults
from tplocal.core.client.routing import Router
from tplocal.core.errors import InputError, TplocalError
from tplocal.core.launch.events import EventHandler, StatsChanged
from tplocal.core.plan.plan import Plan
from tplocal.core.protocol.reports import SchedulerStats
from tplocal.core.protocol.requests import TOKEN_BYTES, EmbeddingRequest
from tplocal.core.text.codec import Codec


class ReplicatedClient(EngineClient):
    """It has no ranks of its own, and hands each request to the `EngineClient` of a replica that serves."""

    def __init__(
        self,
        plan: Plan,
        codec: Codec,
        emit: EventHandler,
        metrics: Metrics,
        defaults: RequestDefaults,
        earlier: EngineClient | None,
    ) -> None:
        """Host caches outlive a sleep or a restart, and so does what the `earlier` client knew of them."""
        super().__init__(plan, codec, emit, metrics, defaults)
        configs = [each.parallel.scheduler_config for each in plan.replicas]
        cache_tokens = [max(each.cache_tokens, each.host_cache_tokens) for each in configs]
        self._router: Router = earlier._router if isinstance(earlier, ReplicatedClient) else Router(cache_tokens)
        self._serving: dict[int, EngineClient] = {}  # replaced and never changed, so readers need no lock
        self._past = SchedulerStats(0, 0, 0, 0, 0)  # the counters of lost replicas, since a total must not fall
        self._last_loss: TplocalError | None = None
        self._membership = threading.RLock()

    @property
    def serving(self) -> list[int]:
        return sorted(self._serving)

    @property
    def healthy(self) -> bool:
        return self._usable and any(client.healthy for client in self._serving.values())

    @healthy.setter
    def healthy(self, usable: bool) -> None:
        self._usable = usable

    @property
    def open_requests(self) -> int:
        return sum(client.open_requests for client in self._serving.values())

    @property
    def working(self) -> bool:
        return any(client.working for client in self._serving.values())

    def submit(self, prompt: list[int], options: Mapping[str, Any], **details: Any) -> Generation:
        self.check_prompt(prompt)
        return self._hand_over(prompt, len(prompt), lambda client: client.submit(prompt, options, **details))

    def embed(self, request: EmbeddingRequest) -> Embeddings:
        num_tokens = sum(map(len, request.inputs)) // TOKEN_BYTES
        embeddings = self._hand_over((), num_tokens, lambda client: client.embed(request))
        assert isinstance(embeddings, Embeddings)
        return embeddings

    def evict_prefixes(self) -> None:
        for client in self._serving.values():
            client.evict_prefixes()

    def _hand_over(
        self, prompt: Sequence[int], num_tokens: int, submit: Callable[[EngineClient], Generation]
    ) -> Generation:
        """A replica that ends just before it gets the request is passed over."""
        clients = dict(self._serving)
        while clients:
            candidates = [replica for replica, client in clients.items() if client.healthy] or list(clients)
            ticket = self._router.choose(candidates, prompt, num_tokens)
            client = clients.pop(ticket.replica)
            try:
                generation = submit(client)
            except BaseException as error:
                self._router.withdraw(ticket)
                if error is not client._end_cause or not clients:
                    raise
            else:
                self._router.submitted(ticket, generation)
                return generation
        raise self._end_cause or self._last_loss or InputError("The model is still starting.", code="not-ready")

    # The replicas' side.

    def add(self, replica: int, client: EngineClient) -> None:
        with self._membership:
            self._serving = self._serving | {replica: client}
            plans = list(self.plan.replicas)
            plans[replica] = client.plan  # with any fallback that it took
            self.plan = self.plan.with_replicas(plans)
            self.add_up_stats()

    def remove(self, replica: int, cause: TplocalError) -> None:
        with self._membership:
            if client := self._serving.get(replica):
                self._last_loss = cause
                self._serving = {index: each for index, each in self._serving.items() if index != replica}
                counters = replace(client.stats, running=0, waiting=0, held_pages=0, total_pages=0)
                self._past = _total([self._past, counters])
                self.add_up_stats()

    def add_up_stats(self) -> None:
        with self._membership:
            self.stats = stats = _total([self._past, *(client.stats for client in self._serving.values())])
        self._emit(StatsChanged(stats))

    def end(self, cause: TplocalError) -> None:
        super().end(cause)
        for client in self._serving.values():
            client.end(cause)


def _total(stats: Sequence[SchedulerStats]) -> SchedulerStats:
    return SchedulerStats(*map(sum, zip(*map(astuple, stats), strict=True)))
