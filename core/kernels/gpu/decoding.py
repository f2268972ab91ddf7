"""Packed codes into numbers, inside a kernel. None of it needs an FP8 type, which Ampere lacks."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tplocal.core.kernels.interface import PackedMatrix

# A float32 with an FP8 number's sign, exponent and mantissa in their places is that number times 2 ** -120.
FP8_BITS = tl.constexpr(0x87F00000 - 2**32)
FP8_LIFT = tl.constexpr(2.0**120)
# The same for FP4, which gives its number times 2 ** -126.
FP4_BITS = tl.constexpr(0x81C00000 - 2**32)


def matrix_arguments(matrix: PackedMatrix) -> dict[str, Any]:
    return {
        "codes": matrix.codes,
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "all_rows": len(matrix.codes),
        "inputs": matrix.inputs,
        "CODE": matrix.code,
        "BITS": matrix.bits,
        "GROUP": matrix.group,
        "ROW_BLOCK": matrix.row_block,
    }


def tile_arguments(matrix: PackedMatrix, x: Tensor) -> dict[str, Any]:
    # Triton's interpreter has no assembly.
    paired = x.element_size() == 2 and matrix.code != "int8" and not triton.knobs.runtime.interpret
    return matrix_arguments(matrix) | {
        "groups": matrix.groups,
        "tables": matrix.tables,
        "TABLE_ROWS": matrix.table_rows,
        "PAIRED": paired,
    }


@triton.jit
def group_numbers(
    scales: tl.tensor,
    zeros: tl.tensor,
    all_rows: int,
    rows: tl.tensor,
    groups: tl.tensor,
    inside: tl.tensor,
    BITS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    FOR_DOT: tl.constexpr,
) -> Any:
    """The scale and the zero, in float32."""
    scale = tl.load(scales + groups * (all_rows // ROW_BLOCK) + rows // ROW_BLOCK, inside, 0)
    if scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if zeros is None:
        zero = tl.full(scale.shape, 1 << BITS - 1, tl.float32)
    elif BITS == 4:
        pairs = zeros + groups // 2 * all_rows + rows
        if FOR_DOT:
            # Triton decodes in the tensor cores' layout only what follows from loads alone, so masks pick the
            # nibble. After a shift by the group, every weight would pass through shared memory.
            nibble = tl.where(inside, groups % 2, -1)
            low, high = tl.load(pairs, nibble == 0, 0), tl.load(pairs, nibble == 1, 0)
            zero = (low & 15 | high >> 4).to(tl.float32)
        else:
            zero = (tl.load(pairs, inside, 0).to(tl.int32) >> groups % 2 * 4 & 15).to(tl.float32)
    else:
        zero = tl.load(zeros + groups * all_rows + rows, inside, 0).to(tl.float32)
    return scale.to(tl.float32), zero


@triton.jit
def groups_at(
    groups: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    inputs: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
) -> tl.tensor:
    """The groups of a run of inputs: a scalar if they share one. Those of the padding are any valid group."""
    places = tl.minimum(first + tl.arange(0, WIDTH)[None, :], inputs - 1)
    if groups is not None:
        # Known to be the same for neighbouring rows, whose scales are then loaded together.
        found = tl.load(groups + tl.load(tables + rows // TABLE_ROWS, inside, 0) * inputs + places)
    elif WIDTH > GROUP:
        found = places // GROUP
    else:
        found = tl.minimum(first, inputs - 1) // GROUP
    return found


@triton.jit
def fp8_unlifted(byte: tl.tensor) -> tl.tensor:
    """From an int8."""
    return (byte.to(tl.int32) << 20 & FP8_BITS).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _paired_assembly(code: str, field: int, bfloat: bool) -> str:
    """Two weights in one register. Before Hopper, the only arithmetic on bfloat16 pairs is the fused multiply-add."""
    fma = f"fma.rn.{'bf16x2' if bfloat else 'f16x2'}"
    if code == "int4":
        # The nibble becomes the last bits of 128 or 1024, and $3 takes that away again, with the zero.
        base, one = ("0x43004300", "0x3f803f80") if bfloat else ("0x64006400", "0x3c003c00")
        number = f"shr.u32 a, $1, {4 * field}; lop3.b32 a, a, 0x000f000f, {base}, 0xea;"
        number += f"mov.b32 b, {one}; {fma} a, a, b, $3;"
    elif code == "fp4":
        # Lifted before it is scaled, because the two factors together could overflow.
        shift, mask, lift = (6, "0x01c001c0", "0x7e807e80") if bfloat else (3, "0x0e000e00", "0x74007400")
        number = f"shl.b32 a, $1, {12 - 4 * field}; shr.u32 b, a, {shift}; and.b32 b, b, {mask};"
        number += f"lop3.b32 a, a, 0x80008000, b, 0xea; mov.b32 b, {lift}; mov.b32 c, 0x80008000; {fma} a, a, b, c;"
    else:
        shift, mask = (4, "0x07f007f0") if bfloat else (1, "0x3f803f80")
        number = f"shl.b32 a, $1, {8 - 8 * field}; shr.u32 b, a, {shift}; and.b32 b, b, {mask};"
        number += "lop3.b32 a, a, 0x80008000, b, 0xea;"
    return f"{{ .reg .b32 a, b, c; {number} mov.b32 b, 0x80008000; {fma} $0, a, $2, b; }}"


@triton.jit
def decoded(
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    FIELD: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """One field of each word, as weights of the dtype."""
    if PAIRED:
        bfloat: tl.constexpr = DTYPE == tl.bfloat16  # noqa: SIM300
        if CODE == "fp8":
            scale *= FP8_LIFT if bfloat else 256.0
        factor, offset = scale.to(DTYPE), (-zero - (128.0 if bfloat else 1024.0)).to(DTYPE)
        assembly: tl.constexpr = _paired_assembly(CODE, FIELD, bfloat)
        weights = tl.inline_asm_elementwise(assembly, "=r,r,r,r", [words, factor, offset], factor.dtype, True, 2)
    elif CODE == "fp8":
        weights = fp8_unlifted((words >> 8 * FIELD).to(tl.int8)) * FP8_LIFT * scale
    elif CODE == "fp4":
        weights = (words.to(tl.int32) << 28 - 4 * FIELD >> 6 & FP4_BITS).to(tl.float32, bitcast=True) * 2.0**126 * scale
    else:
        # As the last bits of 2 ** 23, which is quicker than a conversion.
        raised = (words.to(tl.int32) >> BITS * FIELD & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True)
        weights = (raised - (zero + 2.0**23)) * scale
    return weights.to(DTYPE)
