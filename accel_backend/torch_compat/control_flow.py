"""`torch.cond`, `while_loop` and calls of subgraphs, without the dispatch that tracing needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.while_loop import while_loop_dense

Function = Callable[..., Any]
CALL = invoke_subgraph  # takes a subgraph, a name for it, and its operands


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Function, body: Function, *args: Any, **options: Any) -> Any:
    def holds(*operands: Any) -> Any:
        found = condition(*operands)
        return found[0] if isinstance(found, list | tuple) else found

    return while_loop_dense(holds, lambda *operands: tuple(body(*operands)), *args, **options)


_FUNCTIONS: dict[str, Function] = {
    "cond": _cond,
    "invoke_subgraph": lambda function, _, *operands: function(*operands),
    "while_loop": _while_loop,
    "while_loop_stack_output": partial(_while_loop, stack_output=True),  # keeps each turn's results
}


def control_flow(op: Any) -> Function | None:
    """What runs the operator, if it chooses or repeats subgraphs. Any callables will do."""
    is_higher_order = isinstance(op, torch._ops.HigherOrderOperator)
    return _FUNCTIONS.get(op.name()) if is_higher_order else None
