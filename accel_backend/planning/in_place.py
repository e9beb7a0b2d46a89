"""Turns the update of a small part of a large input back into a write in place.

AOTAutograd says `cache.index_copy_(...)` as a new cache, which it then copies over the old one. If
the graph writes the input itself and returns that, both copies are gone.
"""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from accel_backend.torch_compat import aten, is_view, mutates

SMALLEST = 1 << 14  # elements. A write ends every fusion, which costs more than copying fewer.

_TWINS = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name, overloads in {
        "index_copy": ["default"],
        "index_put": ["default"],
        "index_add": ["default"],
        "index_fill": ["int_Scalar", "int_Tensor"],
        "scatter": ["src", "value"],
        "scatter_add": ["default"],
        "scatter_reduce": ["two"],
    }.items()
    for overload in overloads
}
_WINDOWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_REARRANGING = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.permute.default),
    *(aten.t.default, aten.transpose.int, aten.unsqueeze.default, aten.squeeze.dim),
)


def write_in_place(graph: Graph, updates: Mapping[int, int], views: Collection[int]) -> None:
    """`updates` gives the input that each of some results is copied to.

    `views` are the results that AOTAutograd makes again from an input, whatever the graph returns.
    Any other update gets `meta["copied_to"]`, for `overwrites.py` and for the report.
    """
    if any(map(mutates, graph.nodes)):
        return
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    for number, position in updates.items():
        results: Any = output.args[0]
        tensor, last = inputs[position], results[number]
        writes = _writes(last, tensor)
        fresh = [each for n, each in enumerate(results) if n != number and n not in views]
        is_partial = writes and _is_large(tensor) and _layout(last) == _layout(tensor)
        if writes and is_partial and _is_unseen(graph, tensor, writes, fresh):
            output.update_arg(0, (*results[:number], tensor, *results[number + 1 :]))
            for write in reversed(writes):
                _rewrite(graph, write, is_written=bool(_writes_within(write)))
        elif (made := _base(last)).op == "call_function" and made not in map(_base, fresh):
            made.meta["copied_to"] = tensor.name


def _base(result: Any) -> Any:
    while isinstance(result, Node) and is_view(result):
        result = result.args[0]
    return result


def _writes(node: Any, source: Node) -> list[Node] | None:
    """The updates that make `node` of `source`, in order. None if it takes other work too."""
    chain: list[Node] = []
    while node is not source:
        is_update = node.target in _TWINS or node.target in _WINDOWS
        if is_update and _layout(node) == _layout(node.args[0]) and not _has_mask(node):
            chain = [*_writes_within(node), node, *chain]
        elif node.target not in _REARRANGING:
            return None
        node = node.args[0]
    return chain


def _writes_within(update: Node) -> list[Node]:
    """Those that make what is put into a window of that very window."""
    base, new, *where = update.args
    for view in base.users if isinstance(base, Node) and update.target in _WINDOWS else ():
        is_window = view.target is _WINDOWS[update.target] and list(view.args[1:]) == where
        if is_window and _layout(new) == _layout(view) and (writes := _writes(new, view)):
            return writes
    return []


def _is_unseen(graph: Graph, tensor: Node, writes: list[Node], fresh: list[Any]) -> bool:
    """Whether all who read the tensor would still find what they find now."""
    place = {node: number for number, node in enumerate(graph.nodes)}
    written_at = _versions(graph, tensor, writes, place)
    for alias, version in written_at.items():
        if alias in fresh or alias.target is aten.as_strided.default:
            return False
        for user in (each for each in alias.users if each.op != "output"):
            if user in written_at and user not in writes:
                continue  # a view, which reads nothing
            inner = _writes_within(user) if user in writes else []
            if user in writes and not inner and alias in _other_operands(user):
                return False
            if any(version < place[each] < place[user] for each in writes if each not in inner):
                return False
    return True


def _versions(
    graph: Graph, tensor: Node, writes: list[Node], place: Mapping[Node, int]
) -> dict[Node, int]:
    """What would share the tensor's memory, each with the place of the last write that it shows."""
    versions = {tensor: -1}
    for node in graph.nodes:
        if node in writes:
            versions[node] = place[node]
        elif (is_view(node) or node.target is operator.getitem) and node.args[0] in versions:
            versions[node] = versions[node.args[0]]
    return versions


def _other_operands(write: Node) -> list[Node]:
    found: list[Node] = []
    operands = _put(write) if write.target in _WINDOWS else (write.args[1:], write.kwargs)
    torch.fx.map_arg(operands, found.append)
    return found


def _put(update: Node) -> Any:
    """What goes into a window. A `copy` on the way would have all of the input's storage."""
    new: Any = update.args[1]
    return new.args[1] if new.target is aten.copy.default else new


def _rewrite(graph: Graph, write: Node, is_written: bool) -> None:
    if write.target in _TWINS:
        write.target = _TWINS[write.target]
        return
    base, _, *where = write.args
    if not is_written:
        with graph.inserting_before(write):
            window = graph.call_function(_WINDOWS[write.target], (base, *where), write.kwargs)
            copy = graph.call_function(aten.copy_.default, (window, _put(write)))
        args, kwargs = torch.fx.map_arg((window.args, window.kwargs), lambda x: x.meta["val"])
        window.meta = write.meta | {"val": _WINDOWS[write.target](*args, **kwargs)}
        copy.meta = dict(window.meta)
    write.target, write.args, write.kwargs = aten.alias.default, (base,), {}


def _has_mask(update: Node) -> bool:
    """A select does that without counting the mask first."""
    indices: Any = update.args[1] if update.target is aten.index_put.default else ()
    return any(each and each.meta["val"].dtype in (torch.bool, torch.uint8) for each in indices)


def _is_large(tensor: Node) -> bool:
    count = tensor.meta["val"].numel()
    return not isinstance(count, int) or count >= SMALLEST


def _layout(node: Any) -> str:
    """As text, to add no guard."""
    example = node.meta["val"]
    dims = zip(map(str, example.shape), example.stride(), strict=True)
    return str([example.dtype, *((size, size != "1" and stride) for size, stride in dims)])
