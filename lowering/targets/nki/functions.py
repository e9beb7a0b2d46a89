"""Functions that the chip has only for some arguments, extended to all as C defines them."""

import math

from lowering.ir import Value
from lowering.targets.nki.floats import Floats


def arctangent(f: Floats, x: Value) -> Value:
    """Beyond 1 it is a right angle less the angle of the reciprocal."""
    is_steep = f.apply("greater", f.apply("abs", x), 1)
    angle = f.apply("arctan", f.where(is_steep, f.apply("reciprocal", x), x))
    right_angle = f.where(f.apply("less", x, 0), -math.pi / 2, math.pi / 2)
    return f.where(is_steep, f.apply("subtract", right_angle, angle), angle)


def power(f: Floats, x: Value, y: Value) -> Value:
    """Nothing is documented of the chip's for a negative base, so it gets the magnitude."""
    size = f.apply("abs", x)
    result = f.apply("power", size, y)
    if f.bounds.get(x, (0, 0))[0] > 0:
        return result
    half = f.apply("multiply", y, 0.5)
    is_fraction = f.apply("not_equal", f.whole("trunc", y), y)
    is_odd = f.apply("greater", f.apply("not_equal", f.whole("trunc", half), half), is_fraction)
    result = f.where(is_odd, f.with_sign_of(result, x), result)
    is_negative = f.apply("logical_and", f.apply("less", x, 0), f.apply("less", size, math.inf))
    return f.where(f.apply("logical_and", is_negative, is_fraction), math.nan, result)
