"""Moves rows between HBM and tiles in which each row fills several neighbouring partitions.

Every transfer has an offset for each partition. It skips those that lie past a row's end or past
the last row, so ragged edges and rolled loops need no code of their own.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.keys import bits_for
from lowering.targets.nki.library.tiles import add_multiple, advance

# A flat tensor in HBM, the stride and the length of its rows, and the words in an element.
Rows = tuple[nl.NkiTensor, int, int, int]
# Columns with each partition's row, its part, and the part again but too large if there is no such
# row. Last, the parts in a row.
Spread = tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor, int]


def spread_rows(first_row: nl.NkiTensor, rows: int, parts: int, turn: int) -> Spread:
    """`first_row` is an int32 column. The bits of `turn` are flipped in each part.

    `parts` is a power of two. Beyond 128, the second core has the later ones.
    """
    partition, row = nl.ndarray((128, 1), nl.int32), nl.ndarray((128, 1), nl.int32)
    part, claim = nl.ndarray((128, 1), nl.int32), nl.ndarray((128, 1), nl.float32)
    nisa.iota(partition, [[0, 1]], 128 * nl.program_id(0) if parts > 128 else 0, 1)
    nisa.tensor_scalar(
        part, partition, nl.bitwise_and, parts - 1, op1=nl.bitwise_xor, operand1=turn
    )
    nisa.tensor_scalar(row, partition, nl.right_shift, bits_for(parts))
    nisa.tensor_tensor(row, row, first_row, nl.add, nisa.engine.vector)
    nisa.tensor_scalar(claim, row, nl.greater_equal, float(rows), op1=nl.multiply, operand1=256.0)
    nisa.tensor_scalar(row, row, nl.minimum, float(rows - 1))
    nisa.tensor_tensor(claim, claim, part, nl.add)
    return row, part, claim, parts


def part_bits(spread: Spread) -> list[nl.NkiTensor]:
    """A float32 column for each bit of the part."""
    bits = []
    for bit in range(bits_for(spread[3])):
        is_set = nl.ndarray((128, 1), nl.int32)
        nisa.tensor_scalar(is_set, spread[1], nl.right_shift, bit, op1=nl.bitwise_and, operand1=1)
        bits.append(nl.ndarray((128, 1), nl.float32))
        nisa.tensor_copy(bits[bit], is_set)
    return bits


def load_chunk(tile: nl.NkiTensor, source: Rows, spread: Spread, start: int) -> None:
    """Fill a tile with the rows' elements from `start` on. What lies past them stays as it is."""
    for window in _windows(source, spread, start, tile.shape[1] // source[3]):
        nisa.dma_copy(tile[:, 0 : window.shape[1]], window, oob_mode=nisa.oob_mode.skip)


def loaded_chunk(source: Rows, spread: Spread, start: int, width: int) -> nl.NkiTensor:
    """Padded with zeros."""
    tile = nl.ndarray((128, width * source[3]), source[0].dtype)
    nisa.memset(tile, 0, engine=nisa.engine.gpsimd)
    load_chunk(tile, source, spread, start)
    return tile


def store_chunk(target: Rows, tile: nl.NkiTensor, spread: Spread, start: int) -> None:
    for window in _windows(target, spread, start, tile.shape[1] // target[3]):
        nisa.dma_copy(window, tile[:, 0 : window.shape[1]], oob_mode=nisa.oob_mode.skip)


def numbered(spread: Spread, start: int, width: int, n: int) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The positions of a chunk, and which of them lie past the first `n`."""
    positions, is_past = nl.ndarray((128, width), nl.int32), nl.ndarray((128, width), nl.uint8)
    first = nl.ndarray((128, 1), nl.float32)
    nisa.tensor_scalar(first, spread[1], nl.multiply, float(width))
    nisa.iota(positions, [[1, width]])
    nisa.tensor_scalar(positions, positions, nl.add, first)
    nisa.tensor_scalar(is_past, positions, nl.greater_equal, float(n - start))
    if start > 0:  # it is a multiple of the chunk's length
        nisa.tensor_scalar(positions, positions, nl.bitwise_or, start)
    return positions, is_past


def row_offsets(tensor: Rows, spread: Spread, columns: nl.NkiTensor) -> nl.NkiTensor:
    """Where some columns of each partition's row lie, in words."""
    offsets = nl.ndarray(columns.shape, nl.int32)
    rows, step = spread[0].broadcast(1, columns.shape[1]), tensor[1] * tensor[3]
    if tensor[3] == 1 and tensor[0].shape[0] <= 2**24:
        nisa.scalar_tensor_tensor(offsets, rows, nl.multiply, float(step), nl.add, columns)
    else:
        nisa.memset(offsets, 0, engine=nisa.engine.gpsimd)
        add_multiple(offsets, columns, tensor[3])
        add_multiple(offsets, rows, step)
    return offsets


def _windows(tensor: Rows, spread: Spread, start: int, width: int) -> list[nl.NkiTensor]:
    """One for the parts that are whole, and one for the part in which the rows end."""
    whole, rest = divmod(max(0, min(tensor[2] - start, spread[3] * width)), width)
    columns = nl.ndarray((128, 1), nl.int32)
    nisa.tensor_scalar(columns, spread[1], nl.multiply, float(width))
    if start > 0:
        advance(columns, start)
    windows = []
    for i in range(0 if whole > 0 else 1, 2 if rest > 0 else 1):
        offsets, is_moved = row_offsets(tensor, spread, columns), nl.ndarray((128, 1), nl.uint8)
        nisa.tensor_scalar(is_moved, spread[2], nl.less if i == 0 else nl.equal, float(whole))
        nisa.tensor_copy_predicated(offsets, -1, is_moved, reverse_pred=True)
        count = (width if i == 0 else rest) * tensor[3]
        windows.append(tensor[0].ap([[1, 128], [1, count]], vector_offset=offsets))
    return windows
