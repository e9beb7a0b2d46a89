"""Keys that are equal where groups of tensors compute alike, as the layers of a model do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lowering.ir.index import Axis, Index
from lowering.ir.tensors import Tensor
from lowering.ir.values import Value, walk


class Signatures:
    def __init__(self) -> None:
        self._kinds: dict[Hashable, int] = {}
        self._kind_of: dict[Tensor, int] = {}

    def of_group(self, outputs: Sequence[Tensor], is_loaded: Callable[[Tensor], bool]) -> Hashable:
        """Equal for two groups only if `inline` would make the same kernel of them."""
        order = list(outputs)
        numbers: dict[object, int] = {tensor: number for number, tensor in enumerate(order)}
        entries: list[Hashable] = [len(order)]
        for tensor in order:  # which grows as sources are found
            if tensor.body is None or is_loaded(tensor):
                shared = tensor.storage and numbers.setdefault(tensor.storage, len(numbers))
                layout = tensor.dtype, tensor.shape, tensor.strides
                entries.append((*layout, shared, tensor.origin.is_frozen, tensor.origin.is_on_host))
                continue
            for read in tensor.reads:
                if read.tensor not in numbers:
                    numbers[read.tensor] = len(numbers)
                    order.append(read.tensor)
            twin = numbers.setdefault(tensor.stage, len(numbers)) if tensor.stage else None
            entries.append((self._kind(tensor), twin, *(numbers[r.tensor] for r in tensor.reads)))
        return tuple(entries)

    def _kind(self, tensor: Tensor) -> int:
        """A number for the tensor's layout and body, whatever it reads."""
        if tensor not in self._kind_of:
            self._kind_of[tensor] = self._kinds.setdefault(_spelled(tensor), len(self._kinds))
        return self._kind_of[tensor]


def _spelled(tensor: Tensor) -> Hashable:
    numbers: dict[Axis | Value, int] = {}

    def spell(part: Any) -> Hashable:
        if isinstance(part, Axis | Value):
            return numbers.setdefault(part, len(numbers)), getattr(part, "size", None)
        if isinstance(part, Index):
            return spell(tuple(part.terms.items())), part.constant
        if isinstance(part, tuple):
            return tuple(map(spell, part))
        if isinstance(part, float):
            return repr(part)  # 0.0 == -0.0, and nan != nan
        return None if isinstance(part, Tensor) else part

    values = walk(filter(None, [tensor.body]))
    body: Any = tuple((type(value), spell((value, *value.parts.values()))) for value in values)
    return spell(tensor.axes), spell(tensor.strides), body
