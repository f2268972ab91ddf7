"""How long each shape of decode step takes on this machine, links included, as measured while the engine runs.

A step's time is modelled as `level * cost[shape]`. The level follows whatever slows every shape alike, such as a longer
context or a loaded machine. A shape's cost is sampled only in the first steps after a switch to it, while the level is
still that of the shape before. So shapes that ran minutes apart can be compared. Medians keep outliers out of both.
"""

from collections import deque
from statistics import median_low
from typing import NamedTuple

# With so many samples, a median outvotes a first run or a hiccup.
_SETTLED_SAMPLES = 3
_KEPT_SAMPLES = 9
_SAMPLES_PER_SWITCH = 4
# A cost that has not been seen for so many steps may have fallen, by half for each further `_HALF_LIFE_STEPS`.
_FRESH_STEPS = 128
_HALF_LIFE_STEPS = 512


class StepShape(NamedTuple):
    batch_size: int  # padded
    num_draft_tokens: int = 0
    use_drafter: bool = False

    def contains(self, other: "StepShape") -> bool:
        """Whether it does all of the other's work, and so cannot be quicker."""
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class _Measurement:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self.cost = 0.0
        self.seen_at = 0  # in steps


class StepCosts:
    """Costs have no unit: only their ratios mean anything."""

    def __init__(self) -> None:
        self._measurements: dict[StepShape, _Measurement] = {}
        self._level = 1.0
        self._levels: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self._num_steps = 0
        self._running: StepShape | None = None
        self._switched_at = 0

    def record(self, shape: StepShape, seconds: float) -> None:
        if shape != self._running:
            self._running = shape
            self._switched_at = self._num_steps
        self._num_steps += 1
        if (measurement := self._measurements.get(shape)) is None:
            measurement = self._measurements[shape] = _Measurement()
        elif self._num_steps - measurement.seen_at > _HALF_LIFE_STEPS:
            # One vote is left to the old cost, so that a single slow step does not replace it.
            measurement.samples = deque([measurement.cost], maxlen=_KEPT_SAMPLES)
        measurement.seen_at = self._num_steps

        if self._num_steps - self._switched_at <= _SAMPLES_PER_SWITCH:
            measurement.samples.append(seconds / self._level)
            measurement.cost = median_low(measurement.samples)
        if len(measurement.samples) >= _SETTLED_SAMPLES:
            self._levels.append(seconds / measurement.cost)
            self._level = median_low(self._levels)

    def expected(self, shape: StepShape) -> float | None:
        """None until it has run twice, since a first run is often slow."""
        measurement = self._measurements.get(shape)
        return measurement.cost if measurement and len(measurement.samples) > 1 else None

    def optimistic(self, shape: StepShape) -> float:
        """The least that it might cost by now, which is 0 until its cost has settled."""
        measurement = self._measurements.get(shape)
        if not measurement or len(measurement.samples) < _SETTLED_SAMPLES:
            return 0.0
        age = self._num_steps - measurement.seen_at
        return measurement.cost if age < _FRESH_STEPS else measurement.cost * 0.5 ** (age / _HALF_LIFE_STEPS)

    def cost_of(self, seconds: float) -> float:
        return seconds / self._level
