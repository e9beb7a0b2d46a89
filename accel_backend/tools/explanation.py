"""`explain`: what accel would do with a function, without building anything."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from accel_backend.frontend.user_rules import all_decompositions
from accel_backend.options import Options
from accel_backend.planning.plan import Plan, make_plan
from accel_backend.planning.symbols import SizeArguments, Symbols
from accel_backend.runtime import Runtimes
from accel_backend.tools.report import Report, check_strict
from accel_backend.torch_compat import GraphFunction, compiled_apart, through_aot_autograd

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Run `fn(*args, **kwargs)` in eager, and report how its graphs would be compiled."""
    parsed = Options.parse(options)
    plans: dict[GraphModule, Plan] = {}
    ranges: dict[Node, range] = {}

    def plan_only(module: GraphModule) -> GraphFunction:
        def run(arguments: list[Any]) -> Sequence[Any]:
            if module in plans:
                return module.forward(*arguments)
            sizes = SizeArguments(module.graph)
            symbols = Symbols(sizes, sizes.read(arguments))
            plans[module] = make_plan(module.graph, symbols, Runtimes(parsed))
            return _RangeFinder(module, ranges).run(*arguments)

        return run

    def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return through_aot_autograd(
            module, example_inputs, plan_only, plan_only, all_decompositions()
        )

    with compiled_apart(fn, backend) as traced:
        traced(*args, **kwargs)
    for plan in plans.values() if parsed.strict else ():
        check_strict(plan)
    return Report(list(plans.values()), ranges)


class _RangeFinder(Interpreter):
    """Notes the values that integer tensors span, so that saved kernels make up valid indices."""

    def __init__(self, module: GraphModule, ranges: dict[Node, range]) -> None:
        super().__init__(module)
        self.extra_traceback = False  # errors stay eager's
        self._ranges = ranges

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        is_plain = type(result) in (torch.Tensor, torch.nn.Parameter) and not result.is_meta
        if is_plain and result.layout == torch.strided and result.dtype in _INTEGERS:
            distinct = result[tuple(slice(None if stride else 1) for stride in result.stride())]
            if distinct.numel():
                self._ranges[node] = range(int(distinct.min()), int(distinct.max()) + 1)
        return result
