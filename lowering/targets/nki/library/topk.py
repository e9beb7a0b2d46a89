"""Top-k along the rows of a tile, in the order of a stable sort.

Eight values cost two passes over the row. A long row is therefore cut into groups first: its best
k elements lie in the k groups with the best maxima, and only those are searched.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.scanning import (
    BLOCK,
    FIRST_NAN,
    NAN_16,
    NAN_32,
    magnitude_bits,
    scanned_columns,
)
from lowering.targets.nki.library.tiles import filled, spare_engine

_SEARCH_WIDTH = 16384  # the longest row that the 8-wide instructions take
_MERGE_WIDTH = 8192


def topk(data: nl.NkiTensor, k: int, largest: bool = True) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The `k` largest, or smallest, elements in each row of a 2-D SBUF tile, which is not changed.

    Returns two `[rows, k]` SBUF tiles: the elements themselves, sorted, and their columns as
    uint32. Ties go to the lowest column, NaN is largest, and -0.0 equals 0.0.
    """
    assert len(data.shape) == 2, "topk takes a 2-D tile"
    rows, width = data.shape
    assert k >= 1 and k <= width, f"k must be between 1 and the row's length, {width}"
    values = nl.ndarray((rows, k), data.dtype)
    indices = nl.ndarray((rows, k), nl.uint32)
    if width <= _SEARCH_WIDTH or _group_size(width, k) > 1:
        topk_into(values, indices, data, largest)
    else:
        assert k <= _MERGE_WIDTH, "in a row of more than 16,384, k is at most 8,192"
        seen = nl.ndarray((rows, 1), nl.int32)
        start_topk(values, indices, seen, largest)
        for start in range(0, width, _MERGE_WIDTH):
            chunk = data[:, start : min(start + _MERGE_WIDTH, width)]
            merge_topk(values, indices, seen, chunk, largest)
    return values, indices


def topk_into(
    values: nl.NkiTensor, indices: nl.NkiTensor, data: nl.NkiTensor, largest: bool
) -> None:
    """Fill `values` with the best of each row of `data`, and `indices` with their columns."""
    k = values.shape[1]
    if data.dtype == nl.int32 or data.dtype == nl.uint32:
        columns = _ranked_words(data, k, largest)
    else:
        columns = _ranked_columns(data, k, largest)
    nisa.nc_n_gather(values, data, columns)
    nisa.tensor_copy(indices, columns, engine=nisa.engine.gpsimd)


def start_topk(
    values: nl.NkiTensor, indices: nl.NkiTensor, seen: nl.NkiTensor, largest: bool
) -> None:
    """Prepare for `merge_topk`."""
    fill_with_worst(values, largest)
    nisa.memset(indices, 0)
    nisa.memset(seen, 0)


def fill_with_worst(values: nl.NkiTensor, largest: bool) -> None:
    """With what cannot beat any element."""
    if values.dtype == nl.float32 or values.dtype == nl.bfloat16 or values.dtype == nl.float16:
        if largest:
            nisa.memset(values, float("-inf"))
        elif values.dtype == nl.float32:
            nisa.memset(values.view(nl.int32), NAN_32)
        else:
            nisa.memset(values.view(nl.int16), NAN_16)
    elif values.dtype == nl.int32:
        nisa.memset(values, -2147483648 if largest else 2147483647)
    else:  # converting saturates
        nisa.tensor_copy(values, filled(values.shape, float("-inf" if largest else "inf")))


def merge_topk(
    values: nl.NkiTensor,
    indices: nl.NkiTensor,
    seen: nl.NkiTensor,
    chunk: nl.NkiTensor,
    largest: bool,
) -> None:
    """Update the best of each row with its next columns. The first chunk has at least `k`.

    `seen` is an int32 `[rows, 1]` tile with the index of the chunk's first column, and is moved on.
    """
    rows, k = values.shape
    width = chunk.shape[1]
    count = min(k, width)
    pool = nl.ndarray((rows, k + count), values.dtype)
    places = nl.ndarray((rows, k + count), nl.uint32)
    old, new = nl.ds(0, k), nl.ds(k, count)
    topk_into(pool[:, new], places[:, new], chunk, largest)
    # Only GpSimd adds integers exactly past 2**24.
    gpsimd = nisa.engine.gpsimd
    nisa.tensor_tensor(places[:, new], places[:, new], seen.broadcast(1, count), nl.add, gpsimd)
    # What was found earlier comes first, so that it wins ties. At the start, nothing was.
    nisa.tensor_copy(pool[:, old], values, engine=gpsimd)
    nisa.tensor_copy(places[:, old], indices, engine=gpsimd)
    if count == k:
        started = seen.view(nl.uint32).broadcast(1, k)
        nisa.tensor_copy_predicated(pool[:, old], pool[:, new], started, reverse_pred=True)
        nisa.tensor_copy_predicated(places[:, old], places[:, new], started, reverse_pred=True)
        nisa.tensor_copy_predicated(pool[:, new], values, started, reverse_pred=True)
    winners = nl.ndarray((rows, k), nl.uint32)
    topk_into(values, winners, pool, largest)
    nisa.nc_n_gather(indices, places, winners)
    step = nl.ndarray((rows, 1), nl.int32)
    nisa.memset(step, width, engine=gpsimd)
    nisa.tensor_tensor(seen, seen, step, nl.add, gpsimd)


