"""Who wants a model, and when it may give its memory back."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Demand:
    def __init__(self, timeout: float | None, lock: threading.Condition) -> None:
        """Whoever acts on `lapsed` holds `lock` meanwhile, so that no new user slips in between."""
        self.timeout = self._launch_timeout = math.inf if timeout is None else timeout
        self.users = 0  # those who wait for the model, or are about to submit to it
        self.seen_at = time.monotonic()
        self.draining = False  # another model needs the memory: it lapses once idle, and new users should wait
        self.wake_requested = threading.Event()
        self._lock = lock

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self.users += 1
        try:
            yield
        finally:
            with self._lock:
                self.users -= 1
                self.renew()

    def reset_timeout(self) -> None:
        self.timeout = self._launch_timeout

    def renew(self) -> None:
        self.seen_at = time.monotonic()

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.timeout - (time.monotonic() - self.seen_at))

    def lapsed(self, *, working: bool) -> bool:
        if working or self.users:
            self.renew()
            return False
        return self.draining or not self.seconds_left
