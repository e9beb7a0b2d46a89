"""Elements as lists of words, whose ascending order is that of a stable sort.

An element becomes one string of bits: its key, then its position, then the sign of a float, which
the key lacks for zero and NaN. Each 29 of the bits make a float32 between 2 and 2**65. Those
compare as their bits do, and are never NaN, infinite or subnormal. No two elements are equal.
"""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.scanning import NAN_16, NAN_32

WORD_BITS = 29
WORD_BASE = 0x40000000  # 2.0
PAST_ALL_WORDS = 7.3786976e19


def bits_for(count: int) -> int:
    """The fewest bits that number so many things."""
    bits = 0
    while bits < 31 and 2**bits < count:
        bits += 1
    return bits


def key_bits(data: nl.NkiTensor, width: int, n: int) -> int:
    """The length of the string, for a tile of `width` elements from rows of `n`."""
    ends = _field_ends(data, len(_limbs(_bits_of(data) if _is_float(data) else data, width)), n)
    return ends[len(ends) - 1]


def to_words(
    data: nl.NkiTensor, positions: nl.NkiTensor, is_padding: nl.NkiTensor, n: int, largest: bool
) -> list[nl.NkiTensor]:
    """`positions` are int32, below `n`. For int64, `data` is int32 and twice as wide."""
    fields = [positions]
    if _is_float(data):
        signs = nl.ndarray(positions.shape, nl.int32)
        nisa.tensor_scalar(signs, _bits_of(data), nl.less, 0.0)
        fields = [signs, positions]
    keys = _ordered_integers(data) if _is_float(data) else data
    limbs = _limbs(keys, positions.shape[1])
    for i in range(len(limbs)):
        field = nl.ndarray(positions.shape, nl.int32)
        sign, bias = _to_unsigned(limbs[i], largest)
        nisa.tensor_scalar(field, limbs[i], nl.multiply, sign, op1=nl.add, operand1=bias)
        fields.append(field)
    words = _packed(fields, _field_ends(data, len(limbs), n))
    nisa.tensor_copy_predicated(words[0], PAST_ALL_WORDS, is_padding)
    return words


def from_words(
    data: nl.NkiTensor, words: list[nl.NkiTensor], n: int, largest: bool
) -> nl.NkiTensor:
    """Fill `data` with the elements, and return their positions. A NaN loses its payload."""
    keys = _bits_of(data) if _is_float(data) else data
    limbs = _limbs(keys, words[0].shape[1])
    ends = _field_ends(data, len(limbs), n)
    first = len(ends) - 1 - len(limbs)
    for i in range(len(limbs)):
        field = _field(words, ends[first + i], ends[first + i + 1])
        sign, bias = _to_unsigned(limbs[i], largest)
        nisa.tensor_scalar(limbs[i], field, nl.subtract, bias, op1=nl.multiply, operand1=sign)
    if _is_float(data):
        _mirror_negatives(keys)
        signed = nl.ndarray(keys.shape, keys.dtype)
        nisa.tensor_scalar(signed, keys, nl.bitwise_or, -1 - _magnitude_mask(keys))
        nisa.tensor_copy_predicated(keys, signed, _field(words, 0, 1).view(nl.uint32))
    return _field(words, ends[first - 1], ends[first])


def _is_float(data: nl.NkiTensor) -> bool:
    return data.dtype == nl.float32 or data.dtype == nl.bfloat16 or data.dtype == nl.float16


def _is_byte(data: nl.NkiTensor) -> bool:
    return data.dtype == nl.int8 or data.dtype == nl.uint8


def _bits_of(data: nl.NkiTensor) -> nl.NkiTensor:
    return data.view(nl.int32 if data.dtype == nl.float32 else nl.int16)


def _magnitude_mask(bits: nl.NkiTensor) -> int:
    return 2147483647 if bits.dtype == nl.int32 else 32767


