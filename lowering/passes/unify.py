"""Which axes of a group are the same axis: a union-find whose classes can also be split."""

from collections.abc import Iterable

from lowering.ir import Axes, Axis, Index, volume
from lowering.sizes import Size, Sizes, exact_quotient


class AxisClasses:
    """Each axis stands for itself, for another axis, or for a row-major run of finer axes.

    A scope is the axes that one stage or store loops over together. Two axes of one scope are
    never united, which is what keeps the axes of `x + x.T` apart.
    """

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._stands_for: dict[Axis, Axes] = {}
        self._scopes: dict[object, Axes] = {}
        self._unsplit: list[Axis] = []

    @property
    def changes(self) -> int:
        return len(self._stands_for)

    def add_scope(self, owner: object, axes: Axes, unsplit: Axis | None = None) -> None:
        if owner not in self._scopes:
            self._scopes[owner] = axes
            self._unsplit += filter(None, [unsplit])

    def find(self, axes: Iterable[Axis]) -> Axes:
        found: list[Axis] = []
        for axis in axes:
            if axis in self._stands_for:
                found += self.find(self._stands_for[axis])
            elif axis.size != 1:
                found.append(axis)
        return tuple(found)

    def position(self, axis: Axis) -> Index:
        return Index.flat(self.find([axis]))

    def resolve(self, index: Index) -> Index:
        if not any(variable in self._stands_for for variable in index.terms):
            return index
        return index.substitute(lambda v: self.position(v) if isinstance(v, Axis) else Index.of(v))

    def unite(self, first: Index, second: Index) -> None:
        """Make the two indices equal, as far as splitting and uniting their axes can."""
        while True:
            ours, theirs = self.resolve(first).digits(), self.resolve(second).digits()
            if ours is None or theirs is None or ours == theirs or volume(ours) != volume(theirs):
                return
            pairs = zip(reversed(ours), reversed(theirs), strict=False)
            if not self._match(*next((a, b) for a, b in pairs if a is not b)):
                return

    def divide(self, index: Index, divisor: Size) -> tuple[Index, Index] | None:
        """The quotient and the remainder, if splitting axes can keep both affine."""
        index = self.resolve(index)
        whole = {v: exact_quotient(stride, divisor) for v, stride in index.terms.items()}
        carried, constant = exact_quotient(index.constant, divisor), 0
        if isinstance(index.constant, int) and isinstance(divisor, int):
            carried, constant = divmod(index.constant, divisor)
        elif carried is None:
            carried, constant = 0, index.constant
        rest = Index({v: index.terms[v] for v, q in whole.items() if q is None}, constant)
        if self._stays_below(rest, divisor):
            return Index({v: q for v, q in whole.items() if q is not None}, carried), rest
        for axis, stride in rest.strides.items():
            inner = exact_quotient(divisor, stride)
            if inner is not None and self._sizes.hint(inner) > 0 and self._split(axis, inner):
                return self.divide(index, divisor)
        return None

    def _stays_below(self, index: Index, bound: Size) -> bool:
        if index.lookups or any(self._sizes.hint(stride) < 0 for stride in index.terms.values()):
            return False
        last = index.constant + sum(s * (axis.size - 1) for axis, s in index.strides.items())
        # Asking by hint first avoids a guard where the answer is no, which is always safe.
        likely = self._sizes.hint(last - bound) < 0 <= self._sizes.hint(index.constant)
        return likely and self._sizes.at_most(last + 1, bound)

    def _match(self, first: Axis, second: Axis) -> bool:
        if any({first, second} <= set(self.find(scope)) for scope in self._scopes.values()):
            return False
        if first.size != second.size:
            return self._split(first, second.size) or self._split(second, first.size)
        self._stands_for[first] = (second,)
        return True

    def _split(self, axis: Axis, inner: Size) -> bool:
        outer = exact_quotient(axis.size, inner)
        if outer is None or 1 in (outer, inner) or axis in self.find(self._unsplit):
            return False
        self._stands_for[axis] = (Axis(outer), Axis(inner))
        return True
