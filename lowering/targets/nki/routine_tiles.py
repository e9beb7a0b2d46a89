"""Chooses the routine for a selection that stands alone, and how it cuts its rows.

The times follow the library's source, and count the vector engine's cycles on one tile of rows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lowering.ir import TopK, volume
from lowering.refusal import Refusal
from lowering.targets.nki import costs
from lowering.targets.nki.chips import CORES, MAX_SEARCH_WIDTH, MIN_SEARCH_WIDTH, PARTITIONS, TRN2
from lowering.targets.nki.cutting import Selection, rows_of
from lowering.targets.nki.integers import EXACT

_WORD_BITS = 29  # as in library/keys.py
_QUADRANT = 32
# In elements of a partition, so that all fits trn1's SBUF.
_WIDEST_CHUNK = 4096  # of up to two words
_CUTOFF_CHUNK, _CUTOFF_WORDS = 1024, 3 * 8192
_MOST_SEARCHED = 512
_MOST_TOURNAMENTS = 32  # since their loop is unrolled
_GATHERING_PENALTY = 1.15  # AWS reports stale reads after a gather, and the network has none
_PACKING_PASSES = 24
_WAIT = costs.RESULT_LATENCY_CYCLES
_ADDRESSING = 3000  # cycles until the first transfer starts, and from the start of the last


class Tiles(NamedTuple):
    """How a routine cuts its rows, and the time that it would take."""

    seconds: float
    routine: str
    parts: int
    width: int
    group: int = 0  # for the routines that have groups
    scratch_bytes: int = 0


class _Rows(NamedTuple):
    height: int
    n: int
    k: int
    dtype: torch.dtype

    @property
    def bits(self) -> int:
        position = max(1, (self.n - 1).bit_length())
        return 8 * self.dtype.itemsize + position + self.dtype.is_floating_point

    @property
    def words(self) -> int:
        return math.ceil(self.bits / _WORD_BITS)

    def seconds(self, parts: int, cycles: float, transfers: int = 3) -> float:
        trips = math.ceil(self.height * parts / PARTITIONS / CORES)
        waits = 2 * costs.DMA_LATENCY_SECONDS + transfers * costs.DMA_ISSUE_SECONDS
        return trips * ((cycles + _ADDRESSING) / TRN2.vector_hz + waits)


def fastest_tiles(stage: Selection, dtype: torch.dtype) -> Tiles:
    rows = _Rows(volume(rows_of(stage)), volume(stage.over), stage.k, dtype)
    ways = (_sorts, _tournaments) if isinstance(stage, TopK) else (_bisections,)
    if tiles := min((each for way in ways for each in way(rows)), key=_rating, default=None):
        return tiles
    raise Refusal(f"a row of {rows.n} values and their weights does not fit in SBUF")


def _rating(tiles: Tiles) -> float:
    return tiles.seconds * (_GATHERING_PENALTY if tiles.routine == "best_of_parts" else 1)


def _sorts(rows: _Rows) -> Iterator[Tiles]:
    """library/sort.py. The cores share the parts of a lone row."""
    n, k, longest = rows.n, rows.k, _next_power_of_two(rows.n)
    widest = _WIDEST_CHUNK if rows.words <= 2 else _WIDEST_CHUNK // 2
    most_parts = PARTITIONS * (CORES if rows.height == 1 else 1)
    for parts in _powers_of_two(1, most_parts):
        for width in _powers_of_two(1, min(widest, longest // parts)):
            is_in_memory = parts * width < k
            if is_in_memory and (parts, width) != (most_parts, widest):
                continue
            scratch = is_in_memory * min(rows.height, CORES) * longest * 4 * rows.words
            seconds = rows.seconds(parts, _network(n, k, parts, width, rows.words))
            yield Tiles(seconds, "best_of_rows", parts, width, 1, scratch)
            is_grouped = rows.dtype.is_floating_point and n <= EXACT // 2 and not is_in_memory
            most = min(width, MAX_SEARCH_WIDTH // width, n // k) if is_grouped else 1
            for group in _powers_of_two(4, most):
                cycles = _network(math.ceil(n / group), k, parts, width, 2)
                cycles += _network(k * group, k, parts, width, rows.words)
                cycles += 4 * max(n // parts, width * group) + 3 * _ADDRESSING
                fetches = math.ceil(k * group / (parts * width)) * width // group
                yield Tiles(
                    rows.seconds(parts, cycles, fetches), "best_of_rows", parts, width, group
                )


def _network(n: int, k: int, parts: int, width: int, words: int) -> float:
    half, whole = _pass(width // 2), _pass(width)
    in_columns = (2 if words == 1 else 4 * words - 1) * half + words * _WAIT
    in_parts = 4 * words * whole + 4 * _WAIT
    chunk_bits, kept_bits = (parts * width).bit_length() - 1, (k - 1).bit_length()

    def exchange(bit: int) -> float:
        distance = 2**bit // width
        if distance == PARTITIONS:
            return in_parts + words * _loading(width * 4) + _ADDRESSING
        return in_parts + (distance >= _QUADRANT) * 3 * words * whole if distance else in_columns

    def merge(bits: int) -> float:
        return sum(map(exchange, range(bits))) + words * (half + _WAIT)

    chunks = math.ceil(n / (parts * width))
    cycles = _PACKING_PASSES * whole + sum(map(merge, range(1, kept_bits + 1)))
    cycles = chunks * cycles + (chunks - 1) * (in_parts + merge(kept_bits))
    return cycles + sum(exchange(bit) + merge(kept_bits) for bit in range(kept_bits, chunk_bits))


def _tournaments(rows: _Rows) -> Iterator[Tiles]:
    """library/tournament.py"""
    k, is_searchable = rows.k, rows.dtype.is_floating_point or rows.dtype.itemsize <= 2
    for parts in _powers_of_two(2, PARTITIONS if is_searchable and k <= _MOST_SEARCHED else 0):
        width = math.ceil(rows.n / parts)
        is_short = rows.height * parts <= _MOST_TOURNAMENTS * PARTITIONS
        if not (is_short and MIN_SEARCH_WIDTH <= width <= MAX_SEARCH_WIDTH):
            continue
        for group in _powers_of_two(1, max(1, min(width // (2 * k), 128))):
            cycles, members = _loading(width * rows.dtype.itemsize), width
            cycles -= (rows.n == parts * width) * _ADDRESSING * 0.7
            if group > 1:
                groups, members = width // group, k * group + width % group
                cycles += 2.5 * width + 5 * groups + 2 * min(width, 2048) + 4 * members + 2600
                cycles += 2 * math.ceil(k / 8) * (_pass(groups) + _pass(k) + 2 * _WAIT)
            cycles += 3 * (_pass(members) + _WAIT) + _play(members, k, parts.bit_length() - 1)
            yield Tiles(rows.seconds(parts, cycles), "best_of_parts", parts, width, group)


def _play(width: int, k: int, levels: int) -> float:
    cycles, ranks = 0.0, 8 * math.ceil(k / 8)
    for rank in range(0, ranks + 8 * (levels - 1), 8):
        merging, searching = _pass(2 * rank + 16), _pass(width) * (rank < min(ranks, width))
        cycles += max(2 * (merging + searching), 2 * merging + 4 * _WAIT, merging + 6 * _WAIT)
    return cycles + (levels + 1) * (4 * _pass(ranks) + 3 * _WAIT)


def _bisections(rows: _Rows) -> Iterator[Tiles]:
    """library/cutoff.py"""
    for parts in _powers_of_two(1, PARTITIONS):
        width = min(_CUTOFF_CHUNK, _next_power_of_two(math.ceil(rows.n / parts)))
        chunks = math.ceil(rows.n / (parts * width))
        if chunks * width * (rows.words + 1) <= _CUTOFF_WORDS:
            cycles = (rows.bits + _PACKING_PASSES) * chunks * _pass(width)
            cycles += rows.bits * (_pass(width) + 12 * _pass(1))
            yield Tiles(rows.seconds(parts, cycles), "cutoff_of_rows", parts, width)


def _pass(width: int) -> float:
    return max(width, costs.MIN_CYCLES) + costs.INSTRUCTION_CYCLES


def _loading(row_bytes: int) -> float:
    return costs.dma_seconds(TRN2, PARTITIONS * row_bytes) * TRN2.vector_hz


def _next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _powers_of_two(least: int, most: int) -> Iterator[int]:
    return (2**bits for bits in range(least.bit_length() - 1, most.bit_length()))