def _ranked_words(data: nl.NkiTensor, k: int, largest: bool) -> nl.NkiTensor:
    """For 32-bit integers, which the chip can compare only half at a time."""
    upper = data.view(nl.int16 if data.dtype == nl.int32 else nl.uint16)[:, 1::2]
    lower = data.view(nl.uint16)[:, 0::2]
    last = nl.ndarray((data.shape[0], 1), nl.float32)
    nisa.tensor_copy(last, picked(upper, _ranked_columns(upper, k, largest)[:, k - 1 : k]))
    # Only among those that share the k-th upper half does the lower decide who is chosen.
    keys = nl.ndarray(data.shape, nl.float32)
    nisa.tensor_scalar(keys, upper, nl.subtract, last, op1=nl.multiply, operand1=65536.0)
    nisa.tensor_tensor(keys, keys, lower, nl.add)
    nisa.tensor_scalar(keys, keys, nl.maximum, -1.0, op1=nl.minimum, operand1=65536.0)
    columns = _ranked_columns(keys, k, largest)
    # Two stable sorts put the chosen in order.
    columns = picked(columns, _ranked_columns(picked(lower, columns), k, largest))
    return picked(columns, _ranked_columns(picked(upper, columns), k, largest))


def _ranked_columns(data: nl.NkiTensor, k: int, largest: bool) -> nl.NkiTensor:
    """The columns of the best `k` elements in each row, best first."""
    size = _group_size(data.shape[1], k)
    if size == 1:
        return scanned_columns(data, k, largest)
    columns = candidates(data, k, size, largest)
    return picked(columns, scanned_columns(picked(data, columns), k, largest))


def candidates(data: nl.NkiTensor, k: int, size: int, largest: bool) -> nl.NkiTensor:
    """The columns of each row's best `k` groups of `size`, in ascending order."""
    groups = scanned_columns(best_of_groups(data, size, largest), k, largest)
    return _members(groups, size, data.shape[1])


def _group_size(width: int, k: int) -> int:
    """The size with the fewest cycles on the vector engine, or 1 if a plain scan has."""
    passes = 3 if k <= 8 else 2 + (k + 7) // 8 * 2
    best, fewest = 1, passes * width if width <= _SEARCH_WIDTH else 2147483647
    for size in (2, 4, 8, 16, 32, 64, 128):
        groups, members = width // size, k * size + width % size
        if groups >= k and max(groups, members) <= _SEARCH_WIDTH:
            searched = max(groups, 64) + max(members, 64) + max(k, 64) + 160
            cycles = width * 5 // 2 + groups + passes * searched + 256
            if cycles < fewest:
                best, fewest = size, cycles
    return best


def best_of_groups(data: nl.NkiTensor, size: int, largest: bool) -> nl.NkiTensor:
    """The best element of each `size` columns, where NaN is largest."""
    rows, groups = data.shape[0], data.shape[1] // size
    best = nl.ndarray((rows, groups), nl.float32)
    # Marks are nonzero for the kind that wins a group: NaN, or for the smallest, the numbers.
    marked = nl.ndarray((rows, groups), nl.bfloat16)
    sign = 1.0 if largest else -1.0
    bias = filled((rows, 1), -sign * FIRST_NAN)
    for start in range(0, groups * size, BLOCK):
        count = min(BLOCK, groups * size - start)
        block, shape = data[:, start : start + count], (rows, count // size, size)
        marks = nl.ndarray((rows, count), nl.bfloat16)
        nisa.activation(marks, nl.relu, magnitude_bits(block), bias=bias, scale=sign)
        numbers = nl.ndarray((rows, count), nl.float32)
        nisa.tensor_copy(numbers, block, engine=spare_engine())
        nisa.tensor_copy_predicated(numbers, float("inf"), marks.view(nl.uint16), not largest)
        slots = nl.ds(start // size, count // size)
        op = nl.maximum if largest else nl.minimum
        nisa.tensor_reduce(best[:, slots], op, numbers.reshape(shape), axis=2)
        nisa.tensor_reduce(marked[:, slots], nl.maximum, marks.reshape(shape), axis=2)
    nisa.tensor_copy_predicated(best.view(nl.int32), NAN_32, marked.view(nl.uint16), not largest)
    return best


def _members(groups: nl.NkiTensor, size: int, width: int) -> nl.NkiTensor:
    """The columns of some groups and of the row's ungrouped end, ascending so that ties hold."""
    rows, k = groups.shape
    ranks, rest = (k + 7) // 8 * 8, width % size
    negated = filled((rows, ranks), float("-inf"))
    nisa.activation(negated[:, 0:k], nl.copy, groups, scale=-1.0)
    in_order = nl.ndarray((rows, ranks), nl.float32)
    for rank in range(0, ranks, 8):
        nisa.max8(in_order[:, rank : rank + 8], negated)
        if rank + 8 < ranks:
            nisa.nc_match_replace8(negated, negated, in_order[:, rank : rank + 8], float("-inf"))
    starts = nl.ndarray((rows, k), nl.uint32)
    nisa.activation(starts, nl.copy, in_order[:, 0:k], scale=-1.0 * size)
    columns = nl.ndarray((rows, k * size + rest), nl.uint32)
    grouped = columns[:, 0 : k * size]
    nisa.iota(grouped, [[0, k], [1, size]])
    repeated = starts.ap([[k, rows], [1, k], [0, size]])
    nisa.tensor_tensor(grouped, grouped, repeated, nl.add, nisa.engine.gpsimd)
    if rest > 0:
        nisa.iota(columns[:, k * size : k * size + rest], [[1, rest]], width - rest)
    return columns


def picked(data: nl.NkiTensor, columns: nl.NkiTensor) -> nl.NkiTensor:
    picked = nl.ndarray(columns.shape, data.dtype)
    nisa.nc_n_gather(picked, data, columns)
    return picked
