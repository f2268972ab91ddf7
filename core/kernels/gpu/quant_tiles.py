"""How quant_gemm.cu cuts a product into blocks and warps. It follows the matrix and the card's multiprocessors.

tests/benchmarks/quant_gemm.py times the choices.
"""

from functools import cache
from typing import NamedTuple

from tplocal.core.families.packed_weight import CHUNK, TILE_ROWS
from tplocal.core.units import ceil_div

# Of a multiprocessor, on every card from capability 8.0 on.
REGISTER_FILE = 65_536
# With this many registers a thread has room for a second stage.
_AMPLE_REGISTERS = 128
# A split of the inputs must outweigh its partial sums.
_LEAST_SPLIT_CHUNKS = 4


class Tiling(NamedTuple):
    """The constants of quant_gemm.cu that have these names."""

    tokens: int
    tiles: int
    warps_n: int
    warps_k: int
    stages: int
    x_stages: int
    registers: int  # for each thread, at most

    @property
    def block_rows(self) -> int:
        return self.warps_n * self.tiles * TILE_ROWS


class Problem(NamedTuple):
    rows: int  # of the matrix, or of one expert
    inputs: int
    gated: bool
    light: bool  # a chunk takes few registers: 4-bit codes, and either large groups or no zeros
    slow: bool  # float32, or a group for each weight
    multiprocessors: int

    @property
    def halves(self) -> int:
        return 1 + self.gated

    def least_registers(self, tiles: int) -> int:
        """What a thread needs so as not to spill, for up to 8 tokens."""
        if self.slow:
            return 255
        return (64, 80)[tiles - 1] if self.light else (80, 128)[tiles - 1]


def _floor_power_of_two(value: int) -> int:
    return 1 << max(1, value).bit_length() - 1


def _one_wave(problem: Problem, products: int = 1, summed: int = 1) -> Tiling:
    """For up to 8 tokens: as many warps as let all blocks be resident at once.

    More warps hide the memory's latency better than more stages do, and a second wave would start without prefetch.
    A block has a set of warps for each of `summed` experts.
    """
    tiles = problem.halves
    least = problem.least_registers(tiles)
    resident = ceil_div(products * ceil_div(problem.rows, tiles * TILE_ROWS), problem.multiprocessors)
    room = REGISTER_FILE // (32 * least * summed * resident)
    warps_k = _floor_power_of_two(min(max(room, 2 // summed), 16, ceil_div(problem.inputs, CHUNK) // 2))
    ample = REGISTER_FILE // (32 * warps_k * summed * resident) >= _AMPLE_REGISTERS
    stages = 2 if ample and least <= 80 else 1
    return Tiling(8, tiles, 1, warps_k, stages, 0, max(least, _AMPLE_REGISTERS * ample))


@cache
def dense_tiling(problem: Problem, tokens: int) -> Tiling:
    if tokens <= 8 or problem.slow:
        return _one_wave(problem)
    if tokens > 32:
        return Tiling(64, 2, 4, 1, 1, 3, 255)
    height = 16 if tokens <= 16 else 32
    if problem.gated:
        return Tiling(height, 2, 2, 2, 1, 2, 168)
    return Tiling(height, 1, 8, 1, 2 if problem.light else 1, 3, 128)


def split_k(problem: Problem, tiling: Tiling, tokens: int) -> int:
    """Warps that share their tokens make few and wide blocks, so the inputs are split until these fill one wave."""
    if problem.gated or not tiling.x_stages:
        return 1
    blocks = ceil_div(problem.rows, tiling.block_rows) * ceil_div(tokens, tiling.tokens)
    resident = REGISTER_FILE // (32 * tiling.warps_n * tiling.warps_k * tiling.registers)
    return max(1, min(resident * problem.multiprocessors // blocks, problem.inputs // (_LEAST_SPLIT_CHUNKS * CHUNK)))


@cache
def pair_tiling(problem: Problem, tokens: int, top_k: int, combines: bool) -> Tiling:
    """For experts whose pairs are not sorted. All drafts share one tiling, so that the warm-up has compiled it."""
    tokens = 1 if tokens == 1 else 5
    return _one_wave(problem, tokens, summed=top_k) if combines else _one_wave(problem, tokens * top_k)


@cache
def grouped_tiling(problem: Problem, tile_pairs: int) -> Tiling:
    if tile_pairs == 8:
        warps_k = 4 if problem.inputs >= 8 * CHUNK else 2
        tiles = 1 if problem.slow else 2
        return Tiling(8, tiles, 4 // warps_k, warps_k, 1, 0, problem.least_registers(tiles))
    return Tiling(tile_pairs, 2, 4, 1, 1, 3, 168 if tile_pairs == 32 else 255)
