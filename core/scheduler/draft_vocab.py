"""Which tokens the reduced draft head holds. Its dynamic rows are an LRU cache, which outlives requests."""

from collections import OrderedDict
from collections.abc import Sequence

from tplocal.core.spec.draft_head import UPDATE_BLOCK_ROWS, DraftHeadSpec

# Of a longer prompt, so many tokens of its end are read, and as many spread over the rest.
_SAMPLE_TOKENS = 4096


class DraftVocab:
    def __init__(self, spec: DraftHeadSpec) -> None:
        self._spec = spec
        # From token id to row, least recently used first. At the start, that is the rarest.
        self._rows = OrderedDict((row, row) for row in reversed(range(spec.num_static_rows, spec.num_rows)))
        self._wanted: OrderedDict[int, None] = OrderedDict()  # tokens that wait for a row, the most urgent last

    def note(self, token_ids: Sequence[int]) -> None:
        """Of a prompt, or of a step's outputs."""
        if len(token_ids) > 2 * _SAMPLE_TOKENS:
            stride = len(token_ids) // _SAMPLE_TOKENS
            token_ids = [*token_ids[:-_SAMPLE_TOKENS:stride], *token_ids[-_SAMPLE_TOKENS:]]
        for token_id in dict.fromkeys(token_ids):
            if token_id in self._rows:
                self._rows.move_to_end(token_id)
            elif token_id >= self._spec.num_static_rows:
                self._wanted[token_id] = None
                self._wanted.move_to_end(token_id)
        while len(self._wanted) > len(self._rows):
            self._wanted.popitem(last=False)

    def take_update(self) -> list[tuple[int, int]]:
        """Distinct rows and their new token ids, which every rank must pass to `DraftHead.update`.

        Only a step that drafts needs to ask. What does not fit one block waits for the next call.
        """
        pairs = []
        for _ in range(min(len(self._wanted), UPDATE_BLOCK_ROWS)):
            token_id, _ = self._wanted.popitem()
            _, row = self._rows.popitem(last=False)
            self._rows[token_id] = row
            pairs.append((row, token_id))
        return pairs
