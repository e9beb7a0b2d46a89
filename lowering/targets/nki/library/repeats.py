"""Brings together, on chip, the values of a scatter that go to the same place."""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.products import matmul
from lowering.targets.nki.library.tiles import as_rows, equals, filled, spare_engine, triangle
from lowering.targets.nki.library.words import carry_into, digits_of, excess, of_bytes


def meetings(offsets: nl.NkiTensor, size: int, dtype: str) -> list[nl.NkiTensor]:
    """As `equals`, of int32 offsets below `size`."""
    if size > 2**24:
        digits = digits_of(offsets)
        return equals([digits[:, 0::2], digits[:, 1::2]], dtype)
    exact = nl.ndarray(offsets.shape, nl.float32)
    nisa.tensor_copy(exact, offsets, engine=nisa.engine.gpsimd)
    return equals([exact], dtype)


def skip_all_but_last(offsets: nl.NkiTensor, same: nl.NkiTensor) -> None:
    has_later = nl.ndarray(offsets.shape, nl.uint8)
    nisa.tensor_reduce(has_later, nl.maximum, triangle(same, 1), axis=1)
    nisa.tensor_copy_predicated(offsets, -1, has_later)


def totals_by_place(
    offsets: nl.NkiTensor, size: int, values: nl.NkiTensor, digits: int, op: str
) -> nl.NkiTensor:
    """For each piece the sum, or the bitwise or, of all that have its offset in any column."""
    rows, columns = offsets.shape
    terms = as_terms(values, digits, op)
    width, same = terms.shape[1] // columns, meetings(offsets, size, terms.dtype)
    sums = nl.ndarray(terms.shape, nl.float32)
    for target in range(columns):
        matrices, pieces = [], []
        for source in range(columns):
            matrices.append(same[source][:, nl.ds(target * rows, rows)])
            pieces.append(terms[:, nl.ds(source * width, width)])
        matmul(sums[:, nl.ds(target * width, width)], matrices, pieces, False)
    return from_terms(sums, digits, op)


def as_terms(values: nl.NkiTensor, digits: int, op: str) -> nl.NkiTensor:
    """What a product can add up for each element: bits, bytes, or the parts of a float."""
    if digits == 0:
        return _set_apart(values)
    pieces = values.view(nl.uint8)
    if op == "or":
        rows, width = values.shape
        pieces = _bit_numbers(rows, width)
        repeated = values.expand_dim(2).broadcast(2, 32)
        nisa.tensor_tensor(pieces, repeated, pieces, nl.right_shift)
        nisa.tensor_scalar(pieces, pieces, nl.bitwise_and, 1)
    terms = nl.ndarray(pieces.shape, nl.bfloat16)
    nisa.tensor_copy(terms, pieces, engine=spare_engine())
    return terms


def from_terms(sums: nl.NkiTensor, digits: int, op: str) -> nl.NkiTensor:
    if digits == 0:
        return _rejoined(sums)
    if op == "add":
        return of_bytes(sums, 2 * digits)
    rows, width = sums.shape[0], sums.shape[1] // 32
    bits, words = nl.ndarray(sums.shape, nl.int32), nl.ndarray((rows, width), nl.int32)
    nisa.tensor_scalar(bits, sums, nl.greater, 0.0)
    nisa.tensor_tensor(bits, bits, _bit_numbers(rows, width), nl.left_shift)
    nisa.tensor_reduce(words, nl.bitwise_or, bits.reshape((rows, width, 32)), axis=2)
    return words


def running_by_place(
    same: nl.NkiTensor, values: nl.NkiTensor, digits: int, op: str
) -> nl.NkiTensor:
    """Each row combined with the earlier ones of its kind, at twice the distance in each step.

    Rows change partitions by a product of their bytes, which is exact whatever they hold.
    """
    rows, width = values.shape
    ranks = nl.ndarray((rows, 1), nl.float32)
    nisa.tensor_reduce(ranks, nl.add, triangle(same, -1), axis=1)
    distances = nl.ndarray(same.shape, nl.bfloat16)
    nisa.scalar_tensor_tensor(
        distances, as_rows(ranks, rows), nl.subtract, ranks, nl.multiply, same
    )
    result = nl.ndarray(values.shape, values.dtype)
    nisa.tensor_copy(result, values, engine=spare_engine())
    distance = 1
    while distance < rows:
        sends, receives = nl.ndarray(same.shape, nl.bfloat16), nl.ndarray((rows, 1), nl.uint8)
        nisa.tensor_scalar(sends, distances, nl.equal, float(distance))
        nisa.activation(receives, nl.relu, ranks, bias=filled((rows, 1), 1.0 - distance))
        pieces = nl.ndarray(result.view(nl.uint8).shape, nl.bfloat16)
        nisa.tensor_copy(pieces, result.view(nl.uint8), engine=spare_engine())
        earlier = nl.ndarray(values.shape, values.dtype)
        matmul(earlier.view(nl.uint8), [sends], [pieces], False)
        combine_into(earlier, result, digits, op)
        nisa.tensor_copy_predicated(result, earlier, receives.broadcast(1, width))
        distance *= 2
    return result


def combine_into(old: nl.NkiTensor, new: nl.NkiTensor, digits: int, op: str) -> None:
    """Integers have so many 16-bit `digits`, and floats none."""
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
    elif op == "add" and digits > 0:
        sums = digits_of(new)
        nisa.tensor_tensor(sums, sums, old.view(nl.uint16), nl.add)
        carry_into(old, sums, digits)
    else:
        operators = {"add": nl.add, "mul": nl.multiply, "or": nl.bitwise_or}
        nisa.tensor_tensor(old, old, new, operators[op])


def _bit_numbers(rows: int, words: int) -> nl.NkiTensor:
    numbers = nl.ndarray((rows, 32 * words), nl.int32)
    nisa.iota(numbers, [[0, words], [1, 32]])
    return numbers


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
    nisa.tensor_copy(finite, values, engine=spare_engine())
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
