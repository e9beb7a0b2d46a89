"""The IR as text, for tests and for people."""

from collections.abc import Iterable, Mapping

from lowering.ir.dtypes import NAMES
from lowering.ir.index import Axis, Index, ordered
from lowering.ir.kernel import Kernel
from lowering.ir.values import (
    Broadcast,
    Carry,
    Cast,
    Component,
    Const,
    Cutoff,
    Dot,
    Fold,
    Gather,
    InRange,
    Iota,
    Load,
    Map,
    Piece,
    Positions,
    Previous,
    Reduce,
    Scan,
    Scatter,
    Store,
    TopK,
    Value,
)
from lowering.sizes import Size, as_python


def value_names(kernel: Kernel) -> dict[Value, str]:
    computed = (value for value in kernel.values if not isinstance(value, Store))
    return {value: f"%{number}" for number, value in enumerate(computed)}


def format_kernel(kernel: Kernel) -> str:
    names = value_names(kernel)
    lengths = ", ".join(f"{axis.name}={as_python(axis.length)}" for axis in kernel.axes)
    lines = [f"kernel({lengths}) rows[{_axes(kernel.rows)}]"]
    for value in kernel.values:
        text = _operation(value, kernel, names)
        if value in names:
            text = f"{names[value]}: {NAMES[value.dtype]}[{_axes(value.axes)}] = {text}"
        lines.append(f"  {text}")
    return "\n".join(lines)


def _axes(axes: Iterable[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)


def _index(index: Index, names: Mapping[Value, str]) -> str:
    def scaled(name: str, stride: Size) -> str:
        text = as_python(stride)
        return name if stride == 1 else f"({text})*{name}" if " " in text else f"{text}*{name}"

    terms = [scaled(axis.name, index.stride(axis)) for axis in ordered(index.strides)]
    terms += [scaled(names[value], stride) for value, stride in index.lookups.items()]
    if index.constant != 0 or not terms:
        terms.append(as_python(index.constant))
    return " + ".join(terms)


def _operation(value: Value, kernel: Kernel, names: Mapping[Value, str]) -> str:
    match value:
        case Const(number):
            return repr(number)
        case Iota(index):
            return f"iota({_index(index, names)})"
        case Load(buffer, index):
            return f"{kernel.buffer_names[buffer.base or buffer]}[{_index(index, names)}]"
        case Scatter(buffer, index, stored, over, combine, when, start):
            return "".join([
                f"{kernel.buffer_names[buffer]}[{_index(index, names)}] ",
                f"{combine or ''}= {names[stored]}",
                f" over {_axes(over)}" if over else "",
                f" if {names[when]}" if when else "",
                ", in place" if start is None else f", from {start!r}",
            ])  # fmt: skip
        case Store(buffer, index, stored):
            return f"{kernel.buffer_names[buffer]}[{_index(index, names)}] = {names[stored]}"
        case Map(op, args):
            return f"{op}({', '.join(names[arg] for arg in args)})"
        case Cast(source) | Broadcast(source) | Positions(source) | Piece(source):
            return f"{type(value).__name__.lower()}({names[source]})"
        case InRange(source, size):
            return f"in_range({names[source]}, {as_python(size)})"
        case Reduce(over, source, reducer):
            return f"{reducer.name}({names[source]}) over {_axes(over)}"
        case TopK(over, source, _, largest, nan_first):
            order = ("largest" if largest else "smallest") + ("" if nan_first else ", nan last")
            return f"topk({names[source]}, {order}) over {_axes(over)}"
        case Cutoff(over, source, budget, weight, largest):
            order, spent = "largest" if largest else "smallest", names[weight] if weight else "1"
            return f"cutoff({names[source]}, {order}, {spent} > {names[budget]}) over {_axes(over)}"
        case Scan(over, source, op):
            return f"scan({op}, {names[source]}) along {_axes(over)}"
        case Dot(over, left, right, groups, choice):
            chosen = f", with {groups.name} = {names[choice]}" if groups and choice else ""
            return f"dot({names[left]}, {names[right]}) over {_axes(over)}{chosen}"
        case Fold(over, _, folder):
            operands = ", ".join(names[each] for each in value.operands)
            return f"{folder.name}({operands}) over {_axes(over)}"
        case Carry(over, updated, initial, within, test):
            needs = [f"{_index(each, names)} >= 0" for each in within]
            needs += [names[test]] if test else []
            steps = (f"{first!r} -> {names[x]}" for first, x in zip(initial, updated, strict=True))
            where = f" where {', '.join(needs)}" if needs else ""
            return f"carry({', '.join(steps)}) over {_axes(over)}{where}"
        case Component(source, number):
            return f"{names[source]}.{number}"
        case Previous(piece, number):
            return f"before({names[piece]}).{number}"
        case Gather(source, over, index):
            return f"gather({names[source]}, {_index(index, names)}) over {_axes(over)}"
    raise TypeError(f"{type(value).__name__} is not a value of a kernel")
