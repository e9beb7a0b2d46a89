"""`explain`: what accel would do with a function, without building anything."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from accel_backend.options import Options
from accel_backend.plan import Plan, make_plan
from accel_backend.report import Report, check_strict
from accel_backend.runtime import Runtimes
from accel_backend.symbols import SizeArguments, Symbols
from accel_backend.torch_compat import GraphFunction, compiled_apart, through_aot_autograd
from accel_backend.user_rules import all_decompositions


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Run `fn(*args, **kwargs)` in eager, and report how its graphs would be compiled."""
    parsed = Options.parse(options)
    plans: dict[GraphModule, Plan] = {}

    def plan_only(module: GraphModule) -> GraphFunction:
        def run(arguments: list[Any]) -> Sequence[Any]:
            if module not in plans:
                sizes = SizeArguments(module.graph)
                symbols = Symbols(sizes, sizes.read(arguments))
                plans[module] = make_plan(module.graph, symbols, Runtimes(parsed))
            return module.forward(*arguments)

        return run

    def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return through_aot_autograd(
            module, example_inputs, plan_only, plan_only, all_decompositions()
        )

    with compiled_apart(fn, backend) as traced:
        traced(*args, **kwargs)
    for plan in plans.values() if parsed.strict else ():
        check_strict(plan)
    return Report(list(plans.values()))
