"""Into and out of the packed layouts, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from tplocal.core.families.packed_weight import CHUNK
from tplocal.core.kernels.interface import PackedMatrix

FP8_MAX = 448.0
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, inputs] to int16 [rows, words]."""
    fields = functional.pad(codes, (0, -codes.shape[1] % CHUNK)).unflatten(1, (-1, 16 // bits, CHUNK * bits // 16))
    # Each word's low and high byte.
    halves: Tensor = fields if bits == 8 else fields[:, :, 0::2] | fields[:, :, 1::2] << 4
    return halves.transpose(2, 3).contiguous().flatten(1).view(torch.int16)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    halves = words.view(torch.uint8).unflatten(1, (-1, CHUNK * bits // 16, 2)).transpose(2, 3)
    return (halves if bits == 8 else torch.stack((halves & 15, halves >> 4), dim=3)).flatten(1)


def pack_zeros(zeros: Tensor, bits: int) -> Tensor:
    """uint8 [groups, rows]."""
    if bits == 8:
        return zeros
    even = functional.pad(zeros, (0, 0, 0, len(zeros) % 2))
    return even[0::2] | even[1::2] << 4


def decode_rows(matrix: PackedMatrix, start: int, stop: int) -> Tensor:
    """float32 [rows, inputs]."""
    codes = unpack_codes(matrix.codes[start:stop], matrix.bits)[:, : matrix.inputs]
    rows = torch.arange(start, start + len(codes), device=codes.device)

    def for_each_input(table: Tensor) -> Tensor:
        """From [groups, rows]."""
        if matrix.groups is not None and matrix.tables is not None:
            return table.T.gather(1, matrix.groups[matrix.tables[rows // matrix.table_rows]].long())
        size = min(matrix.group, matrix.inputs)
        return table.T[:, :, None].expand(-1, -1, size).flatten(1)[:, : matrix.inputs]

    if matrix.code == "fp8":
        weights = codes.view(torch.float8_e4m3fn).float()
    elif matrix.code == "fp4":
        weights = torch.tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)], device=codes.device)[codes.int()]
    elif matrix.zeros is None:
        weights = codes.float().sub_(1 << matrix.bits - 1)
    else:
        zeros = matrix.zeros[:, start:stop]
        if matrix.bits == 4:
            zeros = torch.stack((zeros & 15, zeros >> 4), dim=1).flatten(0, 1)
        weights = codes.float().sub_(for_each_input(zeros))
    scales = matrix.scales[:, rows // matrix.row_block]
    return weights.mul_(for_each_input(_powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()))


def _powers_of_two(exponents: Tensor) -> Tensor:
    """2 ** (exponent - 127), in float32."""
    return (exponents.int() << 23).view(torch.float32)


def encode_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 bytes, and for each head the exponent that brings its largest value to between 128 and 256."""
    values = heads.float()
    exponents = (values.abs().amax(dim=-1).view(torch.int32) >> 23).clamp_(8, 253) - 7
    scaled = values * _powers_of_two(254 - exponents)[..., None]
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8), exponents.to(torch.uint8)


def decode_heads(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float().mul_(_powers_of_two(exponents)[..., None]).to(dtype)
