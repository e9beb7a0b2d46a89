"""Every private API of torch that accel uses, except for those in `torch_cache.py`."""

import contextlib
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any

import sympy
import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes

from accel_backend.frontend.ties import find_ties, keep_ties_exact

aten: Any = torch.ops.aten

GraphFunction = Callable[[list[Any]], Sequence[Any]]  # may empty the list, to free tensors early
GraphCompiler = Callable[[GraphModule], GraphFunction]

untraced = disable_proxy_modes_tracing
unobserved = _disable_current_modes  # by any mode, so that tensors are real

# Skips the dispatcher, which is most of the cost of a small allocation.
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def through_aot_autograd(
    module: GraphModule,
    example_inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Compile the functional ATen graphs of a Dynamo graph. Input mutations stay outside them.

    A graph that has no backward is told, as `meta["updates"]`, which results those copy to inputs.
    """

    def boxed(compiler: GraphCompiler, is_inference: bool = False) -> Callable[..., Any]:
        def compile_boxed(graph: GraphModule, _: Sequence[Any]) -> Any:
            _donate_nothing()
            graph.meta["updates"] = _updates(graph) if is_inference else ({}, set())
            function: Any = compiler(graph)
            function._boxed_call = True
            return function

        return compile_boxed

    def partition(joint: GraphModule, *args: Any, **options: Any) -> tuple[GraphModule, ...]:
        ties = find_ties(joint.graph)
        graphs = min_cut_rematerialization_partition(joint, *args, **options)
        keep_ties_exact(graphs[1], ties)
        return graphs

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


def functional_overloads(op: Any) -> list[Any]:
    """The overloads that write to no argument, of anything that names an operator."""
    op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [each for name in op.overloads() for each in functional_overloads(getattr(op, name))]
    return [op] if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable else []


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def traced_range(size: torch.SymInt) -> tuple[int, float, float]:
    """Its value in the example, or a guess if it depends on the data; its least and its most."""
    node: Any = size.node
    bounds = node.shape_env.bound_sympy(node.expr)
    least, most = float(bounds.lower), float(bounds.upper)
    example = node.hint
    return int(min(max(64, least), most) if example is None else example), least, most


def size_as_python(size: sympy.Expr) -> str:
    """It may use the modules `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(size)


def size_functions() -> dict[str, Any]:
    """By name, torch's own functions and numbers that sizes may hold."""
    from torch.utils._sympy import functions, numbers

    return vars(numbers) | vars(functions)


_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def operator_path(op: Any) -> str | None:
    """Where it is in `torch.ops`. Triton's wrappers take numbers that only this process knows."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return None if "triton" in op.name() else f"higher_order.{op.name()}"
    return str(op) if isinstance(op, _OPERATORS) else None


def named_operator(path: str) -> Any:
    return reduce(getattr, path.split("."), torch.ops)


def is_foreign_operator(op: Any) -> bool:
    """Whether torch's version says nothing of how the operator is traced."""
    own = ("aten", "prims", "prim", "_c10d_functional", "profiler")
    return isinstance(op, _OPERATORS) and str(op).partition(".")[0] not in own


def operator_definition(op: Any) -> tuple[Any, ...] | None:
    """All that tracing sees of an operator from `torch.library.custom_op`."""
    definitions = torch._library.custom_ops
    if isinstance(op, _OPERATORS):
        op = definitions.OPDEFS.get("::".join(str(op).split(".")[:2]))
    if not isinstance(op, definitions.CustomOpDef):
        return None
    parts = [
        *("_qualname", "_schema", "_abstract_fn", "_setup_context_fn", "_backward_fn"),
        *("_vmap_fn", "_autocast_cpu_dtype", "_autocast_cuda_dtype"),
    ]
    return tuple(getattr(op, name, None) for name in parts)


def unwrapped(op: Any) -> Callable[..., Any]:
    """What an operator calls, without the Python frame on the way."""
    return op._op if type(op) is torch._ops.OpOverload else op


is_profiling = partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
profiled_as = torch._C._profiler._RecordFunctionFast

has_no_memory = torch.Tensor._is_zerotensor  # as a gradient that is known to be zero


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


_UNDECLARED_VIEWS = {
    aten._unsafe_view.default,
    aten.unsafe_chunk.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return is_view_operator(node.target)


@cache
def is_view_operator(op: Any) -> bool:
    results = op._schema.returns if hasattr(op, "_schema") else ()
    aliases = (result.alias_info for result in results)
    return op in _UNDECLARED_VIEWS or any(a and not a.is_write for a in aliases)


_ATTENTION = (
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_fused_attention_overrideable",
)
_LIBRARY_OPERATORS = {
    f"aten.{name}"
    for name in (
        *(f"{name}{part}" for name in (*_ATTENTION, "convolution") for part in ("", "_backward")),
        *("_cudnn_attention_forward", "_efficient_attention_forward", "_flash_attention_forward"),
        *(
            "_cudnn_attention_backward",
            "_efficient_attention_backward",
            "_flash_attention_backward",
        ),
        *("_native_multi_head_attention", "_convolution", "_grouped_mm", "_scaled_grouped_mm"),
    )
}


def is_library_operator(op: Any) -> bool:
    """Whether torch hands the operator to a vendor's tuned library."""
    return operator_name(op) in _LIBRARY_OPERATORS


def mutates(node: Node) -> bool:
    return bool(getattr(_schema(node), "is_mutable", False))


def finds_sizes(node: Node) -> bool:
    """Whether a size or a number that the operator gives depends on the values in a tensor."""
    if node.meta.get("unbacked_bindings"):
        return True
    if node.target is aten.index.Tensor:  # which is tagged whatever its indices are
        masks = (getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes[1:])
        return any(dtype in (torch.bool, torch.uint8) for dtype in masks)
    tags = getattr(node.target, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def changes_layout(node: Node) -> bool:
    """Whether the operator changes an argument's shape, strides or storage, not just its values."""
    op: Any = node.target
    return mutates(node) and (torch.Tag.inplace_view in op.tags or op.namespace != "aten")


def must_run_in_order(node: Node) -> bool:
    """Whether the operator does more than return values: draws random numbers, asserts, prints."""
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.OperatorBase):
        return node.is_impure()
    op: Any = node.target
    is_plain = _schema(node) and op.namespace == "aten" and _schema(node).returns
    return not is_plain or torch.Tag.nondeterministic_seeded in op.tags or node.is_impure()


@cache
def operator_name(op: Any) -> str:
    """As in `aten.topk`, without the overload."""
    name = getattr(op, "overloadpacket", op)
    is_operator = isinstance(name, torch._ops.OpOverloadPacket)
    return str(name) if is_operator else f"torch.{getattr(name, '__name__', name)}"


def user_line(node: Node) -> tuple[str, str]:
    """The `file:line` and the code of the innermost frame outside torch."""
    return _user_line(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _user_line(trace: str) -> tuple[str, str]:
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(.*)', trace)
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    if not frames:
        return "", ""
    path, line, code = (outside or frames)[-1]
    return f"{path}:{line}", code.strip()
