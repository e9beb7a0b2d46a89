"""Inclusive scans along a tile's rows. Each goes on from `last`, and leaves its end there."""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.words import carry_into, digits_of

_SUMMED_DIGITS = 128  # whose sum float32 holds exactly
_FINITE = 3.4028235e38


def running_count(result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor) -> None:
    """A sum that float32 holds exactly."""
    _scan(result, data, last, nl.add, 0.0)
    nisa.tensor_copy(last, result[:, -1:])


def running_sum(result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor) -> None:
    """A second scan adds up what each addition lost (Knuth). `last` has the end of both."""
    rows, width = data.shape
    totals = nl.ndarray((rows, width + 1), nl.float32)
    before, after = totals[:, 0:width], totals[:, 1:]
    nisa.tensor_copy(totals[:, 0:1], last[:, 0:1])
    _scan(after, data, last[:, 0:1], nl.add, 0.0)
    added, lost = nl.ndarray((rows, width), nl.float32), nl.ndarray((rows, width), nl.float32)
    nisa.tensor_tensor(added, after, before, nl.subtract)
    nisa.tensor_tensor(lost, after, added, nl.subtract)
    nisa.tensor_tensor(lost, before, lost, nl.subtract)
    nisa.tensor_tensor(added, data, added, nl.subtract)
    corrections = nl.ndarray((rows, width), nl.float32)
    nisa.tensor_tensor_scan(corrections, lost, added, last[:, 1:2], nl.add, nl.add)
    is_number = nl.ndarray((rows, width), nl.uint8)  # as it is until a total is infinite
    nisa.tensor_tensor(is_number, corrections, corrections, nl.equal)
    nisa.tensor_copy_predicated(corrections, 0.0, is_number, reverse_pred=True)
    nisa.tensor_tensor(result, after, corrections, nl.add)
    nisa.tensor_copy(last[:, 0:1], after[:, -1:])
    nisa.tensor_copy(last[:, 1:2], corrections[:, -1:])


def running_product(result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor) -> None:
    _scan(result, data, last, nl.multiply, 1.0)
    nisa.tensor_copy(last, result[:, -1:])


def running_extreme(
    result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor, largest: bool
) -> None:
    """Of data without NaN."""
    op = nl.maximum if largest else nl.minimum
    _scan(result, data, last, op, float("-inf" if largest else "inf"))
    nisa.tensor_copy(last, result[:, -1:])


def running_logsumexp(result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor) -> None:
    """Of data without NaN. The sum of the exponentials decays whenever their peak rises."""
    rows, width = data.shape
    peaks = nl.ndarray((rows, width + 1), nl.float32)
    nisa.tensor_copy(peaks[:, 0:1], last)
    _scan(peaks[:, 1:], data, last, nl.maximum, float("-inf"))
    shifts, terms = _clamped(peaks), _clamped(data)
    decays = nl.ndarray((rows, width), nl.float32)
    nisa.tensor_tensor(decays, shifts[:, 0:width], shifts[:, 1:], nl.subtract)
    nisa.activation(decays, nl.exp, decays)
    nisa.tensor_tensor(terms, terms, shifts[:, 1:], nl.subtract)
    nisa.activation(terms, nl.exp, terms)
    nisa.tensor_tensor_scan(result, decays, terms, 1.0, nl.multiply, nl.add)
    nisa.activation(result, nl.log, result)
    nisa.tensor_tensor(result, result, peaks[:, 1:], nl.add)
    nisa.tensor_copy(last, result[:, -1:])


def running_integer_sum(result: nl.NkiTensor, data: nl.NkiTensor, last: nl.NkiTensor) -> None:
    """Of integers with as many words as `last` has."""
    words = last.shape[1]
    for start in range(0, data.shape[1], _SUMMED_DIGITS * words):
        stop = min(start + _SUMMED_DIGITS * words, data.shape[1])
        digits, before = digits_of(data[:, start:stop]), digits_of(last)
        sums = nl.ndarray(digits.shape, nl.float32)
        for n in range(2 * words):
            _scan(sums[:, n :: 2 * words], digits[:, n :: 2 * words], before[:, n], nl.add, 0.0)
        carry_into(result[:, start:stop], sums, 2 * words)
        nisa.tensor_copy(last, result[:, stop - words : stop])


def _scan(
    result: nl.NkiTensor, data: nl.NkiTensor, first: nl.NkiTensor, op: object, identity: float
) -> None:
    """The instruction takes a second tile, which here changes nothing."""
    neutral = nl.ndarray(data.shape, nl.float32)
    nisa.memset(neutral, identity, engine=nisa.engine.gpsimd)
    nisa.tensor_tensor_scan(result, data, neutral, first, op, op)


def _clamped(data: nl.NkiTensor) -> nl.NkiTensor:
    result = nl.ndarray(data.shape, nl.float32)
    nisa.tensor_scalar(result, data, nl.maximum, -_FINITE, op1=nl.minimum, operand1=_FINITE)
    return result
