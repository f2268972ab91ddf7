"""How quant_gemm.cu cuts a product into blocks and warps. It follows the matrix and the card's multiprocessors."""

from functools import cache
from typing import NamedTuple

from tplocal.core.families.packed_weight import CHUNK, TILE_ROWS
from tplocal.core.units import ceil_div


class Tiling(NamedTuple):
    """The constants of quant_gemm.cu that have these names."""

    tokens: int
    tiles: int
    warps_n: int
    warps_k: int
    stages: int
    x_stages: int = 0
    registers: int = 255  # for each thread, at most
    prefetch: int = 0
    trigger: int = 2
    scale_sums_limit: int = 4

    @property
    def block_rows(self) -> int:
        return self.warps_n * self.tiles * TILE_ROWS


class Problem(NamedTuple):
    rows: int  # of the matrix, or of one expert
    inputs: int
    gated: bool
    light: bool  # 4-bit codes in groups of at least 128
    slow: bool  # float32, or a group for each weight
    multiprocessors: int


def _floor_power_of_two(value: int) -> int:
    return 1 << max(1, value).bit_length() - 1


@cache
def dense_tiling(problem: Problem, tokens: int) -> Tiling:
    chunks = ceil_div(problem.inputs, CHUNK)
    tiles = 1 + problem.gated
    if problem.slow:
        return Tiling(8, tiles, 1, 4, 1)
    if tokens <= 8:
        wanted = 32 * problem.multiprocessors // ceil_div(problem.rows, TILE_ROWS * tiles)
        return Tiling(8, tiles, 1, max(2, _floor_power_of_two(min(8, wanted, chunks))), 2)
    return Tiling(16 if tokens <= 16 else 32 if tokens <= 32 else 64, 2, 4, 1, 2, 3)


def split_k(problem: Problem, tiling: Tiling, tokens: int) -> int:
    if problem.gated or not tiling.x_stages:
        return 1
    blocks = ceil_div(problem.rows, tiling.block_rows) * ceil_div(tokens, tiling.tokens)
    return max(1, min(3 * problem.multiprocessors // blocks, problem.inputs // (4 * CHUNK)))


@cache
def pair_tiling(problem: Problem, top_k: int, combines: bool) -> Tiling:
    chunks = ceil_div(problem.inputs, CHUNK)
    warps_k = _floor_power_of_two(min(chunks // 4, 16 // top_k if combines else 4))
    return Tiling(8, 1 + problem.gated, 1, warps_k, 1 if problem.slow else 2)


@cache
def grouped_tiling(problem: Problem, tile_pairs: int) -> Tiling:
    if tile_pairs == 8:
        return Tiling(8, 2, 4, 1, 1 if problem.slow else 2)
    return Tiling(tile_pairs, 2, 4, 1, 2, 3)
