"""The entry point that Dynamo finds under the name `accel`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from accel_backend.frontend.compiled import CompiledGraph
from accel_backend.frontend.user_rules import all_decompositions
from accel_backend.options import Options
from accel_backend.torch_compat import through_aot_autograd


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    forward = partial(CompiledGraph, options=Options.parse(options, mode))
    backward = partial(forward, is_backward=True)
    return through_aot_autograd(module, example_inputs, forward, backward, all_decompositions())
