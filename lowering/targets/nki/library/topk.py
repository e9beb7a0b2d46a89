"""Top-k along the rows of a tile, in the order of a stable sort.

The chip finds eight values at a time: `max8` names them, and `nc_match_replace8` gives their
positions and overwrites them with a marker. Neither is defined on NaN, and a marker of -inf looks
like data. So the search runs on keys, which leave room for NaN and the marker:

- Scaling by the float32 just below 1 moves each normal number one step towards zero. That keeps
  their order and frees the largest finite magnitude.
- NaN takes a freed key, which puts it on the wrong side of infinity. Swapping the two over the
  whole row would cost two more passes, so each round corrects its eight values instead: the count
  of NaNs tells which ranks are theirs.

Every float32 is in use, so the room comes at a price: the smallest normal magnitude,
1.17549435e-38, ties with the next one up (the next two, for smallest first).
"""

import nki.isa as nisa
import nki.language as nl

_SEARCH_WIDTH = 16384  # the longest row that the 8-wide instructions take
_KEY_BLOCK = 2048  # keys are made in blocks, so that the scalar and vector engines overlap
_MERGE_WIDTH = 4096  # merges of at least this many columns hide their fixed cost
_BELOW_ONE = 0.99999994
_LARGEST = 3.4028235e38
_SECOND_LARGEST = 3.4028233e38
_THIRD_LARGEST = 3.4028231e38


