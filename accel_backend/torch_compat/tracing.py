"""Dynamo and AOTAutograd: from a function to its ATen graphs."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule

from accel_backend.frontend.blocks import partition_in_blocks
from accel_backend.frontend.ties import find_ties, keep_ties_exact
from accel_backend.torch_compat.weights import mark_frozen

GraphFunction = Callable[[list[Any]], Sequence[Any]]  # may empty the list, to free tensors early
GraphCompiler = Callable[[GraphModule], GraphFunction]


def through_aot_autograd(
    module: GraphModule,
    example_inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    decompositions: Mapping[Any, Callable[..., Any]],
    frozen: Collection[int] = (),
) -> Callable[..., Any]:
    """Compile the functional ATen graphs of a Dynamo graph. Input mutations stay outside them.

    A graph that has no backward is told, as `meta["updates"]`, which results those copy to inputs.
    `frozen` has the places of the inputs that will not change unless the graph changes them.
    """

    def boxed(compiler: GraphCompiler, is_inference: bool = False) -> Callable[..., Any]:
        def compile_boxed(graph: GraphModule, _: Sequence[Any]) -> Any:
            _donate_nothing()
            graph.meta["updates"] = _updates(graph) if is_inference else ({}, set())
            if frozen and compiler is forward:
                mark_frozen(graph, frozen, is_inference)
            function: Any = compiler(graph)
            function._boxed_call = True
            return function

        return compile_boxed

    def partition(joint: GraphModule, *args: Any, **options: Any) -> tuple[GraphModule, ...]:
        def by_least_cut(module: GraphModule, outputs: int) -> tuple[GraphModule, GraphModule]:
            ties, given = find_ties(module.graph), options | {"num_fwd_outputs": outputs}
            graphs = min_cut_rematerialization_partition(module, *args, **given)
            keep_ties_exact(graphs[1], ties)
            return graphs

        return partition_in_blocks(joint, options["num_fwd_outputs"], by_least_cut)

    # Our compilers only take note of a graph, so the backward one need not wait for its call.
    with _patched(force_non_lazy_backward_lowering=True):
        return aot_autograd(
            fw_compiler=boxed(forward),
            inference_compiler=boxed(forward, is_inference=True),
            bw_compiler=boxed(backward),
            partition_fn=partition,
            decompositions=dict(decompositions),
        )(module, example_inputs)


def _updates(graph: GraphModule) -> tuple[dict[int, int], set[int]]:
    """The input that each of some results is copied to, and the results that alias inputs."""
    context = torch._guards.TracingContext.try_get()
    known: Any = context and context.fw_metadata
    if (
        not known
        or known.tokens
        or len(known.input_info) != len(graph.graph.find_nodes(op="placeholder"))
    ):
        return {}, set()  # effects and tensor subclasses shift the numbers
    if any(each.mutates_metadata for each in known.input_info):
        return {}, set()
    written = known.mutated_inp_runtime_indices
    kinds = enumerate((each.output_type.name for each in known.output_info), len(written))
    views = {number for number, kind in kinds if kind in ("alias_of_input", "is_input")}
    return dict(enumerate(written)), views


def _donate_nothing() -> None:
    """No kernel overwrites a saved tensor, so `retain_graph` need not be refused."""
    if (context := torch._guards.TracingContext.try_get()) and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def _patched(**settings: Any) -> Any:
    """Those of AOTAutograd's settings that this release of torch has."""
    config = torch._functorch.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def torch_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(ops))


@contextlib.contextmanager
def compiled_apart(
    function: Callable[..., Any], backend: Any, dynamic: bool | None
) -> Iterator[Callable[..., Any]]:
    """Compile, neither limited by other compilations nor limiting them."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        isolation: dict[str, Any] = {"isolate_recompiles": True}
    else:
        isolation = {}
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    with torch._dynamo.config.patch(limits):
        yield torch.compile(function, backend=backend, dynamic=dynamic, **isolation)


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """A list that holds, once the block has ended, the reason and the `file:line` of each."""
    known, counts = torch._dynamo.utils.graph_break_reasons, torch._dynamo.utils.counters
    before, counted = len(known), counts["unimplemented"].copy()
    found: list[tuple[str, str]] = []
    yield found
    for each in known[before:]:
        frames = [f for f in each.user_stack if not f.filename.startswith(torch.__path__[0])]
        location = "".join(f"{f.filename}:{f.lineno}" for f in (frames or each.user_stack)[-1:])
        found.append((each.reason.strip().partition("\n")[0], location))
    # After these, as after a break in a loop, Dynamo leaves a whole function to eager.
    skips = (each.strip().partition("\n")[0] for each in counts["unimplemented"] - counted)
    found += [(reason, "") for reason in skips if reason not in dict(found)]


def without_mutation(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition is traced after AOTAutograd has removed mutation, so it must bring none."""
    return dispatch_functionalize(function, FunctionalTensorMode())
