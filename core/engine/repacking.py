"""Fill one slice of a packed matrix from its module in the checkpoint, a bounded rectangle at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tplocal.core.engine.packed_formats import PackedModule
from tplocal.core.families.packed_weight import CHUNK
from tplocal.core.families.shard import Slice, Span
from tplocal.core.kernels.codes import pack_codes, pack_zeros, unpack_codes
from tplocal.core.kernels.interface import PackedMatrix
from tplocal.core.plan.capacity import DECODED_WEIGHTS
from tplocal.core.units import ceil_div, round_up


def _pieces(span: Span, step: int) -> Iterator[Span]:
    return (Span(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step))


def repack(module: PackedModule, part: Slice, matrix: PackedMatrix, first_row: int, table: int, row_block: int) -> None:
    """The slice becomes the rows from `first_row` on. `table` counts slices; `row_block` is the checkpoint's."""
    rows, inputs, device = part.along(0), part.along(1), matrix.codes.device
    scattered = matrix.groups is not None
    own_rows = slice(first_row, first_row + rows.size)
    # Rectangles follow the file's rows, so that each is one read. Their edges fall on whole chunks and blocks.
    height, width = round_up(max(1, DECODED_WEIGHTS // inputs.size), matrix.row_block), inputs.size
    if module.by_inputs:
        height, width = rows.size, round_up(max(1, DECODED_WEIGHTS // rows.size), 2 * CHUNK)

    zeros = torch.zeros(len(matrix.scales), rows.size, dtype=torch.uint8, device=device)
    for some_rows in _pieces(rows, height):
        top, bottom = some_rows.start - rows.start, some_rows.stop - rows.start
        for some_inputs in _pieces(inputs, width):
            found = module.rectangle(some_rows, some_inputs)
            left, right = some_inputs.start - inputs.start, some_inputs.stop - inputs.start
            words = pack_codes(found.codes, matrix.bits)
            matrix.codes[own_rows][top:bottom].narrow(1, left * matrix.bits // 16, words.shape[1]).copy_(words)

            # Each of our groups and blocks lies within one of the checkpoint's.
            groups = Span(0, len(zeros)) if scattered else Span(left // matrix.group, ceil_div(right, matrix.group))
            theirs = torch.arange(groups.start, groups.stop, device=device)
            if not scattered:
                theirs = (inputs.start + theirs * matrix.group) // module.group - found.first_group
            blocks = torch.arange(some_rows.start, some_rows.stop, matrix.row_block, device=device) // row_block
            scales = found.scales[blocks - found.first_block][:, theirs].T
            matrix.scales[groups.start : groups.stop].narrow(
                1, (first_row + top) // matrix.row_block, len(blocks)
            ).copy_(scales)
            if found.zeros is not None:
                zeros[groups.start : groups.stop, top:bottom] = found.zeros[:, theirs].T

    if matrix.zeros is not None:
        matrix.zeros[:, own_rows] = pack_zeros(zeros, matrix.bits)
    if matrix.groups is not None and matrix.tables is not None:
        matrix.groups[table] = module.input_groups(inputs)
        matrix.tables[own_rows.start // matrix.table_rows : own_rows.stop // matrix.table_rows] = table


def sorted_by_group(matrix: PackedMatrix) -> tuple[PackedMatrix, Tensor] | None:
    """Sorts scattered groups in place, for the quick kernels, and gives the order in which to take the inputs.

    That needs one order for all rows and whole groups, which a rank's part of the inputs does not have.
    """
    if matrix.groups is None or matrix.group & (matrix.group - 1) or not (matrix.groups == matrix.groups[0]).all():
        return None
    groups, order = matrix.groups[0].sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(matrix.inputs, device=groups.device) // matrix.group):
        return None
    for words in matrix.codes.split(max(1, DECODED_WEIGHTS // matrix.inputs)):
        words.copy_(pack_codes(unpack_codes(words, matrix.bits).index_select(1, order), matrix.bits))
    return replace(matrix, groups=None, tables=None), matrix.groups[0].copy_(order)
