"""The number in `x[index] = 0.0`, which tracing leaves on the CPU wherever `x` is."""

from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule

from accel_backend.torch_compat import aten


def move_literals(module: GraphModule) -> None:
    """To the device of each operator that reads one in its own type, so that both can be fused."""
    graph = module.graph
    for literal in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (source,), example = literal.all_input_nodes, literal.meta["val"]
        if source.op != "get_attr" or example.ndim or example.device.type != "cpu":
            continue
        for user in [*literal.users]:
            result: Any = user.meta.get("val")
            is_elsewhere = isinstance(result, torch.Tensor) and not result.is_cpu
            if is_elsewhere and result.dtype == example.dtype:
                number = attrgetter(str(source.target))(module).tolist()
                options = {"dtype": result.dtype, "device": result.device}
                with graph.inserting_before(user):
                    moved = graph.call_function(aten.scalar_tensor.default, (number,), options)
                moved.meta = user.meta | {"val": result.new_empty(())}
                user.replace_input_with(literal, moved)
