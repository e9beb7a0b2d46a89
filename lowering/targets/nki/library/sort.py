"""The best k of rows in HBM, in the order of a stable sort, for any k up to the rows' length.

A tile holds `128 // parts` rows, and `parts * width` elements of each: a chunk. Each chunk is
sorted in blocks of k, rounded up to a power of two. The better half of two blocks is bitonic, so
merging it costs little. No step depends on the data, and the network gathers nothing within SBUF.

With `group` above 1 the network runs twice, on far fewer elements: first on the best of each
`group` neighbours, and then on the members of the k groups that won, which DMA fetches again.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.keys import bits_for, from_words, to_words
from lowering.targets.nki.library.network import (
    comes_later,
    exchange,
    merge_blocks,
    sort_blocks,
    take_where,
)
from lowering.targets.nki.library.parts import (
    Rows,
    Spread,
    load_chunk,
    loaded_chunk,
    numbered,
    part_bits,
    row_offsets,
    spread_rows,
    store_chunk,
)
from lowering.targets.nki.library.topk import best_of_groups, fill_with_worst

Words = list[nl.NkiTensor]


def best_of_rows(
    values: Rows,
    positions: Rows,
    data: Rows,
    first_row: nl.NkiTensor,
    rows: int,
    largest: bool,
    parts: int,
    width: int,
    group: int,
) -> None:
    """Fill one tile's rows of `values` and of the int32 `positions`."""
    spread = spread_rows(first_row, rows, parts, 0)
    n, k, chunk = data[2], values[2], parts * width
    if k > chunk:
        runs = _sorted_runs(data, spread, width, largest)
        for start in range(0, k, chunk):
            words = _load_run(runs, start // chunk)
            _store_best(values, positions, words, start, n, spread, largest)
        return
    best: Words = []
    uppers = part_bits(spread)
    if group > 1:
        groups = (n + group - 1) // group
        for start in range(0, groups, chunk):
            words = _group_words(data, spread, start, width, group, largest)
            best = _with_chunk(best, words, k, uppers)
        maxima = nl.ndarray((128, width), nl.float32)
        winners = from_words(maxima, _best_block(best, k, uppers), groups, largest)
        store_chunk(positions, winners, spread, 0)  # only so that DMA deals them out again
        if parts > 128:
            nisa.core_barrier(positions[0], (0, 1))
        best = []
    for start in range(0, k * group if group > 1 else n, chunk):
        if group > 1:
            words = _member_words(data, positions, spread, start, width, group, largest)
        else:
            words = element_words(data, spread, start, width, largest)
        best = _with_chunk(best, words, k, uppers)
    _store_best(values, positions, _best_block(best, k, uppers), 0, n, spread, largest)


def _with_chunk(best: Words, words: Words, k: int, uppers: list[nl.NkiTensor]) -> Words:
    """Each block keeps the best of itself and of the chunk's. Odd blocks descend."""
    bits = bits_for(k)
    if len(best) == 0:
        return sort_blocks(words, bits, 1, uppers)
    words = sort_blocks(words, bits, 0, uppers)
    take_where(best, words, comes_later(best, words))
    return merge_blocks(best, bits, bits, 1, uppers)


def _best_block(words: Words, k: int, uppers: list[nl.NkiTensor]) -> Words:
    """Bring the best of all blocks into the first."""
    bits = bits_for(k)
    for bit in range(bits, bits_for(words[0].shape[1]) + len(uppers)):
        words = merge_blocks(exchange(words, bit, uppers), bits, bit + 1, 1, uppers)
    return words


def element_words(data: Rows, spread: Spread, start: int, width: int, largest: bool) -> Words:
    positions, is_padding = numbered(spread, start, width, data[2])
    return to_words(
        loaded_chunk(data, spread, start, width), positions, is_padding, data[2], largest
    )


def _group_words(
    data: Rows, spread: Spread, start: int, width: int, group: int, largest: bool
) -> Words:
    tile, groups = nl.ndarray((128, width * group), data[0].dtype), (data[2] + group - 1) // group
    fill_with_worst(tile, largest)
    load_chunk(tile, data, spread, start * group)
    positions, is_padding = numbered(spread, start, width, groups)
    return to_words(best_of_groups(tile, group, largest), positions, is_padding, groups, largest)


def _member_words(
    data: Rows, winners: Rows, spread: Spread, start: int, width: int, group: int, largest: bool
) -> Words:
    """A group that would pass the row's end is fetched from earlier, and its front is padding."""
    n, count = data[2], width // group
    firsts, starts = nl.ndarray((128, count), nl.int32), nl.ndarray((128, count), nl.int32)
    nisa.memset(firsts, (n + group - 1) // group)
    load_chunk(firsts, winners, spread, start // group)
    nisa.tensor_scalar(firsts, firsts, nl.multiply, float(group))
    nisa.tensor_scalar(starts, firsts, nl.minimum, float(n - group))
    offsets, tile = row_offsets(data, spread, starts), nl.ndarray((128, width), data[0].dtype)
    for i in range(count):
        members = data[0].ap([[1, 128], [1, group]], vector_offset=offsets[:, nl.ds(i, 1)])
        nisa.dma_copy(tile[:, nl.ds(i * group, group)], members)
    repeated = [[count, 128], [1, count], [0, group]]
    positions, is_padding = nl.ndarray((128, width), nl.int32), nl.ndarray((128, width), nl.uint8)
    nisa.iota(positions, [[0, count], [1, group]])
    nisa.tensor_tensor(positions, positions, starts.ap(repeated), nl.add, nisa.engine.vector)
    nisa.tensor_tensor(is_padding, positions, firsts.ap(repeated), nl.less)
    return to_words(tile, positions, is_padding, n, largest)


def _store_best(
    values: Rows, positions: Rows, words: Words, start: int, n: int, spread: Spread, largest: bool
) -> None:
    tile = nl.ndarray((128, words[0].shape[1] * values[3]), values[0].dtype)
    store_chunk(positions, from_words(tile, words, n, largest), spread, start)
    store_chunk(values, tile, spread, start)


def _sorted_runs(data: Rows, spread: Spread, width: int, largest: bool) -> Words:
    """Whole rows, sorted chunk by chunk in HBM: the network goes on with the chunks' numbers."""
    uppers = part_bits(spread)
    bits = bits_for(width) + len(uppers)
    levels = bits_for(data[2]) - bits
    runs: Words = []
    for i in range(2**levels):
        words = element_words(data, spread, i * 2**bits, width, largest)
        for _ in range(len(runs), len(words)):
            runs.append(nl.ndarray((2**levels, 128, width), nl.float32, nl.private_hbm))
        _store_run(runs, i, sort_blocks(words, bits, 1 - i % 2, uppers))
    for level in range(1, levels + 1):
        for bit in range(level - 1, -1, -1):
            for i in range(2**levels):
                if i // 2**bit % 2 == 0:
                    _exchange_runs(runs, i, i + 2**bit, i // 2**level % 2 == 1)
        for i in range(2**levels):
            falling = 1 - i // 2**level % 2
            _store_run(runs, i, merge_blocks(_load_run(runs, i), bits, bits, falling, uppers))
    return runs


def _exchange_runs(runs: Words, first: int, second: int, descends: bool) -> None:
    lows, highs = _load_run(runs, first), _load_run(runs, second)
    is_wrong = comes_later(lows, highs)
    take_where(lows, highs, is_wrong)
    take_where(highs, _load_run(runs, first), is_wrong)
    _store_run(runs, second if descends else first, lows)
    _store_run(runs, first if descends else second, highs)


def _load_run(runs: Words, number: int) -> Words:
    words = []
    for i in range(len(runs)):
        words.append(nl.ndarray((128, runs[i].shape[2]), nl.float32))
        nisa.dma_copy(words[i], runs[i][number])
    return words


def _store_run(runs: Words, number: int, words: Words) -> None:
    for i in range(len(runs)):
        nisa.dma_copy(runs[i][number], words[i])
