"""How long each shape of decode step takes on this machine, links included, as measured while the engine runs.

A step's time is modelled as `level * cost[shape]`. The level follows whatever slows every shape alike, such as a longer
context or a loaded machine. A shape's cost is sampled only in the first steps after a switch to it, while the level is
still that of the shape before. So shapes that ran minutes apart can be compared.
"""

from collections import deque
from typing import NamedTuple

# Of so many samples, one is likely to be neither a first run nor a hiccup.
_SETTLED_SAMPLES = 3
_KEPT_SAMPLES = 9
_SAMPLES_PER_SWITCH = 4
# A cost that has not been seen for so many steps may have fallen, by half for each further `_HALF_LIFE_STEPS`.
_FRESH_STEPS = 128
_HALF_LIFE_STEPS = 512
# A short slow spell may have covered all of a single visit, so what that found ages this much faster.
_SINGLE_VISIT_AGEING = 8
# A level that falls by this factor ends a slow spell, which shapes sampled in it may have taken for their own cost.
_UPSET_FACTOR = 1.5
_MIN_STEPS_BETWEEN_UPSETS = 256  # or a machine whose load comes and goes would do nothing but measure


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

    def doubt(self) -> None:
        """One vote is left to the old cost, so that a single slow step does not replace it."""
        self.samples = deque([self.cost], maxlen=_KEPT_SAMPLES)


class StepCosts:
    """Costs have no unit: only their ratios mean anything."""

    def __init__(self) -> None:
        self._measurements: dict[StepShape, _Measurement] = {}
        self._level = self._peak_level = 1.0
        self._levels: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self._num_steps = 0
        self._running: StepShape | None = None
        self._switched_at = 0
        self._next_upset_at = 0

    def record(self, shape: StepShape, seconds: float) -> bool:
        """True if the level has fallen so far that all other shapes must be measured again."""
        if shape != self._running:
            self._running = shape
            self._switched_at = self._num_steps
        self._num_steps += 1
        if (measurement := self._measurements.get(shape)) is None:
            measurement = self._measurements[shape] = _Measurement()
        elif self._num_steps - measurement.seen_at > _HALF_LIFE_STEPS:
            measurement.doubt()
        measurement.seen_at = self._num_steps

        if self._num_steps - self._switched_at <= _SAMPLES_PER_SWITCH:
            measurement.samples.append(seconds / self._level)
            measurement.cost = _typical(measurement.samples)
        if len(measurement.samples) >= _SETTLED_SAMPLES:
            self._levels.append(seconds / measurement.cost)
            self._level = _typical(self._levels)
            self._peak_level = max(self._peak_level, self._level)
        if self._level * _UPSET_FACTOR > self._peak_level or self._num_steps < self._next_upset_at:
            return False
        self._next_upset_at = self._num_steps + _MIN_STEPS_BETWEEN_UPSETS
        self._peak_level = self._level
        for other in self._measurements.values():
            if other is not measurement:
                other.doubt()
        return True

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
        if len(measurement.samples) <= _SAMPLES_PER_SWITCH:
            age *= _SINGLE_VISIT_AGEING
        return measurement.cost if age < _FRESH_STEPS else measurement.cost * 0.5 ** (age / _HALF_LIFE_STEPS)

    def cost_of(self, seconds: float) -> float:
        return seconds / self._level


def _typical(samples: deque[float]) -> float:
    """The lower tertile, since an outlier is a slow step and never a quick one."""
    return sorted(samples)[(len(samples) - 1) // 3]
