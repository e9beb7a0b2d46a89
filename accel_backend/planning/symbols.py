"""Dynamic sizes: from torch's symbols to ours, and from a call's arguments to their values."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph

from accel_backend.torch_compat import expression
from lowering.refusal import Refusal
from lowering.sizes import Size, Sizes, as_python, product, symbol


class SizeArguments:
    """The dynamic sizes that a graph's arguments carry, and how to read them from a call."""

    def __init__(self, graph: Graph) -> None:
        readers: dict[sympy.Expr, str] = {}
        for number, node in enumerate(graph.find_nodes(op="placeholder")):
            example, argument = node.meta.get("val"), f"args[{number}]"
            found: list[tuple[int | torch.SymInt, str]] = []
            if isinstance(example, torch.SymInt):
                found = [(example, argument)]
            elif isinstance(example, torch.Tensor) and example.layout == torch.strided:
                found = [(n, f"{argument}.size({d})") for d, n in enumerate(example.shape)]
                found += [(n, f"{argument}.stride({d})") for d, n in enumerate(example.stride())]
            for size, reader in found:
                if not (expr := expression(size)).free_symbols <= readers.keys():
                    readers.setdefault(expr, reader)
        self.expressions = tuple(readers)
        self.read: Callable[[Sequence[Any]], tuple[int, ...]] = eval(
            f"lambda args: ({''.join(f'{reader}, ' for reader in readers.values())})"
        )


class Symbols:
    """The symbols of one plan. Each stands for an expression of torch's that has no factors.

    Sizes are then plain products of symbols, whose divisibility can be read off, and kernels
    never evaluate anything harder.
    """

    def __init__(self, arguments: SizeArguments, values: Sequence[int]) -> None:
        self.sizes = Sizes()
        self._arguments = arguments
        self._values = values
        self._symbols: dict[sympy.Expr, sympy.Symbol] = {}
        self._converted: dict[sympy.Expr, Size] = {}

    @property
    def all(self) -> list[sympy.Symbol]:
        return list(self._symbols.values())

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._converted:
            self._converted[expr] = self._as_product(expr)
        return self._converted[expr]

    def binder(self) -> Callable[[Sequence[int]], tuple[int, ...] | None]:
        """A function from a call's size arguments to the symbols' values; None if a guard fails."""
        guards = "".join(f"{as_python(guard)} >= 0 and " for guard in self.sizes.guards)
        holds = eval(f"lambda {', '.join(map(str, self.all))}: {guards}True")

        def bind(values: Sequence[int]) -> tuple[int, ...] | None:
            bound = tuple(int(self._evaluate(expr, values)) for expr in self._symbols)
            return bound if holds(*bound) else None

        return bind

    def _as_product(self, expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        factored = sympy.factor(expr) if expr.is_Add and expr.is_polynomial() else expr
        powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(factored)]
        if all(e.is_Integer and e > 0 and self._is_known(base) for base, e in powers):
            return product(self._symbol(base) ** int(exponent) for base, exponent in powers)
        if not self._is_known(expr):
            raise Refusal("a size depends on the data")
        return self._symbol(expr)

    def _is_known(self, expr: sympy.Expr) -> bool:
        return bool(self._evaluate(expr, self._values).is_Integer)

    def _symbol(self, expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._symbols:
            self._symbols[expr] = symbol(f"s{len(self._symbols)}")
            self.sizes.hints[self._symbols[expr]] = int(self._evaluate(expr, self._values))
        return self._symbols[expr]

    def _evaluate(self, expr: sympy.Expr, values: Sequence[int]) -> sympy.Expr:
        known = dict(zip(self._arguments.expressions, map(sympy.Integer, values), strict=True))
        return expr.xreplace(known)
