"""Where the running sum of a sorted row's weights first exceeds a budget, without the sort.

The rows stay in SBUF as words, spread over the partitions. The answer's bits are found one by one,
from the highest: each takes a pass, which adds the weights of all that come before a trial word.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.keys import (
    PAST_ALL_WORDS,
    WORD_BASE,
    WORD_BITS,
    from_words,
    key_bits,
)
from lowering.targets.nki.library.parts import (
    Rows,
    Spread,
    loaded_chunk,
    row_offsets,
    spread_rows,
    store_chunk,
)
from lowering.targets.nki.library.sort import Words, element_words
from lowering.targets.nki.library.tiles import filled
from lowering.targets.nki.library.topk import fill_with_worst

_LARGEST_SHARE = 1e36  # of a part in its row's sum, so that 128 of them stay finite


def cutoff_of_rows(
    values: Rows,
    positions: Rows,
    data: Rows,
    budgets: Rows,
    weights: list[Rows],
    first_row: nl.NkiTensor,
    rows: int,
    largest: bool,
    parts: int,
    width: int,
) -> None:
    """Fill one tile's rows of `values` and `positions`. If `weights` is empty, each is 1."""
    spread, n = spread_rows(first_row, rows, parts, 0), data[2]
    chunks, loads = [], []
    for start in range(0, n, parts * width):
        chunks.append(element_words(data, spread, start, width, largest))
        for each in weights:
            loads.append(loaded_chunk(each, spread, start, width))
    budget, same_row = _of_each_row(budgets, spread), _same_row(parts)
    is_found = _exceeds(chunks, loads, 0, filled((128, 1), PAST_ALL_WORDS), budget, same_row)
    value, found = nl.ndarray((128, data[3]), data[0].dtype), []
    bits = key_bits(value, 1, n)
    for i in range(len(chunks[0])):
        word = nl.ndarray((128, 1), nl.int32)
        nisa.memset(word, WORD_BASE)
        for bit in range((bits - 1) % WORD_BITS if i == 0 else WORD_BITS - 1, -1, -1):
            trial = nl.ndarray((128, 1), nl.int32)
            nisa.tensor_scalar(trial, word, nl.bitwise_or, 2**bit)
            is_before = _exceeds(chunks, loads, i, trial.view(nl.float32), budget, same_row)
            nisa.tensor_copy_predicated(word, trial, is_before, reverse_pred=True)
        found.append(word.view(nl.float32))
        if i + 1 < len(chunks[0]):
            for words in chunks:
                _settle(words[i + 1], words[i], found[i])
    position = from_words(value, found, n, largest)
    nisa.tensor_copy_predicated(position, n, is_found, reverse_pred=True)
    last, is_kept = nl.ndarray(value.shape, value.dtype), is_found.broadcast(1, data[3])
    fill_with_worst(last, largest)
    nisa.tensor_copy_predicated(value, last, is_kept, reverse_pred=True)
    store_chunk(values, value, spread, 0)
    store_chunk(positions, position, spread, 0)


def _exceeds(
    chunks: list[Words],
    weights: list[nl.NkiTensor],
    number: int,
    limit: nl.NkiTensor,
    budget: nl.NkiTensor,
    same_row: nl.NkiTensor,
) -> nl.NkiTensor:
    """Whether the elements whose word of this number is below `limit` outweigh the budget."""
    share = nl.ndarray((128, 1), nl.float32)
    for i in range(len(chunks)):
        word = chunks[i][number]
        counted = nl.ndarray(word.shape, nl.float32)
        if len(weights) > 0:
            nisa.scalar_tensor_tensor(counted, word, nl.less, limit, nl.multiply, weights[i])
        else:
            nisa.tensor_scalar(counted, word, nl.less, limit)
        command = nisa.reduce_cmd.reset_reduce if i == 0 else nisa.reduce_cmd.reduce
        total = share if i == len(chunks) - 1 else None
        nisa.activation(
            counted, nl.copy, counted, reduce_op=nl.add, reduce_res=total, reduce_cmd=command
        )
    # The product would hand one row's NaN or infinity to all the others.
    is_number = nl.ndarray((128, 1), nl.uint8)
    nisa.tensor_scalar(is_number, share, nl.greater_equal, 0.0)
    nisa.tensor_copy_predicated(share, 0.0, is_number, reverse_pred=True)
    nisa.tensor_scalar(share, share, nl.minimum, _LARGEST_SHARE)
    sums, rounded = nl.ndarray((128, 1), nl.float32, nl.psum), nl.ndarray((128, 1), budget.dtype)
    nisa.nc_matmul(sums, same_row, share, accumulate=False)
    nisa.tensor_copy(rounded, sums)
    is_over = nl.ndarray((128, 1), nl.uint8)
    nisa.tensor_tensor(is_over, rounded, budget, nl.greater)
    return is_over


def _settle(following: nl.NkiTensor, word: nl.NkiTensor, found: nl.NkiTensor) -> None:
    """Only where a word is the one found does the next decide."""
    differs = nl.ndarray(word.shape, nl.uint8)
    nisa.tensor_scalar(differs, word, nl.less, found)
    nisa.tensor_copy_predicated(following, 0.0, differs)
    nisa.tensor_scalar(differs, word, nl.greater, found)
    nisa.tensor_copy_predicated(following, PAST_ALL_WORDS, differs)


def _of_each_row(tensor: Rows, spread: Spread) -> nl.NkiTensor:
    column, first = nl.ndarray((128, 1), tensor[0].dtype), nl.ndarray((128, 1), nl.int32)
    nisa.memset(first, 0)
    offsets = row_offsets(tensor, spread, first)
    nisa.dma_copy(column, tensor[0].ap([[1, 128], [1, 1]], vector_offset=offsets))
    return column


def _same_row(parts: int) -> nl.NkiTensor:
    """1 for each two partitions that hold parts of one row."""
    ahead, matrix = nl.ndarray((128, 128), nl.float32), nl.ndarray((128, 128), nl.float32)
    nisa.iota(ahead, [[-parts, 128 // parts], [0, parts]], channel_multiplier=1)
    nisa.tensor_scalar(matrix, ahead, nl.less, float(parts))
    nisa.scalar_tensor_tensor(matrix, ahead, nl.greater_equal, 0.0, nl.multiply, matrix)
    return matrix
