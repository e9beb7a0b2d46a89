"""The entry point that Dynamo finds under the name `accel`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from accel_backend.frontend import complaints
from accel_backend.frontend.compiled import CompiledGraph
from accel_backend.frontend.progress import doing
from accel_backend.frontend.user_rules import all_decompositions, user_rules
from accel_backend.options import Options
from accel_backend.planning.fx import TracedRange
from accel_backend.planning.planner import captured
from accel_backend.planning.subgraphs import traced_family
from accel_backend.storage.saved import SavedFunction
from accel_backend.storage.trace_key import trace_key
from accel_backend.torch_compat.caches import (
    autograd_cache_under,
    caches_are_on,
    is_compiling_to_save,
)
from accel_backend.torch_compat.direct_calls import directly, offer, offers, writes_of
from accel_backend.torch_compat.flex import write_out_flex_attention
from accel_backend.torch_compat.overlaps import Watched, unless_overlapping
from accel_backend.torch_compat.tracing import through_aot_autograd
from accel_backend.torch_compat.weights import weights_of


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed, to_save = Options.parse(options, mode), is_compiling_to_save()
    graphs: dict[CompiledGraph, list[list[TracedRange]]] = {}

    def forward(traced: GraphModule, is_backward: bool = False) -> CompiledGraph:
        compiled = CompiledGraph(graph := captured(traced), parsed, is_backward)
        compiled.writes = writes_of(traced.meta["updates"][0])
        offer(compiled, compiled.writes)
        if to_save:
            graphs[compiled] = [sizes for _, sizes in traced_family(traced, graph)]
        return compiled

    backward = partial(forward, is_backward=True)
    frozen = weights_of(module, example_inputs) if parsed.frozen else ()
    key = trace_key(module, parsed, frozen, user_rules()) if caches_are_on() else None
    tracing = doing(f"tracing a graph of {len(module.graph.nodes):,} operations")
    write_out_flex_attention(module)
    with tracing, autograd_cache_under(key), offers() as offered:
        function = through_aot_autograd(
            module, example_inputs, forward, backward, all_decompositions(parsed), frozen
        )
    # With fewer inputs, some share memory, and AOTAutograd has merged them.
    if not offered or offered[0][1].inputs != len(example_inputs):
        return SavedFunction.of(function, graphs, Watched()) if to_save else function
    graph, writes = offered[0]
    watched = Watched.of(example_inputs, writes.places)
    if to_save:
        return SavedFunction.of(function, graphs, watched)

    def in_eager(*args: Any) -> Any:
        complaints.overlapping_inputs(parsed)
        return module(*args)

    function = directly(function, example_inputs, graph, writes)
    return unless_overlapping(function, in_eager, watched)
