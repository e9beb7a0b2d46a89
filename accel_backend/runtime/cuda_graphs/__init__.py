"""`mode="reduce-overhead"`: replays a plan's launches as one CUDA graph.

A recording belongs to the addresses of its inputs. Weights stay where they are, and torch's
allocator hands a loop the same few addresses over and over, so no input is ever copied and mutation
needs no care. Results are copied out, so a later call never overwrites them.
"""

from typing import Any

import torch
from torch.fx import Node

from accel_backend.planning.plan import Plan
from accel_backend.runtime.cuda_graphs.replayer import Function, Replayer

FEWEST_STEPS = 3  # with fewer, copying the results costs as many launches as a replay saves
_WAITS_FOR_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def replayed(function: Function, plan: Plan) -> Function:
    """The plan's host function, replayed if it can be captured and has enough to gain."""
    operators = [node for node, _ in plan.eager_operators()]
    examples = [node.meta.get("val") for node in plan.demand.eager]
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    devices |= {launch.device for launch in plan.launches}
    steps = len(plan.launches) + len(operators)
    if (
        steps < FEWEST_STEPS
        or [device.type for device in devices] != ["cuda"]
        or any(map(_may_synchronise, operators))
    ):
        return function
    return Replayer(function, devices.pop(), steps)


def _may_synchronise(node: Node) -> bool:
    """Nothing is known of a custom operator. Indexing waits only for the count of a mask."""
    operator: Any = node.target
    if operator.namespace != "aten":
        return True
    if "index" in operator.name():
        dtypes = (getattr(x.meta.get("val"), "dtype", None) for x in node.all_input_nodes)
        return any(dtype in (torch.bool, torch.uint8) for dtype in dtypes)
    return bool(_WAITS_FOR_DATA.intersection(operator.tags))
