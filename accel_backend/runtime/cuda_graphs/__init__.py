"""`mode="reduce-overhead"`: replays a plan's launches as one CUDA graph.

A recording belongs to the addresses of its inputs. Weights stay where they are, and torch's
allocator hands a loop the same few addresses over and over, so no input is ever copied and mutation
needs no care. Results are copied out, so a later call never overwrites them.
"""

import torch

from accel_backend.planning.graph import Graph, Operation
from accel_backend.planning.plan import Call, Check, Launch, Plan
from accel_backend.runtime.cuda_graphs.replayer import Function, Replayer

FEWEST_STEPS = 3  # with fewer, copying the results costs as many launches as a replay saves
_WAITS_FOR_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def replayed(function: Function, plan: Plan) -> Function:
    """The plan's host function, replayed if it can be captured and has enough to gain."""
    graph, operators = plan.graph, [operation for operation, _ in plan.eager_operators()]
    calls = [graph[step.name] for step in plan.steps if isinstance(step, Call)]
    read = (graph[name] for call in calls for name in call.sources)
    devices = {x.device for operation in (*calls, *read) for x in operation.tensors}
    devices |= {step.device for step in plan.steps if isinstance(step, Launch | Check)}
    steps = len(plan.launches) + len(operators)
    if (
        steps < FEWEST_STEPS
        or graph.subgraphs  # which the data chooses between, and which are replayed by themselves
        or [device.type for device in devices] != ["cuda"]
        or any(_may_synchronise(operation, graph) for operation in operators)
    ):
        return function
    return Replayer(function, devices.pop(), steps)


def _may_synchronise(operation: Operation, graph: Graph) -> bool:
    """Nothing is known of a custom operator. Indexing waits only for the count of a mask."""
    operator = operation.target
    if operator.namespace != "aten":
        return True
    if "index" in operator.name():
        dtypes = (x.dtype for name in operation.sources for x in graph[name].tensors)
        return any(dtype in (torch.bool, torch.uint8) for dtype in dtypes)
    return bool(_WAITS_FOR_DATA.intersection(operator.tags))
