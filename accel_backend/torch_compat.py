"""Every private API of torch that accel uses."""

import contextlib
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from accel_backend.frontend.ties import find_ties, keep_ties_exact

aten: Any = torch.ops.aten

GraphFunction = Callable[[list[Any]], Sequence[Any]]  # may empty the list, to free tensors early
GraphCompiler = Callable[[GraphModule], GraphFunction]

untraced = disable_proxy_modes_tracing

# Skips the dispatcher, which is most of the cost of a small allocation.
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def through_aot_autograd(
    module: GraphModule,
    example_inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Compile the functional ATen graphs of a Dynamo graph. Input mutations stay outside them."""

    def boxed(compiler: GraphCompiler) -> Callable[..., Any]:
        def compile_boxed(graph: GraphModule, _: Sequence[Any]) -> Any:
            function: Any = compiler(graph)
            function._boxed_call = True
            return function

        return compile_boxed

    def partition(joint: GraphModule, *args: Any, **options: Any) -> tuple[GraphModule, ...]:
        ties = find_ties(joint.graph)
        graphs = min_cut_rematerialization_partition(joint, *args, **options)
        keep_ties_exact(graphs[1], ties)
        return graphs

    return aot_autograd(
        fw_compiler=boxed(forward),
        bw_compiler=boxed(backward),
        partition_fn=partition,
        decompositions=dict(decompositions),
    )(module, example_inputs)


def torch_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(ops))


@contextlib.contextmanager
def compiled_apart(function: Callable[..., Any], backend: Any) -> Iterator[Callable[..., Any]]:
    """Compile with static shapes, neither limited by other compilations nor limiting them."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        isolation: dict[str, Any] = {"isolate_recompiles": True}
    else:
        isolation = {}
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    with torch._dynamo.config.patch(limits):
        yield torch.compile(function, backend=backend, dynamic=False, **isolation)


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
    aliases = (result.alias_info for result in getattr(_schema(node), "returns", ()))
    return node.target in _UNDECLARED_VIEWS or any(a and not a.is_write for a in aliases)


def mutates(node: Node) -> bool:
    return bool(getattr(_schema(node), "is_mutable", False))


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


def op_name(node: Node) -> str:
    """As in `aten.topk`, without the overload."""
    name = getattr(node.target, "overloadpacket", node.target)
    is_operator = isinstance(name, torch._ops.OpOverloadPacket)
    return str(name) if is_operator else f"torch.{getattr(name, '__name__', name)}"


def user_line(node: Node) -> tuple[str, str]:
    """The `file:line` and the code of the innermost frame outside torch."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(.*)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    if not frames:
        return "", ""
    path, line, code = (outside or frames)[-1]
    return f"{path}:{line}", code.strip()
