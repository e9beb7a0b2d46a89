"""Arithmetic on shapes and strides."""

import math
from collections.abc import Sequence

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (count, stride) pairs that walk the same elements, outermost first."""
    axes: list[tuple[int, int]] = []
    for count, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == count * stride:
            axes[-1] = (axes[-1][0] * count, stride)
        elif count > 1:
            axes.append((count, stride))
    return axes


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest offsets of the elements, relative to the first."""
    low = high = 0
    for count, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    return low, high


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that show the same elements as `new_shape`, or None if that takes a copy."""
    if math.prod(shape) != math.prod(new_shape):
        return None
    axes = merged_axes(shape, strides)
    result, count, stride = [], 1, 1
    for size in reversed(new_shape):
        if count == 1 and size > 1:
            count, stride = axes.pop()
        if count % size:
            return None
        result.append(stride)
        count, stride = count // size, stride * size
    return tuple(reversed(result))
