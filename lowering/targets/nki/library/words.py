"""Exact arithmetic on tiles of int32 words, of which an integer has one or two.

It works on 16-bit digits in float32, lowest first, since GpSimd's overflow is undocumented.
"""

import nki.isa as nisa
import nki.language as nl


def digits_of(words: nl.NkiTensor) -> nl.NkiTensor:
    digits = nl.ndarray((words.shape[0], 2 * words.shape[1]), nl.float32)
    nisa.tensor_copy(digits, words.view(nl.uint16))
    return digits


def carry_into(words: nl.NkiTensor, digits: nl.NkiTensor, count: int) -> None:
    """Write integers of `count` digits each, which have outgrown 16 bits. The result wraps."""
    wide = nl.ndarray(digits.shape, nl.int32)
    halves = wide.view(nl.uint16)
    nisa.tensor_copy(wide[:, 0::count], digits[:, 0::count])
    for n in range(1, count):
        carries = halves[:, 2 * n - 1 :: 2 * count]
        nisa.tensor_tensor(wide[:, n::count], digits[:, n::count], carries, nl.add)
    nisa.tensor_copy(words.view(nl.uint16), halves[:, 0::2])


def of_bytes(sums: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """As `carry_into`, for integers of `count` bytes each."""
    wide = nl.ndarray(sums.shape, nl.int32)
    nisa.tensor_copy(wide[:, 0::count], sums[:, 0::count])
    for n in range(1, count):
        carries = nl.ndarray((sums.shape[0], sums.shape[1] // count), nl.int32)
        nisa.tensor_scalar(carries, wide[:, n - 1 :: count], nl.right_shift, 8)
        nisa.tensor_tensor(wide[:, n::count], sums[:, n::count], carries, nl.add)
    words = nl.ndarray((sums.shape[0], sums.shape[1] // 4), nl.int32)
    nisa.tensor_copy(words.view(nl.uint8), wide.view(nl.uint8)[:, 0::4])
    return words


def excess(left: nl.NkiTensor, right: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """`left - right` for integers of `count` digits, rounded to float32, which keeps its sign."""
    total = nl.ndarray((left.shape[0], 2 * left.shape[1] // count), nl.float32)
    top = count - 1
    signed_left, signed_right = left.view(nl.int16), right.view(nl.int16)
    nisa.tensor_tensor(total, signed_left[:, top::count], signed_right[:, top::count], nl.subtract)
    steps = digits_of(left)
    nisa.tensor_tensor(steps, steps, right.view(nl.uint16), nl.subtract)
    for n in range(top):
        lower = steps[:, top - 1 - n :: count]
        nisa.scalar_tensor_tensor(total, total, nl.multiply, 65536.0, nl.add, lower)
    return total
