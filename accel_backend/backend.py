"""The entry point that Dynamo finds under the name `accel`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from accel_backend.frontend.compiled import CompiledGraph
from accel_backend.frontend.user_rules import all_decompositions
from accel_backend.options import Options
from accel_backend.planning.planner import captured
from accel_backend.torch_compat import through_aot_autograd


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = Options.parse(options, mode)

    def forward(traced: GraphModule, is_backward: bool = False) -> CompiledGraph:
        return CompiledGraph(captured(traced), parsed, is_backward)

    backward = partial(forward, is_backward=True)
    return through_aot_autograd(module, example_inputs, forward, backward, all_decompositions())
