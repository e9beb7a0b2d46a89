"""Dynamic sizes: from torch's symbols to ours."""

from collections.abc import Sequence

import sympy

from accel_backend.planning.graph import Graph, TracedSize
from accel_backend.planning.plan import Domain, evaluate
from accel_backend.torch_compat import size_as_python
from lowering.refusal import Refusal
from lowering.sizes import Size, Sizes, as_python, product, symbol


class Symbols:
    """The symbols of one plan. Each stands for an expression of torch's that has no factors.

    Sizes are then plain products of symbols, whose divisibility can be read off, and kernels
    never evaluate anything harder. `values` are those of the graph's size arguments.
    """

    def __init__(self, graph: Graph, values: Sequence[int]) -> None:
        self.sizes = Sizes()
        self._graph = graph
        self._values = tuple(values)
        self._symbols: dict[sympy.Expr, sympy.Symbol] = {}
        self._definitions: dict[str, str] = {}
        self._converted: dict[sympy.Expr, Size] = {}

    def size(self, size: TracedSize) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._converted:
            self._converted[size] = self._as_product(size)
        return self._converted[size]

    def value(self, size: TracedSize) -> int | None:
        """Today's value, for what decides nothing. None if it depends on the data."""
        return self._graph.evaluate(size, self._values)

    def domain(self) -> Domain:
        guards, bands = (
            tuple(sorted(map(as_python, each))) for each in (self.sizes.guards, self.sizes.bands)
        )
        return Domain(self._values, dict(self._definitions), guards, bands)

    def _as_product(self, expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        factored = sympy.factor(expr) if expr.is_Add and expr.is_polynomial() else expr
        powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(factored)]
        if all(e.is_Integer and e > 0 and self.value(base) is not None for base, e in powers):
            return product(self._symbol(base) ** int(exponent) for base, exponent in powers)
        return self._symbol(expr)

    def _symbol(self, expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._symbols:
            if (value := self.value(expr)) is None:
                raise Refusal("a size depends on the data")
            definition, made = self._definition(expr, value), symbol(f"s{len(self._symbols)}")
            self._symbols[expr], self._definitions[made.name] = made, definition
            self.sizes.hints[made] = value
        return self._symbols[expr]

    def _definition(self, expr: sympy.Expr, value: int) -> str:
        given = Domain(self._values).bind(self._values)
        try:
            text = size_as_python(
                expr.xreplace(dict(zip(self._graph.size_arguments, map(symbol, given))))
            )
            if evaluate(text, given) == value:
                return text
        except (NameError, NotImplementedError):  # a function that torch does not print as Python
            pass
        raise Refusal("a size cannot be worked out before the call")
