"""What a shard keeps of its sequences: full histories, windows and recurrent states."""

import math
from dataclasses import dataclass

from tplocal.core.families.description import Attention, DeltaNet, ModelDescription
from tplocal.core.families.shard import Shard, Spans
from tplocal.core.plan.capacity import Capacity
from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import round_up

# Each part of a state starts at a multiple of 16 bytes, which kernels load fastest.
_ALIGNED_FLOATS = 4


def state_floats(mixer: DeltaNet, spans: Spans) -> list[int]:
    """For each of `state_shapes`."""
    return [round_up(math.prod(shape), _ALIGNED_FLOATS) for shape in mixer.state_shapes(spans.kv_heads.size)]


@dataclass(frozen=True)
class CacheSizes:
    """In bytes."""

    token: int = 0
    window_token: int = 0
    state: int = 0

    def total(self, capacity: Capacity) -> int:
        pages = capacity.pages * self.token + capacity.window_pages * self.window_token
        return pages * PAGE_TOKENS + capacity.all_states * self.state


def cache_sizes(model: ModelDescription, shard: Shard, dtype_bytes: int) -> CacheSizes:
    full = sliding = state = 0
    for layer, spans in zip(model.layers, shard.layers, strict=True):
        if not isinstance(mixer := layer.token_mixer, Attention):
            state += 4 * sum(state_floats(mixer, spans))
        elif mixer.cache_of is None:
            # In FP8, each head has a byte for its exponent.
            size = 2 * spans.kv_heads.size * (mixer.head_dim + 1 if model.fp8_cache else mixer.head_dim * dtype_bytes)
            full, sliding = (full, sliding + size) if mixer.window else (full + size, sliding)
    return CacheSizes(full, sliding, state)
