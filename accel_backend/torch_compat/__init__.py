"""Every private API of torch that accel uses. This module has those of operators and sizes."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes

aten: Any = torch.ops.aten

untraced = disable_proxy_modes_tracing
unobserved = _disable_current_modes  # by any mode, so that tensors are real

# These skip the dispatcher, which is most of the cost of a small allocation.
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
current_cuda_device = getattr(torch._C, "_cuda_getDevice", None)  # which a CPU build lacks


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


def depends_on_data(size: int | torch.SymInt) -> bool:
    """Whether tracing could not decide a condition on it."""
    return isinstance(size, torch.SymInt) and size.node.hint is None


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


def version_of(x: torch.Tensor) -> int:
    """Goes up with each write in place, except in inference mode."""
    return 0 if x.is_inference() else x._version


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
} | {"transformers.grouped_mm_fallback"}  # one library product for each group


def is_attention(op: Any) -> bool:
    return is_library_operator(op) and "attention" in operator_name(op)


def is_library_operator(op: Any) -> bool:
    """Whether torch hands the operator to a vendor's tuned library."""
    return operator_name(op) in _LIBRARY_OPERATORS


def mutates(node: Node) -> bool:
    return bool(getattr(_schema(node), "is_mutable", False))


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    formal = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip((each.name for each in formal), args)) | dict(kwargs)
    return [given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write]


def is_pure_operator(op: Any) -> bool:
    """Whether it is known that equal arguments give equal results, and that it does no more."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    return not op._schema.is_mutable and not is_random(op)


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


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def must_run_in_order(node: Node) -> bool:
    """Whether the operator does more than return values: draws random numbers, asserts, prints."""
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.OperatorBase):
        return node.is_impure()
    op: Any = node.target
    is_plain = _schema(node) and op.namespace == "aten" and _schema(node).returns
    return not is_plain or is_random(op) or node.is_impure()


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
