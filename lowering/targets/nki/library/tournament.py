"""The best k of rows in HBM, for a moderate k and rows that fit one tile.

A row is cut into parts, one for each partition. Each part yields its best eight at a time, and a
binary tree merges those streams as they come, so all levels work in the same two instructions.
The earlier part is always on the left, which keeps the order of a stable sort.

Each partition is also a node. An odd one merges its own part with the one before it. Any other
whose lowest set bit is `b` merges the nodes at `b / 2` on either side of it.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.keys import bits_for
from lowering.targets.nki.library.parts import Rows, load_chunk, spread_rows, store_chunk
from lowering.targets.nki.library.scanning import next_eight, ordered_keys
from lowering.targets.nki.library.tiles import QUADRANT, filled, new_counter, spare_engine
from lowering.targets.nki.library.topk import candidates, fill_with_worst, picked


def best_of_parts(
    values: Rows,
    positions: Rows,
    data: Rows,
    first_row: int,
    rows: int,
    largest: bool,
    parts: int,
    width: int,
    group: int,
) -> None:
    """As `best_of_rows`. With `group` above 1, only the best groups of each part compete."""
    levels, ranks, counter = bits_for(parts), (values[2] + 7) // 8 * 8, new_counter(first_row)
    spread, tile = spread_rows(counter, rows, parts, 0), nl.ndarray((128, width), data[0].dtype)
    height = min(128 // parts, rows - first_row)
    if height * data[2] < 128 * width:
        fill_with_worst(tile, largest)
    if data[2] == parts * width:  # it need not wait for offsets
        pattern = [[data[1], height], [width, parts], [1, width]]
        nisa.dma_copy(tile[0 : height * parts], data[0].ap(pattern, offset=first_row * data[1]))
    else:
        load_chunk(tile, data, spread, 0)
    routes = _routes()
    if group > 1:
        members = candidates(tile, values[2], group, largest)
        tile = picked(tile, members)
    found, choices = _play(ordered_keys(tile, largest, True), ranks, levels, routes)
    best, places = picked(tile, found), nl.ndarray((128, ranks), nl.int32)
    first = nl.ndarray((128, 1), nl.float32)
    nisa.tensor_scalar(first, spread[1], nl.multiply, float(width))
    nisa.tensor_scalar(places, picked(members, found) if group > 1 else found, nl.add, first)
    for level in range(levels):
        # A node's first results wait for those of the levels below.
        winners, late = nl.ndarray((128, ranks), nl.uint32), 8 * level
        nisa.tensor_scalar(winners, choices[:, nl.ds(late, ranks)], nl.subtract, float(late))
        best = picked(_of_children(best, level), winners)
        places = picked(_of_children(places, level), winners)
    roots = spread_rows(counter, rows, parts, parts // 2)
    store_chunk(values, best, roots, 0)
    store_chunk(positions, places, roots, 0)


def _play(
    keys: nl.NkiTensor, ranks: int, levels: int, routes: list[list[nl.NkiTensor]]
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The columns of each part's best, and where each node found each of its results.

    The latter count the left child's results from 0, and the right one's from `ranks`.
    """
    length, own = ranks + 8 * (levels - 1), min(ranks, keys.shape[1])
    found, choices = nl.ndarray((128, ranks), nl.uint32), nl.ndarray((128, length), nl.uint32)
    nisa.memset(found, 0, engine=nisa.engine.gpsimd)
    pool, nothing = nl.ndarray((128, 2, length), nl.float32), filled((128, 8), float("-inf"))
    merged = nothing
    for rank in range(0, length, 8):
        fresh = next_eight(keys, found, rank, rank + 8 >= own) if rank < own else nothing
        _pass_up(pool.view(nl.uint8)[:, :, nl.ds(4 * rank, 32)], [fresh, merged], routes)
        merged = next_eight(pool[:, :, 0 : rank + 8], choices, rank, rank + 8 == length)
    # In each search, the right child's results began where the left one's ended.
    ends, gaps = nl.ndarray((128, length), nl.float32), nl.ndarray((128, length), nl.float32)
    nisa.iota(ends, [[8, length // 8], [0, 8]], 8)
    nisa.iota(gaps, [[-8, length // 8], [0, 8]], ranks - 8)
    nisa.tensor_tensor(ends, choices, ends, nl.greater_equal)
    nisa.tensor_tensor(gaps, gaps, ends, nl.multiply)
    nisa.tensor_tensor(gaps, gaps, choices, nl.add)
    return found, gaps


def _routes() -> list[list[nl.NkiTensor]]:
    """For each side, from parts and from nodes: 1 at `[p, q]` if `p` is that child of `q`."""
    ahead, lowest = nl.ndarray((128, 128), nl.float32), nl.ndarray((128, 128), nl.int32)
    negated, is_odd = nl.ndarray((128, 128), nl.int32), nl.ndarray((128, 128), nl.float32)
    nisa.iota(ahead, [[1, 128]], channel_multiplier=-1)
    nisa.iota(lowest, [[1, 128]])
    nisa.iota(negated, [[-1, 128]])
    nisa.tensor_tensor(lowest, lowest, negated, nl.bitwise_and)
    nisa.tensor_scalar(is_odd, lowest, nl.equal, 1.0)
    routes = []
    for side in range(2):
        of_part, of_node = nl.ndarray((128, 128), nl.bfloat16), nl.ndarray((128, 128), nl.bfloat16)
        nisa.scalar_tensor_tensor(of_part, ahead, nl.equal, 1.0 - side, nl.multiply, is_odd)
        nisa.scalar_tensor_tensor(of_node, ahead, nl.multiply, 2.0 - 4 * side, nl.equal, lowest)
        routes.append([of_part, of_node])
    return routes


def _pass_up(
    slots: nl.NkiTensor, keys: list[nl.NkiTensor], routes: list[list[nl.NkiTensor]]
) -> None:
    """By a product of their bytes, which is exact and leaves the vector engine to search."""
    pieces, bank = [], nl.ndarray((128, 64), nl.float32, nl.psum)
    for i in range(2):
        pieces.append(nl.ndarray((128, 32), nl.bfloat16))
        nisa.tensor_copy(pieces[i], keys[i].view(nl.uint8), engine=spare_engine())
    for side in range(2):
        for i in range(2):
            nisa.nc_matmul(
                bank[:, nl.ds(32 * side, 32)], routes[side][i], pieces[i], accumulate=i > 0
            )
    nisa.activation(slots, nl.copy, bank)


def _of_children(tile: nl.NkiTensor, level: int) -> nl.NkiTensor:
    """For the nodes of a level, the rows of their two children side by side."""
    ranks, reach = tile.shape[1], 2**level // 2
    both = nl.ndarray((128, 2 * ranks), tile.dtype)
    if 2**level >= QUADRANT:
        nisa.memset(both, 0, engine=nisa.engine.gpsimd)
    for side in range(2):
        columns = nl.ds(side * ranks, ranks)
        step = side - 1 if level == 0 else (2 * side - 1) * reach
        if 2**level < QUADRANT:
            sources = []
            for node in range(QUADRANT):
                sources.append((node + step) % QUADRANT)
            nisa.nc_stream_shuffle(both[:, columns], tile, sources)
        else:
            for node in range(2**level, 128, 2 ** (level + 1)):
                start, child = (node + step) // QUADRANT * QUADRANT, (node + step) % QUADRANT
                target = both[nl.ds(node, QUADRANT), columns]
                nisa.nc_stream_shuffle(target, tile[nl.ds(start, QUADRANT), :], [child] * QUADRANT)
    return both
