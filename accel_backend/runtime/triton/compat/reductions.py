"""Keeps Triton before 3.8 from reducing the wrong lanes.

It takes the lanes, and the warps, that share a dimension to differ in adjacent bits of their
numbers. Reshaping two dimensions into one can interleave them with another's, and the result is
then wrong with no error. Only the compiled kernel shows whether that happened. If it did, the
kernel is compiled again with each dimension cut into single bits, which nothing can come between.
"""

import inspect
import itertools
import json
import re
from typing import Any

import triton
from triton.language.semantic import TritonSemantic

ARE_FAULTY = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)

_LAYOUT = re.compile(r"(#\w+) = #ttg\.linear<.*lane = (\[.*\]), warp = (\[.*\]), block")
_OPERAND = re.compile(
    r"\}\) : \(tensor<([\dx]+)x\w+, ((?:#ttg\.slice<\{dim = \d+, parent = )*)(#\w+)"
)


def are_interleaved(ttgir: str) -> bool:
    """Whether a reduction's operand has such a layout. Only a `linear` one can."""
    layouts = {name: bases for name, *bases in _LAYOUT.findall(ttgir)}
    for sizes, slices, layout in _OPERAND.findall(ttgir):
        shape = [int(size) for size in sizes.split("x")]
        for dim in re.findall(r"\d+", slices):
            shape.insert(int(dim), 1)
        if any(_interleave(json.loads(bases), shape) for bases in layouts.get(layout, ())):
            return True
    return False


def _interleave(bases: list[list[int]], shape: list[int]) -> bool:
    """A basis is the step along each dimension for one bit. A step past the end is none."""
    moved = ([dim for dim, step in enumerate(basis) if 0 < step < shape[dim]] for basis in bases)
    runs = [dim for dims, _ in itertools.groupby(moved) for dim in dims]
    return len(runs) > len(set(runs))


def reduce_by_bits(
    semantic: Any,
    blocks: Any,
    axis: int | None,
    combine: Any,
    reduce: Any = TritonSemantic.reduction,
) -> Any:
    """Takes the place of the method that every reduction of Triton's goes through."""
    shape = list(blocks[0].type.shape)
    bits = [int(size).bit_length() - 1 for size in shape]
    if axis is None or not bits[axis] or max(bits) == 1:
        return reduce(semantic, blocks, axis, combine)
    blocks = [semantic.reshape(block, [2] * sum(bits), False) for block in blocks]
    first = sum(bits[:axis])
    for left in reversed(range(bits[axis])):
        # The two lowest bits and the highest are the likeliest to lie within a thread.
        is_early = bits[axis] - left <= 2
        blocks = reduce(semantic, blocks, first + (left if is_early else 0), combine)
    del shape[axis]
    return tuple(semantic.reshape(block, shape, False) if shape else block for block in blocks)


def workaround_source() -> str:
    """For a saved kernel, which launches without accel."""
    if not ARE_FAULTY:
        return ""
    return f"""

# Triton before 3.8 can reduce the wrong lanes after a reshape, unless it takes one bit at a time.
from typing import Any
from triton.language.semantic import TritonSemantic


{inspect.getsource(reduce_by_bits)}

TritonSemantic.reduction = reduce_by_bits
triton.knobs.compilation.always_compile = True  # its cache does not know of the change
"""
