"""Finds the best of each row of a tile eight at a time, in the order of a stable sort.

`max8` names eight values, and `nc_match_replace8` gives their positions and overwrites them with a
marker. Neither is defined on NaN, and a marker of -inf looks like data. So the search runs on keys.
Scaling by the float32 just below 1 moves each normal number one step towards zero, which keeps
their order and frees the largest finite magnitude for NaN and the infinities.

Every float32 is in use, so the room comes at a price: the smallest normal magnitude,
1.17549435e-38, ties with the next one up (the next two, for smallest first).
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.tiles import filled, spare_engine

BLOCK = 2048  # a row is prepared in blocks, so that the scalar and vector engines overlap
NAN_32 = 0x7FC00000  # as bits, since NKI's parser may read a NaN constant as 0
NAN_16 = 0x7FC0  # in float16 and in bfloat16
FIRST_NAN = 32640.5  # the bits of a bfloat16 magnitude exceed this only for NaN
_BELOW_ONE = 0.99999994
_LARGEST = 3.4028235e38
_SECOND_LARGEST = 3.4028233e38
_THIRD_LARGEST = 3.4028231e38
_LAST_STEP = 2.028241e31  # between those


def scanned_columns(data: nl.NkiTensor, k: int, largest: bool) -> nl.NkiTensor:
    """The columns of the best `k` in each row."""
    if k <= 8:
        return _first_eight(data, largest)[:, 0:k]
    keys, ranks = ordered_keys(data, largest, False), (k + 7) // 8 * 8
    columns = nl.ndarray((data.shape[0], ranks), nl.uint32)
    for rank in range(0, ranks, 8):
        next_eight(keys, columns, rank, is_last=rank + 8 == ranks)
    return columns[:, 0:k]


def next_eight(keys: nl.NkiTensor, columns: nl.NkiTensor, rank: int, is_last: bool) -> nl.NkiTensor:
    """Take the eight largest keys out, and write their places to `columns` from `rank` on."""
    rows, ranks = columns.shape
    best = nl.ndarray((rows, 8), nl.float32)
    nisa.max8(best, keys)
    if is_last or nisa.get_nc_version() == nisa.nc_version.gen2:  # where AWS avoids dst_idx
        nisa.nc_find_index8(columns[:, rank : rank + 8], keys, best)
        if not is_last:
            nisa.nc_match_replace8(keys, keys, best, float("-inf"))
    else:
        # It serves its slots last to first. Reversed views give ties their columns in order.
        wanted = best.ap([[8, rows], [-1, 8]], offset=7)
        found = columns.ap([[ranks, rows], [-1, 8]], offset=rank + 7)
        nisa.nc_match_replace8(keys, keys, wanted, float("-inf"), dst_idx=found)
    return best


def ordered_keys(data: nl.NkiTensor, largest: bool, is_alone: bool) -> nl.NkiTensor:
    """Keys above -inf, of which the best element has the largest.

    The scalar engine finds the NaNs, unless no other tile keeps the vector engine busy meanwhile.
    """
    keys, bias = nl.ndarray(data.shape, nl.float32), filled((data.shape[0], 1), -FIRST_NAN)
    step, end = (_LARGEST, _LARGEST) if largest else (-_LAST_STEP, -_SECOND_LARGEST)
    for start in range(0, data.shape[1], BLOCK):
        columns = nl.ds(start, min(BLOCK, data.shape[1] - start))
        block = keys[:, columns]
        is_nan, limits = nl.ndarray(block.shape, nl.uint8), nl.ndarray(block.shape, nl.float32)
        if is_alone:
            nisa.tensor_tensor(is_nan, data[:, columns], data[:, columns], nl.not_equal)
        else:
            nisa.activation(is_nan, nl.sign, magnitude_bits(data[:, columns]), bias=bias)
        _scale(block, data[:, columns], largest)
        # NaN's limit lies a step beyond that of the numbers.
        _multiply_add(limits, is_nan, step, end)
        nisa.tensor_copy_predicated(block, float("inf" if largest else "-inf"), is_nan)
        if largest:
            nisa.scalar_tensor_tensor(block, block, nl.maximum, -_LARGEST, nl.minimum, limits)
        else:
            nisa.tensor_tensor(block, block, limits, nl.maximum)
    return keys


def magnitude_bits(data: nl.NkiTensor) -> nl.NkiTensor:
    magnitudes = nl.ndarray(data.shape, nl.bfloat16)
    nisa.activation(magnitudes, nl.abs, data)
    return magnitudes.view(nl.uint16)


def _first_eight(data: nl.NkiTensor, largest: bool) -> nl.NkiTensor:
    """A pass fewer than `ordered_keys` takes, which leaves NaN on the wrong side of infinity.

    The eight values are corrected instead: the count of NaNs tells which ranks are theirs.
    """
    rows, width = data.shape
    nan_key = _LARGEST if largest else -_SECOND_LARGEST
    keys = nl.ndarray((rows, max(width, 8)), nl.float32)
    if width < 8:
        nisa.memset(keys[:, width:8], float("-inf") if largest else -_LARGEST)
    balance = _write_keys(keys, data, nan_key, largest)
    # A rank holds a number if the balance plus its margin is positive.
    margins, is_number = nl.ndarray((rows, 8), nl.float32), nl.ndarray((rows, 8), nl.uint8)
    nisa.iota(margins, [[2 if largest else -2, 8]], 1 - width if largest else width - 1)
    nisa.activation(is_number, nl.sign, margins, bias=balance)
    due, best = nl.ndarray((rows, 8), nl.float32), nl.ndarray((rows, 8), nl.float32)
    _multiply_add(due, is_number, nan_key, nan_key)  # twice NaN's key overflows to that infinity
    nisa.max8(best, keys)
    is_extreme, columns = nl.ndarray((rows, 8), nl.uint8), nl.ndarray((rows, 8), nl.uint32)
    sign, limit = (1.0, _SECOND_LARGEST) if largest else (-1.0, _THIRD_LARGEST)
    _multiply_add(is_extreme, best, sign, -limit)
    nisa.tensor_copy_predicated(best, due, is_extreme)
    nisa.nc_find_index8(columns, keys, best)
    return columns


def _write_keys(
    keys: nl.NkiTensor, data: nl.NkiTensor, nan_key: float, largest: bool
) -> nl.NkiTensor:
    """Returns each row's numbers less its NaNs."""
    rows, width = data.shape
    bias, balance = filled((rows, 1), FIRST_NAN), nl.ndarray((rows, 1), nl.float32)
    for start in range(0, width, BLOCK):
        stop = min(start + BLOCK, width)
        block = keys[:, start:stop]
        _scale(block, data[:, start:stop], largest)
        # The scalar engine cannot compare, but a sign of -1 is stored in a uint8 as 0.
        is_number = nl.ndarray(block.shape, nl.uint8)
        nisa.activation(
            is_number,
            nl.sign,
            magnitude_bits(data[:, start:stop]),
            bias=bias,
            scale=-1.0,
            reduce_op=nl.add,
            reduce_res=balance if stop == width else None,
            reduce_cmd=nisa.reduce_cmd.reset_reduce if start == 0 else nisa.reduce_cmd.reduce,
        )
        nisa.tensor_copy_predicated(block, nan_key, is_number, reverse_pred=True)
    return balance


def _scale(keys: nl.NkiTensor, data: nl.NkiTensor, largest: bool) -> None:
    """Adding 0.0 turns -0.0 into 0.0."""
    _multiply_add(keys, data, _BELOW_ONE if largest else -_BELOW_ONE, 0.0)
    if not largest and data.dtype == nl.float32:  # two keys have to be free at the same end
        nisa.tensor_scalar(keys, keys, nl.multiply, _BELOW_ONE, engine=spare_engine())


def _multiply_add(result: nl.NkiTensor, data: nl.NkiTensor, factor: float, term: float) -> None:
    nisa.tensor_scalar(
        result, data, nl.multiply, factor, op1=nl.add, operand1=term, engine=spare_engine()
    )