def topk(data: nl.NkiTensor, k: int, largest: bool = True) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The `k` largest, or smallest, elements in each row of a 2-D SBUF tile, which is not changed.

    Returns two `[rows, k]` SBUF tiles: the elements themselves, sorted, and their columns as
    uint32. Ties go to the lowest column, NaN is largest, and -0.0 equals 0.0.
    """
    assert len(data.shape) == 2, "topk takes a 2-D tile"
    rows, width = data.shape
    assert k >= 1 and k <= width, f"k must be between 1 and the row's length, {width}"
    head = width if width <= _SEARCH_WIDTH else max(k, _MERGE_WIDTH)
    indices = _ranked_columns(data[:, 0:head], k, largest)
    values = nl.ndarray((rows, k), dtype=data.dtype, buffer=nl.sbuf)
    nisa.nc_n_gather(values, data[:, 0:head], indices)
    if head < width:
        seen = nl.ndarray((rows, 1), dtype=nl.int32, buffer=nl.sbuf)
        nisa.memset(seen, head)
        merge_topk(values, indices, seen, data[:, head:width], largest)
    return values, indices


def merge_topk(
    values: nl.NkiTensor,
    indices: nl.NkiTensor,
    seen: nl.NkiTensor,
    chunk: nl.NkiTensor,
    largest: bool = True,
) -> None:
    """Update, in place, a result of `topk` with the rows' next columns.

    `chunk` is in SBUF or PSUM, and is converted to the type of `values`. `seen` is an int32
    `[rows, 1]` tile that holds the index of the chunk's first column, and is moved past its last.
    """
    rows, k = values.shape
    width = chunk.shape[1]
    assert 2 * k <= _SEARCH_WIDTH, "merging takes a k of at most 8192"
    step = min(max(8 * k, _MERGE_WIDTH), _SEARCH_WIDTH - k)
    for start in range(0, width, step):
        count = min(step, width - start)
        # The running values come first, so that they win ties.
        pool = nl.ndarray((rows, k + count), dtype=values.dtype, buffer=nl.sbuf)
        engine = _spare_engine()
        nisa.tensor_copy(pool[:, 0:k], values, engine=engine)
        nisa.tensor_copy(pool[:, k : k + count], chunk[:, start : start + count], engine=engine)
        columns = _ranked_columns(pool, k, largest)
        nisa.nc_n_gather(values, pool, columns)
        _merge_indices(indices, seen, columns, count)


def _merge_indices(
    indices: nl.NkiTensor, seen: nl.NkiTensor, columns: nl.NkiTensor, count: int
) -> None:
    """Turn columns of a pool, `k` running values and then `count` new ones, into indices."""
    rows, k = indices.shape
    # With the chunk's first index at the end of the table, index = table[slot] + column - slot.
    table = nl.ndarray((rows, k + 1), dtype=nl.uint32, buffer=nl.sbuf)
    nisa.tensor_copy(table[:, 0:k], indices, engine=nisa.engine.gpsimd)
    nisa.tensor_copy(table[:, k : k + 1], seen.view(nl.uint32), engine=nisa.engine.gpsimd)
    slots = nl.ndarray((rows, k), dtype=nl.uint32, buffer=nl.sbuf)
    nisa.tensor_scalar(slots, columns, nl.minimum, k)
    beyond = nl.ndarray((rows, k), dtype=nl.uint32, buffer=nl.sbuf)
    nisa.tensor_scalar(beyond, columns, nl.subtract, k, op1=nl.maximum, operand1=0)
    nisa.nc_n_gather(indices, table, slots)
    # Only GpSimd adds integers exactly past 2**24.
    nisa.tensor_tensor(indices, indices, beyond, nl.add, engine=nisa.engine.gpsimd)
    advance = nl.ndarray((rows, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.memset(advance, count, engine=nisa.engine.gpsimd)
    nisa.tensor_tensor(seen, seen, advance, nl.add, engine=nisa.engine.gpsimd)


def _ranked_columns(data: nl.NkiTensor, k: int, largest: bool) -> nl.NkiTensor:
    """The columns of the best `k` elements in each row, best first."""
    rows, width = data.shape
    assert data.dtype != nl.int32 and data.dtype != nl.uint32, "the chip compares in float32"
    ranks = (k + 7) // 8 * 8
    nan_key = _LARGEST if largest else -_SECOND_LARGEST
    marker = float("-inf") if largest else -_LARGEST

    keys = nl.ndarray((rows, max(width, 8)), dtype=nl.float32, buffer=nl.sbuf)
    if width < 8:
        nisa.memset(keys[:, width:8], marker)
    numbers = _write_keys(keys, data, nan_key, largest)
    if largest and k > 8:
        # A -inf that makes the cut is in the first k columns: lift those above the marker.
        nisa.tensor_scalar(keys[:, 0:k], keys[:, 0:k], nl.maximum, -_LARGEST)
    extremes = _extreme_keys(numbers, width, ranks, nan_key, largest)

    columns = nl.ndarray((rows, ranks), dtype=nl.uint32, buffer=nl.sbuf)
    for rank in range(0, ranks, 8):
        best = nl.ndarray((rows, 8), dtype=nl.float32, buffer=nl.sbuf)
        nisa.max8(best, keys)
        nisa.tensor_copy_predicated(best, extremes[:, rank : rank + 8], _is_extreme(best, largest))
        if rank + 8 == ranks:
            nisa.nc_find_index8(columns[:, rank : rank + 8], keys, best)
        elif nisa.get_nc_version() == nisa.nc_version.gen2:  # where AWS avoids dst_idx
            nisa.nc_find_index8(columns[:, rank : rank + 8], keys, best)
            nisa.nc_match_replace8(keys, keys, best, marker)
        else:
            # It serves its slots last to first. Reversed views give ties their columns in order.
            wanted = best.ap([[8, rows], [-1, 8]], offset=7)
            found = columns.ap([[ranks, rows], [-1, 8]], offset=rank + 7)
            nisa.nc_match_replace8(keys, keys, wanted, marker, dst_idx=found)
    return columns[:, 0:k]


def _write_keys(
    keys: nl.NkiTensor, data: nl.NkiTensor, nan_key: float, largest: bool
) -> nl.NkiTensor:
    """Fill `keys` so that the best is largest. Returns how many in each row are not NaN."""
    rows, width = data.shape
    scale = _BELOW_ONE if largest else -_BELOW_ONE
    engine = _spare_engine()
    numbers = nl.ndarray((rows, 1), dtype=nl.float32, buffer=nl.sbuf)
    for start in range(0, width, _KEY_BLOCK):
        stop = min(start + _KEY_BLOCK, width)
        block = keys[:, start:stop]
        # Adding 0.0 turns -0.0 into 0.0.
        nisa.tensor_scalar(
            block, data[:, start:stop], nl.multiply, scale, op1=nl.add, operand1=0.0, engine=engine
        )
        if not largest and data.dtype == nl.float32:  # NaN and the marker need a key each
            nisa.tensor_scalar(block, block, nl.multiply, _BELOW_ONE, engine=engine)
        # After arithmetic a NaN shows in its upper half, and 16-bit tiles are read twice as fast.
        upper_halves = keys.view(nl.bfloat16)[:, 2 * start + 1 : 2 * stop : 2]
        is_number = nl.ndarray(block.shape, dtype=nl.uint16, buffer=nl.sbuf)
        nisa.tensor_scalar(is_number, upper_halves, nl.less_equal, float("inf"))
        nisa.tensor_copy_predicated(block, nan_key, is_number, reverse_pred=True)
        nisa.activation(
            nl.ndarray(block.shape, dtype=nl.uint8, buffer=nl.sbuf),
            nl.copy,
            is_number,
            reduce_op=nl.add,
            reduce_res=numbers if stop == width else None,
            reduce_cmd=nisa.reduce_cmd.reset_reduce if start == 0 else nisa.reduce_cmd.reduce,
        )
    return numbers


def _extreme_keys(
    numbers: nl.NkiTensor, width: int, ranks: int, nan_key: float, largest: bool
) -> nl.NkiTensor:
    """For each rank, the key to look for if it holds NaN or the infinity next to NaN."""
    shape = (numbers.shape[0], ranks)
    ascending_rank = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    nisa.iota(ascending_rank, [[-1 if largest else 1, ranks]], width - 1 if largest else 0)
    is_number = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_scalar(is_number, ascending_rank, nl.less, numbers)
    # Twice NaN's key overflows to that infinity.
    extremes = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    engine = _spare_engine()
    nisa.tensor_scalar(
        extremes, is_number, nl.multiply, nan_key, op1=nl.add, operand1=nan_key, engine=engine
    )
    return extremes


def _is_extreme(keys: nl.NkiTensor, largest: bool) -> nl.NkiTensor:
    """Nonzero for keys that lie beyond every finite element's, at the end where NaN belongs."""
    sign = 1.0 if largest else -1.0
    limit = _SECOND_LARGEST if largest else _THIRD_LARGEST
    # The scalar engine cannot compare, but storing a negative difference as uint8 gives 0.
    excess = nl.ndarray(keys.shape, dtype=nl.uint8, buffer=nl.sbuf)
    engine = _spare_engine()
    nisa.tensor_scalar(excess, keys, nl.multiply, sign, op1=nl.add, operand1=-limit, engine=engine)
    return excess


def _spare_engine() -> nisa.engine:
    """Where copies and scalings go: off the vector engine, which the search keeps busy."""
    if nisa.get_nc_version() == nisa.nc_version.gen2:
        return nisa.engine.vector
    return nisa.engine.scalar