def _ordered_integers(data: nl.NkiTensor) -> nl.NkiTensor:
    """Integers in the order of the floats, with one for both zeros and the largest for NaN."""
    bits = _bits_of(data)
    keys, test = nl.ndarray(data.shape, bits.dtype), nl.ndarray(data.shape, nl.uint8)
    nisa.tensor_scalar(keys, bits, nl.bitwise_and, _magnitude_mask(bits))
    nisa.tensor_scalar(test, keys, nl.greater, 0.0)
    nisa.tensor_copy_predicated(keys, bits, test)
    nisa.tensor_tensor(test, data, data, nl.not_equal)
    nisa.tensor_copy_predicated(keys, NAN_32 if bits.dtype == nl.int32 else NAN_16, test)
    _mirror_negatives(keys)
    return keys


def _mirror_negatives(bits: nl.NkiTensor) -> None:
    """From a sign and a magnitude to the order of integers, and back."""
    mirrored, is_negative = nl.ndarray(bits.shape, bits.dtype), nl.ndarray(bits.shape, nl.uint8)
    nisa.tensor_scalar(mirrored, bits, nl.bitwise_xor, _magnitude_mask(bits))
    nisa.tensor_scalar(is_negative, bits, nl.less, 0.0)
    nisa.tensor_copy_predicated(bits, mirrored, is_negative)


def _limbs(keys: nl.NkiTensor, width: int) -> list[nl.NkiTensor]:
    """Views of 16 bits or fewer, which float32 holds exactly. The lowest comes first."""
    if keys.dtype != nl.int32:
        return [keys]
    count = 2 * keys.shape[1] // width
    limbs = []
    for i in range(count):
        limbs.append(keys.view(nl.int16 if i == count - 1 else nl.uint16)[:, i::count])
    return limbs


def _to_unsigned(limb: nl.NkiTensor, largest: bool) -> tuple[float, float]:
    """The factor and the addend that give the best limb 0."""
    count = 256.0 if _is_byte(limb) else 65536.0
    lowest = -count / 2 if limb.dtype == nl.int8 or limb.dtype == nl.int16 else 0.0
    return (-1.0, lowest + count - 1.0) if largest else (1.0, -lowest)


def _field_ends(data: nl.NkiTensor, limbs: int, n: int) -> list[int]:
    """Where each field starts in the string of bits, from the lowest, and where the last ends."""
    ends = [0, 1] if _is_float(data) else [0]
    ends.append(ends[len(ends) - 1] + max(1, bits_for(n)))
    for _ in range(limbs):
        ends.append(ends[len(ends) - 1] + (8 if _is_byte(data) else 16))
    return ends


def _packed(fields: list[nl.NkiTensor], ends: list[int]) -> list[nl.NkiTensor]:
    """The words, the most significant first."""
    words = []
    for low in range((ends[len(fields)] - 1) // WORD_BITS * WORD_BITS, -1, -WORD_BITS):
        word = nl.ndarray(fields[0].shape, nl.float32)
        nisa.memset(word.view(nl.int32), WORD_BASE, engine=nisa.engine.gpsimd)
        for i in range(len(fields)):
            start, stop = max(low, ends[i]), min(low + WORD_BITS, ends[i + 1])
            if start < stop:
                _copy_bits(
                    word.view(nl.int32), start - low, fields[i], start - ends[i], stop - start
                )
        words.append(word)
    return words


def _field(words: list[nl.NkiTensor], first: int, end: int) -> nl.NkiTensor:
    field = nl.ndarray(words[0].shape, nl.int32)
    nisa.memset(field, 0, engine=nisa.engine.gpsimd)
    for i in range(len(words)):
        low = (len(words) - 1 - i) * WORD_BITS
        start, stop = max(low, first), min(low + WORD_BITS, end)
        if start < stop:
            _copy_bits(field, start - first, words[i].view(nl.int32), start - low, stop - start)
    return field


def _copy_bits(target: nl.NkiTensor, to: int, source: nl.NkiTensor, at: int, count: int) -> None:
    """Set `count` bits of `target`, which were 0."""
    moved, mask = nl.ndarray(target.shape, nl.int32), (2**count - 1) * 2**to
    shift = nl.left_shift if to >= at else nl.right_shift
    distance = max(to - at, at - to)
    nisa.tensor_scalar(moved, source, shift, distance, op1=nl.bitwise_and, operand1=mask)
    nisa.tensor_tensor(target, target, moved, nl.bitwise_or, nisa.engine.vector)
