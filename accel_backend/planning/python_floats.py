"""Python floats that change between calls, which tracing gives as CPU tensors with no dimensions.

Eager does the arithmetic among them, and a kernel on another device takes the result by value.
"""

import torch
from torch.fx import Graph, Node

from accel_backend.planning.graph import TensorType
from accel_backend.torch_compat import aten

_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def is_number(node: Node) -> bool:
    x = node.meta.get("val")
    return isinstance(x, TensorType | torch.Tensor) and x.device.type == "cpu" and x.ndim == 0


def is_float(node: Node) -> bool:
    return is_number(node) and node.meta["val"].dtype.is_floating_point


def is_among_numbers(node: Node) -> bool:
    tensors = (x for x in node.all_input_nodes if x.meta["operation"].tensors)
    return is_number(node) and all(map(is_number, tensors))


def is_on_python_floats(node: Node) -> bool:
    """Such arithmetic is no fault to leave to the host, where a target has no float64."""
    tensors = (x for each in (node, *node.all_input_nodes) for x in each.meta["operation"].tensors)
    return is_among_numbers(node) and any(x.dtype == torch.float64 for x in tensors)


def narrow_compared_floats(graph: Graph) -> None:
    """Tracing leaves those in float64, which a device may lack. Eager would round them too."""
    for node in [each for each in graph.nodes if each.target in _COMPARISONS]:
        tensor, number = node.args
        if isinstance(number, Node) and is_number(number) and not is_number(tensor):
            dtype, wide = tensor.meta["val"].dtype, number.meta["val"]
            if wide.dtype == torch.float64 != dtype == torch.result_type(tensor.meta["val"], wide):
                with graph.inserting_before(node):
                    narrow = graph.call_function(aten._to_copy.default, (number,), {"dtype": dtype})
                narrow.meta = node.meta | {"val": wide.to(dtype)}
                node.update_arg(1, narrow)
