"""Which tokens the reduced draft head holds, beyond its static rows. The choice outlives requests.

Some rows are an LRU cache of the tokens that prompts and answers have used. The others are pinned, and are shared
among scripts in proportion to their recent use. A script fills its share with its lowest ids, which BPE made its most
frequent, so a few sentences of Russian bring in the Russian tokens that have not occurred yet.
"""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tplocal.core.spec.draft_head import UPDATE_BLOCK_ROWS, DraftHeadSpec

# Of a longer prompt, so many tokens of its end are read, and as many spread over the rest.
_SAMPLE_TOKENS = 4096
# Uses are halved whenever they sum to this, so that a change of language is followed.
_MAX_USES = 8192
# The rows that the head is loaded with count as this much use.
_INITIAL_USES = 32
# Pinned rows pass between scripts in this many lots, and only to one that uses its rows so many times as much.
_NUM_LOTS = 96
_LOTS_PER_UPDATE = 4
_HYSTERESIS = 1.5
# An update is dozens of launches however few rows it has, so one with fewer than a lot is followed by a pause.
PAUSE_ROUNDS = 15


@dataclass(slots=True)
class _Script:
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # ascending, without the static ones
    num_pinned: int = 0  # the first so many
    uses: float = 0


class DraftVocab:
    def __init__(self, spec: DraftHeadSpec) -> None:
        self._spec = spec
        # From token id to row. The least recently used is first, which at the start is the rarest.
        self._evictable = OrderedDict((row, row) for row in reversed(range(spec.num_static_rows, spec.num_rows)))
        self._pinned: dict[int, int] = {}
        self._wanted: OrderedDict[int, None] = OrderedDict()  # used tokens that wait for a row, the latest last
        self._update: dict[int, int] = {}  # from row to token id
        self._script_of = b""
        self._scripts: dict[int, _Script] = defaultdict(_Script)
        self._total_uses = 0.0
        self._lot_rows = max(1, spec.num_script_rows // _NUM_LOTS)
        self._is_balanced = True
        self._pause = 0  # the rounds left of it

    def set_scripts(self, script_of: bytes) -> None:
        """Once, with a byte for each token id. Without it, all dynamic rows are LRU."""
        first = self._spec.num_static_rows
        self._script_of = script_of[: self._spec.vocab_size]
        for token_id, script in enumerate(self._script_of[first:], first):
            self._scripts[script].token_ids.append(token_id)
        for script in self._script_of[first : first + self._spec.num_script_rows]:
            self._pin(self._scripts[script])
            self._scripts[script].uses += _INITIAL_USES / self._spec.num_script_rows

    def note(self, token_ids: Sequence[int]) -> None:
        """Of a prompt, or of a step's outputs."""
        if len(token_ids) > 2 * _SAMPLE_TOKENS:
            stride = len(token_ids) // _SAMPLE_TOKENS
            token_ids = [*token_ids[:-_SAMPLE_TOKENS:stride], *token_ids[-_SAMPLE_TOKENS:]]
        first = self._spec.num_static_rows
        for token_id in dict.fromkeys(token_ids):
            if token_id >= first:
                self._use(token_id)
        while len(self._wanted) > len(self._evictable):
            self._wanted.popitem(last=False)
        if self._total_uses > _MAX_USES:
            self._total_uses /= 2
            for script in self._scripts.values():
                script.uses /= 2

    def take_update(self) -> list[tuple[int, int]]:
        """Distinct rows and their new token ids, which every rank must pass to `DraftHead.update`.

        Only a step that drafts needs to ask. A large change is spread over several calls, and small ones are
        gathered.
        """
        if self._pause and len(self._wanted) < self._lot_rows:
            self._pause -= 1
            return []
        for _ in range(_LOTS_PER_UPDATE):
            self._is_balanced = self._is_balanced or not self._pass_lot()
        for _ in range(min(len(self._wanted), UPDATE_BLOCK_ROWS)):
            token_id, _ = self._wanted.popitem()
            self._evictable[token_id] = self._evict_for(token_id)
        pairs = list(self._update.items())
        self._update.clear()
        self._pause = PAUSE_ROUNDS if 0 < len(pairs) < self._lot_rows else 0
        return pairs

    def _use(self, token_id: int) -> None:
        if token_id < len(self._script_of):
            self._scripts[self._script_of[token_id]].uses += 1
            self._total_uses += 1
        if token_id in self._evictable:
            self._evictable.move_to_end(token_id)
        elif token_id not in self._pinned:
            self._wanted[token_id] = None
            self._wanted.move_to_end(token_id)
            self._is_balanced = False

    def _pass_lot(self) -> bool:
        """From the script that uses its rows least to the one that would use them most, as D'Hondt's method would."""
        takers = [each for each in self._scripts.values() if each.num_pinned < len(each.token_ids)]
        givers = [each for each in self._scripts.values() if each.num_pinned]
        if not (takers and givers):
            return False
        taker = max(takers, key=lambda each: each.uses / (each.num_pinned + self._lot_rows))
        giver = min(givers, key=lambda each: each.uses / each.num_pinned)
        if taker.uses / (taker.num_pinned + self._lot_rows) <= _HYSTERESIS * giver.uses / giver.num_pinned:
            return False
        for _ in range(min(self._lot_rows, giver.num_pinned, len(taker.token_ids) - taker.num_pinned)):
            self._unpin(giver)
            self._pin(taker)
        return True

    def _pin(self, script: _Script) -> None:
        token_id = script.token_ids[script.num_pinned]
        script.num_pinned += 1
        self._wanted.pop(token_id, None)
        is_held = token_id in self._evictable
        self._pinned[token_id] = self._evictable.pop(token_id) if is_held else self._evict_for(token_id)

    def _unpin(self, script: _Script) -> None:
        """Its rarest token keeps its row, but is the next to be evicted."""
        script.num_pinned -= 1
        token_id = script.token_ids[script.num_pinned]
        self._evictable[token_id] = self._pinned.pop(token_id)
        self._evictable.move_to_end(token_id, last=False)

    def _evict_for(self, token_id: int) -> int:
        _, row = self._evictable.popitem(last=False)
        self._update[row] = token_id
        return row
