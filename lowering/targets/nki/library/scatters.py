"""Writes at indices that may repeat, which one transfer must not.

A matrix says which of up to 128 rows go to the same place. The last of each kind takes the values
of the others, and only it is transferred. An offset of -1 is out of bounds, and so is skipped.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.products import matmul
from lowering.targets.nki.library.tiles import as_rows, equals, triangle
from lowering.targets.nki.library.words import carry_into, digits_of, excess, of_bytes


def fill(memory: nl.NkiTensor, tile: nl.NkiTensor) -> None:
    """Repeat what a tile holds in each of its rows throughout flat memory, on all cores."""
    core, cores = nl.program_id(0), nl.num_programs(0)
    size = memory.shape[0]
    rows, width = tile.shape
    whole = size - size % width
    for start in range(core * rows * width, whole, cores * rows * width):
        count = min(rows, (whole - start) // width)
        nisa.dma_copy(memory.ap([[width, count], [1, width]], offset=start), tile[0:count])
    if whole < size and core == 0:
        rest = size - whole
        nisa.dma_copy(memory.ap([[rest, 1], [1, rest]], offset=whole), tile[0:1, 0:rest])
    if cores > 1:
        nisa.core_barrier(memory, (0, 1))


def put(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    offsets: nl.NkiTensor,
    values: nl.NkiTensor,
    may_repeat: bool,
) -> None:
    """Write each row of `values` at its offset in flat memory. Where they meet, the last wins."""
    if may_repeat:
        _skip_all_but_last(offsets, equals(_halves(offsets)))
    nisa.dma_copy(memory.ap(pattern, vector_offset=offsets), values, oob_mode=nisa.oob_mode.skip)


def accumulate(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    offsets: nl.NkiTensor,
    values: nl.NkiTensor,
    may_repeat: bool,
    digits: int,
) -> None:
    """Add each row to memory. Integers have so many 16-bit `digits`, and floats none."""
    sums = digits_of(values) if digits > 0 else values
    if may_repeat:
        same = equals(_halves(offsets))
        sums = _totals(same, sums) if digits > 0 else _rejoined(_totals(same, _set_apart(sums)))
        _skip_all_but_last(offsets, same)
    held = _fetched(memory, pattern, offsets, values)
    if digits > 0:
        nisa.tensor_tensor(sums, sums, held.view(nl.uint16), nl.add)
        carry_into(held, sums, digits)
    else:
        nisa.tensor_tensor(held, held, sums, nl.add)
    put(memory, pattern, offsets, held, False)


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
    """As `accumulate`, into `count` bins that lie `stride` apart from the offset `first`.

    Each column of `bins` names one for each piece of a row of `values`. A product with ones at
    those places sums all the pieces on chip, integers by their bytes.
    """
    rows, columns = bins.shape
    if digits > 0:
        assert columns <= 512, "float32 would not hold the sums of so many bytes"
        terms = nl.ndarray(values.view(nl.uint8).shape, nl.bfloat16)
        nisa.tensor_copy(terms, values.view(nl.uint8))
    else:
        terms = _set_apart(values)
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
        totals = of_bytes(sums, 2 * digits) if digits > 0 else _rejoined(sums)
        steps = [[1, height]]
        steps.extend(pattern)
        accumulate(memory, steps, offsets, totals, False, digits)


def combine(
    memory: nl.NkiTensor,
    pattern: list[list[int]],
    offsets: nl.NkiTensor,
    values: nl.NkiTensor,
    may_repeat: bool,
    digits: int,
    op: str,
) -> None:
    """As `accumulate`, with another associative operator."""
    if may_repeat:
        same = equals(_halves(offsets))
        values = _running(same, values, digits, op)
        _skip_all_but_last(offsets, same)
    held = _fetched(memory, pattern, offsets, values)
    _combine_into(held, values, digits, op)
    put(memory, pattern, offsets, held, False)


def _halves(offsets: nl.NkiTensor) -> list[nl.NkiTensor]:
    """Two columns that float32 can compare."""
    digits = digits_of(offsets)
    return [digits[:, 0:1], digits[:, 1:2]]


def _skip_all_but_last(offsets: nl.NkiTensor, same: nl.NkiTensor) -> None:
    has_later = nl.ndarray(offsets.shape, nl.uint8)
    nisa.tensor_reduce(has_later, nl.maximum, triangle(same, 1), axis=1)
    nisa.tensor_copy_predicated(offsets, -1, has_later)


def _fetched(
    memory: nl.NkiTensor, pattern: list[list[int]], offsets: nl.NkiTensor, like: nl.NkiTensor
) -> nl.NkiTensor:
    held = nl.ndarray(like.shape, like.dtype)
    nisa.memset(held, 0)
    nisa.dma_copy(held, memory.ap(pattern, vector_offset=offsets), oob_mode=nisa.oob_mode.skip)
    return held


def _totals(same: nl.NkiTensor, values: nl.NkiTensor) -> nl.NkiTensor:
    totals = nl.ndarray(values.shape, nl.float32)
    matmul(totals, [same], [values], False)
    return totals


def _set_apart(values: nl.NkiTensor) -> nl.NkiTensor:
    """A product would spread an infinity to other rows, so those are counted apart.

    Each element becomes its finite part, and a flag for each infinity. NaN counts as both.
    """
    parts = nl.ndarray((values.shape[0], 3 * values.shape[1]), nl.float32)
    finite, high, low = parts[:, 0::3], parts[:, 1::3], parts[:, 2::3]
    nisa.tensor_scalar(high, values, nl.less, float("inf"), op1=nl.equal, operand1=0.0)
    nisa.tensor_scalar(low, values, nl.greater, float("-inf"), op1=nl.equal, operand1=0.0)
    is_special = nl.ndarray(values.shape, nl.uint8)
    nisa.tensor_tensor(is_special, high, low, nl.logical_or)
    nisa.tensor_copy(finite, values)
    nisa.tensor_copy_predicated(finite, 0.0, is_special)
    return parts


def _rejoined(parts: nl.NkiTensor) -> nl.NkiTensor:
    """Any count but 0 overflows."""
    high, low = parts[:, 1::3], parts[:, 2::3]
    sums = nl.ndarray(high.shape, nl.float32)
    nisa.tensor_scalar(high, high, nl.multiply, 1e30, op1=nl.multiply, operand1=1e30)
    nisa.tensor_scalar(low, low, nl.multiply, 1e30, op1=nl.multiply, operand1=1e30)
    nisa.tensor_tensor(sums, parts[:, 0::3], high, nl.add)
    nisa.tensor_tensor(sums, sums, low, nl.subtract)
    return sums


def _running(same: nl.NkiTensor, values: nl.NkiTensor, digits: int, op: str) -> nl.NkiTensor:
    """Each row combined with the earlier ones of its kind, at twice the distance in each step.

    Rows change partitions by a product of their bytes, which is exact whatever they hold.
    """
    rows, width = values.shape
    ranks = nl.ndarray((rows, 1), nl.float32)
    nisa.tensor_reduce(ranks, nl.add, triangle(same, -1), axis=1)
    distances = nl.ndarray(same.shape, nl.float32)
    nisa.scalar_tensor_tensor(
        distances, as_rows(ranks, rows), nl.subtract, ranks, nl.multiply, same
    )
    result = nl.ndarray(values.shape, values.dtype)
    nisa.tensor_copy(result, values)
    distance = 1
    while distance < rows:
        sends = nl.ndarray(same.shape, nl.bfloat16)
        nisa.tensor_scalar(sends, distances, nl.equal, float(distance))
        receives = nl.ndarray((rows, 1), nl.uint8)
        nisa.tensor_scalar(receives, ranks, nl.greater_equal, float(distance))
        pieces = nl.ndarray(result.view(nl.uint8).shape, nl.bfloat16)
        nisa.tensor_copy(pieces, result.view(nl.uint8))
        earlier = nl.ndarray(values.shape, values.dtype)
        matmul(earlier.view(nl.uint8), [sends], [pieces], False)
        _combine_into(earlier, result, digits, op)
        nisa.tensor_copy_predicated(result, earlier, receives.broadcast(1, width))
        distance *= 2
    return result


def _combine_into(old: nl.NkiTensor, new: nl.NkiTensor, digits: int, op: str) -> None:
    if op == "maximum" or op == "minimum":
        rows, words = old.shape[0], max(1, digits // 2)
        width, beats = old.shape[1] // words, nl.greater if op == "maximum" else nl.less
        wins = nl.ndarray((rows, width), nl.uint8)
        if digits > 0:
            nisa.tensor_scalar(wins, excess(new, old, digits), beats, 0.0)
        else:
            is_nan = nl.ndarray((rows, width), nl.uint8)
            nisa.tensor_tensor(is_nan, new, new, nl.not_equal)
            nisa.tensor_tensor(wins, new, old, beats)
            nisa.tensor_tensor(wins, wins, is_nan, nl.logical_or)
        nisa.tensor_copy_predicated(old, new, wins.ap([[width, rows], [1, width], [0, words]]))
    elif op == "mul":
        nisa.tensor_tensor(old, old, new, nl.multiply)
    else:
        operators = {"and": nl.bitwise_and, "or": nl.bitwise_or, "xor": nl.bitwise_xor}
        nisa.tensor_tensor(old, old, new, operators[op])
