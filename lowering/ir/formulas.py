"""Python's operators for whatever can apply those of `OPS`, so that formulas read as formulas."""

from typing import Any, TypeVar

F = TypeVar("F", bound="Formula")


class Formula:
    """Nothing is promoted or rounded unasked: both sides have one type, or one is a number."""

    def apply(self: F, op: str, *others: Any) -> F:
        raise NotImplementedError

    def __add__(self: F, other: Any) -> F:
        return self.apply("add", other)

    def __sub__(self: F, other: Any) -> F:
        return self.apply("sub", other)

    def __mul__(self: F, other: Any) -> F:
        return self.apply("mul", other)

    def __truediv__(self: F, other: Any) -> F:
        return self.apply("div", other)

    def __neg__(self: F) -> F:
        return self.apply("neg")

    def __lt__(self: F, other: Any) -> F:
        return self.apply("lt", other)

    def __gt__(self: F, other: Any) -> F:
        return self.apply("gt", other)

    def __and__(self: F, other: Any) -> F:
        return self.apply("and", other)

    def __or__(self: F, other: Any) -> F:
        return self.apply("or", other)

    def __xor__(self: F, other: Any) -> F:
        return self.apply("xor", other)

    def __rshift__(self: F, other: Any) -> F:
        return self.apply("shr", other)

    def __invert__(self: F) -> F:
        return self.apply("not")
