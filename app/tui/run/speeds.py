"""The speeds that the run screen sets beside the plan's, taken from an instance's statuses as they come."""

from collections import deque

from tplocal.app.instance.protocol import Status
from tplocal.app.render.wording import format_speed

_KEPT_SAMPLES = 240
# A shorter prompt's time is mostly the overhead of one step.
_TIMED_PROMPT_TOKENS = 256
_NOTABLE_TOKENS_PER_STEP = 1.05


class Speeds:
    def __init__(self) -> None:
        self.status = Status(model="")
        self.throughput: deque[float] = deque(maxlen=_KEPT_SAMPLES)  # of all requests together
        self.answer: float | None = None  # of the oldest answer under way, or else of the latest
        self.prompt: float | None = None  # of the latest long one

    def note(self, status: Status) -> None:
        if status.state != "ready":
            self.throughput.clear()
            self.answer = self.prompt = None
        else:
            if status.sample != self.status.sample:
                self.throughput.append(status.tokens_per_second)
            self._note_requests(status)
        self.status = status

    def _note_requests(self, status: Status) -> None:
        if status.requests is None:  # an older instance tells only the sum
            if status.load and status.load.running and status.tokens_per_second:
                self.answer = status.tokens_per_second / status.load.running
            return
        self.answer = next(filter(None, (each.tokens_per_second for each in status.requests)), self.answer)
        long = (each for each in status.requests if each.prefilled_tokens - each.cached_tokens >= _TIMED_PROMPT_TOKENS)
        self.prompt = next(filter(None, (each.prompt_tokens_per_second for each in long)), self.prompt)

    @property
    def planned_answer(self) -> str:
        """Empty if the instance does not tell it."""
        return "-".join(dict.fromkeys(map(format_speed, self.status.planned_tokens_per_second)))

    @property
    def speculates(self) -> bool:
        return self.status.tokens_per_step >= _NOTABLE_TOKENS_PER_STEP
