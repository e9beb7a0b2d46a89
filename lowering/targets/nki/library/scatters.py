"""Writes at indices that may repeat. One transfer must not write different things to one place.

Each column of offsets names a place for one piece of each row of values, and takes one transfer.
An offset of -1 is out of bounds, and so is skipped.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.repeats import (
    as_terms,
    combine_into,
    from_terms,
    meetings,
    running_by_place,
    skip_all_but_last,
    totals_by_place,
)

_SPARE_WIDTH = 1024
_MOST_BATCHED = 8  # columns, since each is compared with all the others
_BATCH_WIDTH = 512


def fill(memory: nl.NkiTensor, tile: nl.NkiTensor) -> None:
    """Repeat what a tile holds in each of its rows throughout flat memory, on all cores."""
    for block in _own_blocks(memory, tile.shape[1]):
        nisa.dma_copy(block, tile[0 : block.shape[0], 0 : block.shape[1]])
    if nl.num_programs(0) > 1:
        nisa.core_barrier(memory, (0, 1))


def merge_spare(memory: nl.NkiTensor, spare: nl.NkiTensor, digits: int, op: str) -> None:
    """Combine into flat memory what the second core has gathered in a copy of its own."""
    nisa.core_barrier(memory, (0, 1))
    nisa.core_barrier(spare, (0, 1))
    width = min(_SPARE_WIDTH, (memory.shape[0] + 511) // 512 * 2)
    ours, theirs = _own_blocks(memory, width), _own_blocks(spare, width)
    for i in range(len(ours)):
        old, new = nl.ndarray(ours[i].shape, memory.dtype), nl.ndarray(ours[i].shape, memory.dtype)
        nisa.dma_copy(old, ours[i])
        nisa.dma_copy(new, theirs[i])
        combine_into(old, new, digits, op)
        nisa.dma_copy(ours[i], old)


def put(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    offsets: nl.NkiTensor,
    values: nl.NkiTensor,
    may_repeat: bool,
) -> None:
    """Write to flat memory. Of pieces that meet, the last column wins, and in it the last row."""
    width = values.shape[1] // offsets.shape[1]
    for i in range(offsets.shape[1]):
        column, piece = offsets[:, nl.ds(i, 1)], values[:, nl.ds(i * width, width)]
        if may_repeat:
            skip_all_but_last(column, meetings(column, memory.shape[0], nl.float32)[0])
        nisa.dma_copy(memory.ap(pattern, vector_offset=column), piece, oob_mode=nisa.oob_mode.skip)


def combine(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    offsets: nl.NkiTensor,
    values: nl.NkiTensor,
    may_repeat: bool,
    digits: int,
    op: str,
) -> None:
    """Combine with what memory holds. Integers have so many 16-bit `digits`, and floats none.

    A fetch waits for the writes before it, so the columns of a batch are all fetched first.
    """
    columns, size = offsets.shape[1], memory.shape[0]
    width = values.shape[1] // columns
    is_sum = op == "add" or op == "or"
    batch = max(1, min(_MOST_BATCHED, _BATCH_WIDTH // width)) if is_sum or not may_repeat else 1
    for first in range(0, columns, batch):
        count = min(batch, columns - first)
        places = offsets[:, nl.ds(first, count)]
        new = values[:, nl.ds(first * width, count * width)]
        if may_repeat and is_sum:
            new = totals_by_place(places, size, new, digits, op)
        elif may_repeat:
            same = meetings(places, size, nl.float32)[0]
            new = running_by_place(same, new, digits, op)
            skip_all_but_last(places, same)
        held = nl.ndarray(new.shape, new.dtype)
        nisa.memset(held, 0, engine=nisa.engine.gpsimd)
        for i in range(count):
            source = memory.ap(pattern, vector_offset=places[:, nl.ds(i, 1)])
            nisa.dma_copy(held[:, nl.ds(i * width, width)], source, oob_mode=nisa.oob_mode.skip)
        combine_into(held, new, digits, op)
        put(memory, pattern, places, held, False)


def tally(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    first: nl.NkiTensor,
    stride: int,
    count: int,
    bins: nl.NkiTensor,
    values: nl.NkiTensor,
    digits: int,
) -> None:
    """Add to `count` bins that lie `stride` apart from the offset `first`.

    Each column of `bins` names one for each piece of a row of `values`. A product with ones at
    those places sums all the pieces on chip.
    """
    rows, columns = bins.shape
    assert digits == 0 or columns <= 512, "float32 would not hold the sums of so many bytes"
    terms = as_terms(values, digits, "add")
    width = terms.shape[1] // columns
    for start in range(0, count, 128):
        height = min(128, count - start)
        numbers = nl.ndarray((rows, height), nl.float32)
        nisa.iota(numbers, [[1, height]], start)
        sums = nl.ndarray((height, width), nl.float32)
        for left in range(0, width, 512):
            bank = nl.ndarray((height, min(512, width - left)), nl.float32, nl.psum)
            for column in range(columns):
                ones = nl.ndarray((rows, height), terms.dtype)
                nisa.tensor_scalar(ones, numbers, nl.equal, bins[:, nl.ds(column, 1)])
                piece = terms[:, nl.ds(column * width + left, bank.shape[1])]
                nisa.nc_matmul(bank, ones, piece, accumulate=column > 0)
            nisa.tensor_copy(sums[:, nl.ds(left, bank.shape[1])], bank)
        offsets = nl.ndarray((height, 1), nl.int32)
        nisa.iota(offsets, [[1, 1]], start * stride, channel_multiplier=stride)
        nisa.tensor_tensor(offsets, offsets, first[0:height], nl.add, engine=nisa.engine.gpsimd)
        steps = [[1, height]]
        steps.extend(pattern)
        combine(memory, steps, offsets, from_terms(sums, digits, "add"), False, digits, "add")


def _own_blocks(memory: nl.NkiTensor, width: int) -> list[nl.NkiTensor]:
    """This core's share of flat memory, as windows of up to 128 rows."""
    core, cores, size = nl.program_id(0), nl.num_programs(0), memory.shape[0]
    blocks, whole = [], size - size % width
    for start in range(core * 128 * width, whole, cores * 128 * width):
        count = min(128, (whole - start) // width)
        blocks.append(memory.ap([[width, count], [1, width]], offset=start))
    if whole < size and core == 0:
        blocks.append(memory.ap([[size - whole, 1], [1, size - whole]], offset=whole))
    return blocks
