"""A scatter as a mask of the places that it writes, so that what it changes stays out of memory."""

from collections.abc import Sequence

import torch

from lowering.ir import Cast, Index, InRange, Map, Read, Tensor, Value
from lowering.rules.builder import Builder, replaced
from lowering.rules.indexing import take
from lowering.rules.operand import Operand
from lowering.rules.scatters.places import Places, filled, write
from lowering.sizes import Size, ceil_div, product

WORD = 32  # rows of a mask that share an integer
FEWEST_PACKED = 8  # rows, below which a word for each column saves nothing over a byte for each
LONGEST_PENALTY = 32  # operators


def marks(b: Builder, x: Operand, places: Places) -> Operand:
    """Whether each element of `x` is written. It broadcasts to `x`, and is read from few bytes."""
    shape, places = places.shared(x)
    rows = max(range(x.ndim - 1), key=lambda dim: b.sizes.hint(shape[dim]), default=None)
    marked, elements = b.sizes.hint(places.count), b.sizes.hint(product(shape))
    is_dense = marked * b.target.elements_per_packed_mark > elements
    if rows is None or shape[-1] == 1 or b.sizes.hint(shape[rows]) < FEWEST_PACKED or is_dense:
        return write(b, filled(b, False, torch.bool, shape), places, b.scalar(True, torch.bool))
    return _packed_marks(b, shape, places, rows)


def _packed_marks(b: Builder, shape: Sequence[Size], places: Places, rows: int) -> Operand:
    """Neighbouring rows share a word, so that the words of one row still lie side by side."""
    row = places.dims[rows]
    if isinstance(row, int):
        row = b.iota(places.shape[row], len(places.shape) - row - 1)
    bit = b.scalar(1, torch.int32).apply("shl", _bit_number(row))
    empty = filled(b, 0, torch.int32, replaced(shape, rows, ceil_div(shape[rows], WORD)))
    words = b.scatter(empty, places.shape, replaced(places.dims, rows, _word(row)), bit, "or")
    if empty.shape[rows] != 1:
        words = take(b, words, {rows: _word(b.iota(shape[rows]))})
    every_row = b.iota(shape[rows], len(shape) - rows - 1)
    return words.apply("shr", _bit_number(every_row)).apply("and", 1).apply("ne", 0)


def _word(row: Operand) -> Operand:
    return row.apply("shr", WORD.bit_length() - 1)


def _bit_number(row: Operand) -> Operand:
    return row.to(torch.int32).apply("and", WORD - 1)


def everywhere(b: Builder, values: Operand, x: Operand, places: Places) -> Operand | None:
    """What would be written at each element of `x`, if that follows from the element alone.

    So it does for a number, and for a penalty: elementwise work on what was gathered from there.
    """
    if values.tensor.numel == 1:
        return b.reshape(values, ())
    if values.tensor.constant is not None:
        return b.scalar(values.tensor.constant, values.dtype)
    (dim, index), *others = places.indices.items()
    if others or replaced(places.shape, dim) != replaced(x.shape, dim):
        return None
    done: dict[Tensor, Operand | None] = {}

    def restated(tensor: Tensor) -> Operand | None:
        if tensor not in done:
            done[tensor] = restate(tensor) if len(done) < LONGEST_PENALTY else None
        return done[tensor]

    def restate(tensor: Tensor) -> Operand | None:
        if tensor.ndim < x.ndim - dim or tensor.shape[dim - x.ndim] == 1:
            return Operand(b, tensor)
        if _is_gathered(tensor, x, dim, index):
            return x
        done[tensor], body = None, tensor.body
        reads = body.operands if isinstance(body, Map | Cast) else (body,)
        sources = [_elementwise_source(b, tensor, read) for read in reads]
        operands = [each for source in sources if source and (each := restated(source))]
        if len(operands) < len(reads):
            return None
        return b.map(body.op, *operands) if isinstance(body, Map) else operands[0].to(tensor.dtype)

    return restated(values.tensor)


def _elementwise_source(b: Builder, tensor: Tensor, read: Value | None) -> Tensor | None:
    if not isinstance(read, Read) or read.tensor.ndim > tensor.ndim:
        return None
    plain = b.at(Operand(b, read.tensor), [*map(Index.of, tensor.axes)])
    return read.tensor if plain.parts == read.parts else None


def _is_gathered(tensor: Tensor, x: Operand, dim: int, index: Operand) -> bool:
    read = tensor.body
    if not (isinstance(read, Read) and read.tensor is x.tensor and tensor.shape == index.shape):
        return False
    if read.shape != x.shape or len(lookups := list(read.index[dim].lookups)) != 1:
        return False
    source = _elementwise_source(index.builder, tensor, lookups[0])
    expected = replaced([*map(Index.of, tensor.axes)], dim, Index.of(lookups[0]))
    return read.index == expected and _unchecked(source) is _unchecked(index.tensor)


def _unchecked(index: Tensor | None) -> Tensor | None:
    return index.reads[0].tensor if index and isinstance(index.body, InRange) else index
