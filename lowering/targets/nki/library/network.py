"""A bitonic network on rows that are spread over the partitions. It sorts in ascending order.

An element is a list of words, as `keys.py` makes them, and each word has a `[128, width]` tile.
A row fills some neighbouring partitions, its parts, or all those of both cores. So the low bits of
a position name a column, and the others a part. `uppers` has a column for each of the latter, which
is 1 where it is set.

A block that has to descend is negated, sorted like the others, and negated again.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.keys import bits_for
from lowering.targets.nki.library.tiles import QUADRANT, spare_engine

_BELOW_ANY_GAP = 1e-9  # two words that differ do so by 2**-22 or more


def sort_blocks(
    words: list[nl.NkiTensor], bits: int, falling: int, uppers: list[nl.NkiTensor]
) -> list[nl.NkiTensor]:
    """Sort each block of `2**bits`. Even blocks descend if `falling` is 0, and odd ones if 1."""
    for bit in range(1, bits + 1):
        words = merge_blocks(words, bits=bit, turn=bit, falling=falling, uppers=uppers)
    return words


def merge_blocks(
    words: list[nl.NkiTensor], bits: int, turn: int, falling: int, uppers: list[nl.NkiTensor]
) -> list[nl.NkiTensor]:
    """Sort bitonic blocks. Those descend whose position has `falling` as its bit `turn`."""
    _negate(words, turn, falling, uppers)
    for bit in range(bits - 1, -1, -1):
        words = exchange(words, bit, uppers)
    _negate(words, turn, falling, uppers)
    return words


def exchange(words: list[nl.NkiTensor], bit: int, uppers: list[nl.NkiTensor]) -> list[nl.NkiTensor]:
    """Put in order each two elements whose positions differ in `bit` alone."""
    column_bits = bits_for(words[0].shape[1])
    if bit < column_bits:
        return _exchange_columns(words, 2**bit)
    partners = []
    for word in words:
        partners.append(_from_partner(word, 2 ** (bit - column_bits)))
    is_wrong = comes_later(words, partners)
    nisa.tensor_scalar(is_wrong, is_wrong, nl.not_equal, uppers[bit - column_bits])
    take_where(words, partners, is_wrong)
    return words


def comes_later(these: list[nl.NkiTensor], those: list[nl.NkiTensor]) -> nl.NkiTensor:
    """1 where the first element is the greater."""
    last = len(these) - 1
    is_later = nl.ndarray(these[0].shape, nl.uint8)
    nisa.tensor_tensor(is_later, these[last], those[last], nl.greater)
    for i in range(last - 1, -1, -1):
        gap = nl.ndarray(is_later.shape, nl.float32)
        nisa.tensor_tensor(gap, those[i], these[i], nl.subtract)
        nisa.scalar_tensor_tensor(is_later, is_later, nl.multiply, _BELOW_ANY_GAP, nl.greater, gap)
    return is_later


def take_where(words: list[nl.NkiTensor], others: list[nl.NkiTensor], test: nl.NkiTensor) -> None:
    for i in range(len(words)):
        nisa.tensor_copy_predicated(words[i], others[i], test)


def _exchange_columns(words: list[nl.NkiTensor], distance: int) -> list[nl.NkiTensor]:
    lows, highs = [], []
    for word in words:
        lows.append(_half(word, distance, 0))
        highs.append(_half(word, distance, 1))
    results = [nl.ndarray(words[0].shape, nl.float32)]
    nisa.tensor_tensor(_half(results[0], distance, 0), lows[0], highs[0], nl.minimum)
    nisa.tensor_tensor(_half(results[0], distance, 1), lows[0], highs[0], nl.maximum)
    if len(words) > 1:
        is_wrong = comes_later(lows, highs)
        for i in range(1, len(words)):
            results.append(nl.ndarray(words[i].shape, nl.float32))
            nisa.tensor_copy(results[i], words[i], engine=spare_engine())
            nisa.tensor_copy_predicated(_half(results[i], distance, 0), highs[i], is_wrong)
            nisa.tensor_copy_predicated(_half(results[i], distance, 1), lows[i], is_wrong)
    return results


def _half(word: nl.NkiTensor, distance: int, which: int) -> nl.NkiTensor:
    """Every other run of `distance` columns."""
    width = word.shape[1]
    pattern = [[width, 128], [2 * distance, width // (2 * distance)], [1, distance]]
    return word.ap(pattern, offset=which * distance)


def _from_partner(word: nl.NkiTensor, distance: int) -> nl.NkiTensor:
    """The rows of the parts whose numbers differ from each one's own by this bit."""
    moved = nl.ndarray(word.shape, nl.float32)
    if distance == 128:
        other = 1 - nl.program_id(0)
        nisa.sendrecv(word, moved, send_to_rank=other, recv_from_rank=other, pipe_id=0)
        return moved
    sources = []
    for i in range(QUADRANT):
        sources.append(_partner(i, distance) % QUADRANT)
    if distance < QUADRANT:
        nisa.nc_stream_shuffle(moved, word, sources)
    else:
        for start in range(0, 128, QUADRANT):
            theirs = word[nl.ds(_partner(start, distance), QUADRANT), :]
            nisa.nc_stream_shuffle(moved[nl.ds(start, QUADRANT), :], theirs, sources)
    return moved


def _partner(number: int, distance: int) -> int:
    return number - distance if number // distance % 2 == 1 else number + distance


def _negate(words: list[nl.NkiTensor], bit: int, value: int, uppers: list[nl.NkiTensor]) -> None:
    """Wherever a bit of the position has this value. Bits beyond the row's are 0."""
    part_bit = bit - bits_for(words[0].shape[1])
    if part_bit >= len(uppers) and value == 1:
        return
    sign = -1.0
    if part_bit >= 0 and part_bit < len(uppers):
        sign, even = nl.ndarray((128, 1), nl.float32), 2.0 * value - 1.0
        nisa.tensor_scalar(
            sign, uppers[part_bit], nl.multiply, -2 * even, op1=nl.add, operand1=even
        )
    for i in range(len(words)):
        chosen = _half(words[i], 2**bit, value) if part_bit < 0 else words[i]
        engine = spare_engine() if i % 2 == 0 else nisa.engine.vector
        nisa.tensor_scalar(chosen, chosen, nl.multiply, sign, engine=engine)
