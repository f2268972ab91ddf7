"""The limits that the planner sets and that the scheduler and the ranks keep to."""

from msgspec import Struct

from tplocal.core.scheduling.pages import PAGE_TOKENS
from tplocal.core.units import MIB, ceil_div

# Tensors are placed in their arena at multiples of this.
ALIGNMENT_BYTES = 256
# Sampling copies this many rows of logits at a time, which bounds its working memory. A draft's rows fit in one go.
SAMPLING_ROWS = 8
# For the same reason, plain attention masks this many queries at a time,
MASK_ROWS = 256
# and goes head by head where all heads together have more keys than this.
GATHERED_KEYS = 65_536
# The loader holds at most one block for each thread in host memory.
READ_BLOCK_BYTES = 16 * MIB
READ_THREADS = 8
# Repacking takes working memory on the device, before the cache has taken its place.
REPACKING_THREADS = 3
# The plain kernels decode this many packed weights at a time, and each loading thread repacks as many.
DECODED_WEIGHTS = 2 * MIB
# Up to this many rows, a packed product on a GPU may be summed in parts, in float32.
SPLIT_ROWS = 256
# With more rows, it decodes this much of the matrix at a time.
DECODED_BLOCK_BYTES = 64 * MIB
# Pages are held this long after they leave a window, since the next turn resumes a little before this one's end.
TRAILING_PAGES = 2
# transformers reads a prompt this many tokens at a time.
FOREIGN_CHUNK_TOKENS = 512


def window_span(window: int) -> int:
    """The most pages that a decoding sequence holds for its sliding layers."""
    return ceil_div(window, PAGE_TOKENS) + 1 + TRAILING_PAGES


class Capacity(Struct, frozen=True, kw_only=True):
    context: int
    pages: int  # the padding page included
    max_batch: int
    chunk_tokens: int  # the most tokens in one step; at least `max_batch`
    reuses_prefixes: bool = True
    # Sliding layers have pages of their own, which a sequence gives back as they leave its window.
    window: int = 0
    window_pages: int = 0  # the padding page included
    states: int = 0  # of the recurrent layers: one for padding, one for each running sequence, and saved ones
    # The numbers of guesses that a step may verify, and the predicted time of each such step, in plain steps.
    draft_lengths: tuple[int, ...] = ()
    draft_costs: tuple[float, ...] = ()
    has_draft_model: bool = False

    @property
    def all_states(self) -> int:
        """The state after guess i is number `states + i`, until it is known whether the guess was right."""
        return self.states and self.states + max(self.draft_lengths, default=0)

    @property
    def sampled_rows(self) -> int:
        return max(self.max_batch, 1 + max(self.draft_lengths, default=0))

    @property
    def cache_tokens(self) -> int:
        return (self.pages - 1) * PAGE_TOKENS

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, PAGE_TOKENS)

    @property
    def graph_batches(self) -> list[int]:
        """The batch sizes that get a CUDA graph. A decoding step is padded to the next one."""
        sizes = (1, 2, 4, 8, 16, 24, 32, *range(48, self.max_batch, 16))
        return [*(size for size in sizes if size < self.max_batch), self.max_batch]
