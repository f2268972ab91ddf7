"""Everything that crosses a socket between the launcher and the ranks."""

from typing import Literal

from msgspec import Struct

from tplocal.core.checkpoint.headers import StoredTensor
from tplocal.core.errors import Fix, Problem
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.shard import Shard
from tplocal.core.plan.capacity import Capacity
from tplocal.core.sampling import Sampling
from tplocal.core.settings import Dtype

Phase = Literal["starting", "checking", "connecting", "loading", "warming up", "ready"]
FinishReason = Literal["stop", "length", "cancelled"]

# Stands for the token that the previous step sampled for this slot, which is still on the device.
LAST_SAMPLED = -1


# From the launcher to a rank.


class DraftModel(Struct):
    model: ModelDescription
    tensors: dict[str, StoredTensor] | None


class SharedStore(Struct, frozen=True):
    """A part of torchrun's store."""

    address: str
    port: int
    prefix: str


# Where ranks find each other. On one host it is an inherited file.
Rendezvous = int | SharedStore


class Assignment(Struct, kw_only=True, tag=True):
    """A rank's first message."""

    rank: int
    gpu_uuid: str | None
    threads: int
    model: ModelDescription
    shard: Shard
    vocabulary_sizes: list[int]  # of every rank
    tensors: dict[str, StoredTensor] | None  # None asks for random weights
    dtype: Dtype
    capacity: Capacity
    scratch_bytes: int
    pinned_memory: bool
    nccl: bool  # otherwise gloo
    rendezvous: Rendezvous
    step_fds: list[int]  # rank 0 has one for each other rank, and those have one for rank 0
    draft: DraftModel | None = None  # rank 0 holds it whole
    cores: list[int] = []  # those of its card's NUMA node, or none to run anywhere

    @property
    def world_size(self) -> int:
        return len(self.vocabulary_sizes)


class ForeignAssignment(Struct, kw_only=True, tag=True):
    """The first message of the single rank that runs a model through transformers."""

    rank: int = 0
    gpu_uuids: list[str]
    weight_limits: list[int]  # the bytes of weights that each card may take
    threads: int
    folder: str
    vocabulary: int
    dtype: Dtype
    capacity: Capacity
    pinned_memory: bool


AnyAssignment = Assignment | ForeignAssignment


class Submit(Struct, tag=True):
    id: int
    prompt: list[int]
    sampling: Sampling
    seed: int
    max_tokens: int
    stop_tokens: frozenset[int]
    allowed: bytes | None = None  # for the first token. A request that has this waits for an `Allow` after each
    lasting_tokens: int = 0  # a chat's next question will follow on so many tokens of the prompt; 0 if unknown
    fixed_drafts: int | None = None  # for the bench: each step verifies so many blind guesses


class Allow(Struct, tag=True):
    """The tokens that a grammar allows next: a bit for each, the lowest first."""

    id: int
    allowed: bytes


class Cancel(Struct, tag=True):
    id: int


class Measure(Struct, tag=True):
    """Rank 0 passes this on, and every rank answers with `Measured`.

    Without rows it asks for the read rate, in bytes a second; with rows, for the seconds of their bare products.
    """

    rows: int = 0
    head_rows: int = 0


Command = Submit | Allow | Cancel | Measure


# From rank 0 to the other ranks.


class Piece(Struct, array_like=True):
    """Consecutive tokens of one sequence, and the pages that its slot gained."""

    slot: int
    start: int
    tokens: list[int]
    samples: bool
    first_new_page: int
    new_pages: list[int]
    scored_rows: int = 0  # the first rows need logits too, for the log-probabilities of a prompt
    # The last so many tokens are guesses. Such a piece is alone in its step, and each of its rows is sampled.
    drafts: int = 0

    @property
    def decodes(self) -> bool:
        return len(self.tokens) == 1 + self.drafts


class Step(Struct, tag=True):
    """One forward pass. Pieces of a single token come first."""

    pieces: list[Piece]
    vacated_slots: tuple[int, ...] = ()  # since the last step; their state may be dropped
    window_pages: list[tuple[int, int, int]] = []  # a slot, a place in its table, and the page that it gained
    slot_states: list[tuple[int, int]] = []  # a slot, and the recurrent state that it works in from now on
    state_copies: list[tuple[int, int]] = []  # from and to, made in this order before the pass

    @property
    def guesses(self) -> list[int]:
        return self.pieces[0].tokens[1:] if self.pieces[0].drafts else []


Order = Step | Measure


# From a rank to the launcher.


class Progress(Struct, tag=True):
    phase: Phase
    done: int = 0
    total: int = 0


class Choice(Struct, array_like=True):
    token: int
    logprob: float | None = None
    likeliest: list[tuple[int, float]] = []


class Output(Struct, array_like=True):
    id: int
    choice: Choice
    finish: FinishReason | None
    reused_tokens: int
    prompt_scores: list[Choice] | None = None  # with the first token: one for each prompt token but the first


class Load(Struct, frozen=True, array_like=True):
    running: int
    waiting: int
    held_pages: int
    total_pages: int
    preemptions: int
    drafted: int = 0
    accepted: int = 0


class StepDone(Struct, tag=True):
    outputs: list[Output]
    load: Load


class Measured(Struct, tag=True):
    value: float


class Finding(Struct, tag=True):
    problem: Problem


class Crash(Struct, tag=True):
    """A rank's last message. `code` and `remedy` are set where the rank itself knows the cause."""

    summary: str
    traceback: str
    code: str = ""
    remedy: str = ""
    fix: Fix = ()


Report = Progress | StepDone | Measured | Finding | Crash
