"""What the layers ask of a set of kernels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from tplocal.core.families.description import Activation, Code
from tplocal.core.messages import Piece
from tplocal.core.scheduling.pages import PAGE_TOKENS


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, one to a row. All tensors are int32."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    page_table: Tensor  # [slots, pages of one sequence]
    single_rows: int  # this many leading rows are each a whole piece
    chunk_edges: Tensor  # longer piece i has the rows from chunk_edges[i] up to chunk_edges[i + 1]
    longest_chunk: int
    pieces: list[Piece]  # read by the plain kernels only, so a CUDA graph does not depend on it

    @cached_property
    def write_rows(self) -> Tensor:
        """The cache row of each token."""
        pages = self.page_table[self.slots, self.positions // PAGE_TOKENS]
        return pages.long() * PAGE_TOKENS + self.positions % PAGE_TOKENS

    @cached_property
    def history_rows(self) -> list[Tensor]:
        """For each piece, the cache rows of its sequence up to the piece's end."""
        within_page = torch.arange(PAGE_TOKENS, device=self.page_table.device)
        rows = []
        for piece in self.pieces:
            end = piece.start + len(piece.tokens)
            pages = self.page_table[piece.slot, : end // PAGE_TOKENS + 1, None]
            rows.append((pages.long() * PAGE_TOKENS + within_page).flatten()[:end])
        return rows


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, each [pages * PAGE_TOKENS, KV heads, head size]."""

    keys: Tensor
    values: Tensor
    # With these, keys and values are FP8 bytes, to be multiplied by 2 ** (exponent - 127). Each is [rows, KV heads].
    key_exponents: Tensor | None = None
    value_exponents: Tensor | None = None


@dataclass(frozen=True)
class PackedMatrix:
    """The weight at a row and an input is (code - zero) * scale.

    The inputs are packed in chunks of 128. A chunk has W words, 32 for 4 bits and 64 for 8, and field f of word w,
    counted from the lowest bits, holds input f * W + w. So one shift and one mask give a run of neighbouring inputs.
    """

    code: Code
    inputs: int
    group: int  # a power of two, unless `groups` is given
    row_block: int
    codes: Tensor  # int16 [rows, words]
    scales: Tensor  # [groups, rows / row_block]
    zeros: Tensor | None = None  # uint8 [groups, rows]; for 4 bits, two groups to a byte. Otherwise mid-range
    # For scattered groups: an input's group is groups[tables[row // table_rows], input].
    groups: Tensor | None = None
    tables: Tensor | None = None

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    @property
    def table_rows(self) -> int:
        return 1 if self.tables is None else len(self.codes) // len(self.tables)


@dataclass(frozen=True)
class NormWeights:
    scale: Tensor
    eps: float
    bias: Tensor | None = None  # makes it a LayerNorm, which also subtracts the mean


@dataclass(frozen=True)
class Experts:
    up: Tensor  # [experts, 2 * channels, hidden]: the gate's rows, then the value's
    down: Tensor  # [experts, hidden, channels]
    activation: Activation


@dataclass(frozen=True)
class PackedExperts:
    """As `Experts`, with the first two axes as one."""

    count: int
    up: PackedMatrix
    down: PackedMatrix
    activation: Activation


class Kernels(Protocol):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def packed_linear(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor: ...

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: NormWeights) -> Tensor:
        """Add `update` to `residual` in place, and return the sum normalised."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If gated, activation(left half) * right half."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: KvCache,
        rope: Tensor | None,
        norms: tuple[NormWeights, NormWeights] | None,
    ) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries.

        `qkv` is [rows, query heads + 2 * KV heads, head size] and may be overwritten.
        `rope` is [positions, the leading columns that turn] in float32: cosines, then sines.
        """

    def attend(
        self, queries: Tensor, batch: Batch, cache: KvCache, window: int | None, slopes: Tensor | None
    ) -> Tensor:
        """Causal attention over the cache, in the shape of `queries`. `slopes` are ALiBi's, one for each head."""

    def route(self, logits: Tensor, count: int, renormalise: bool) -> tuple[Tensor, Tensor]:
        """Each row's likeliest experts in int32 and their probabilities in float32, both [rows, count]."""

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its chosen experts."""

    def mix_packed_experts(self, x: Tensor, experts: PackedExperts, chosen: Tensor, weights: Tensor) -> Tensor: ...
