"""`register_rule`: a user's operator, said in torch operators that accel can fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from accel_backend.frontend.decompositions import decompositions
from accel_backend.frontend.draws import EAGER_DRAWS
from accel_backend.frontend.fused_draws import FUSED_DRAWS
from accel_backend.frontend.mixed_norms import MIXED_NORMS
from accel_backend.options import Options
from accel_backend.torch_compat import functional_overloads, untraced
from accel_backend.torch_compat.tracing import without_mutation

Rule = TypeVar("Rule", bound=Callable[..., Any])

_rules: dict[Any, Callable[..., Any]] = {}


def register_rule(op: Any) -> Callable[[Rule], Rule]:
    """Decorates a function that computes `op` with ordinary torch operators.

    accel traces the function in place of the operator, so that it fuses with the work around it.
    The function takes the operator's arguments, and may return `NotImplemented` to leave a call
    to eager. Gradients still come from the operator's own formula.
    """
    if not (overloads := functional_overloads(op)):
        raise TypeError(
            "register_rule takes an operator that writes to none of its arguments, from "
            f"torch.library.custom_op or torch.ops; {op!r} is not one"
        )

    def register(rule: Rule) -> Rule:
        _rules.update({overload: partial(_apply, rule, overload) for overload in overloads})
        return rule

    return register


def user_rules() -> dict[Any, Callable[..., Any]]:
    return dict(_rules)


def all_decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    draws = FUSED_DRAWS if options.fuse_random else EAGER_DRAWS
    return decompositions() | MIXED_NORMS | draws | _rules


def _apply(rule: Callable[..., Any], op: Any, *args: Any, **kwargs: Any) -> Any:
    results = without_mutation(rule)(*args, **kwargs)
    if results is NotImplemented:
        return results
    with untraced():
        promised = op(*args, **kwargs)
    if _types(results) != _types(promised):
        raise TypeError(
            f"the rule for {op} returns {_types(results)}, but the operator {_types(promised)}"
        )
    if isinstance(results, torch.Tensor):
        return _laid_out_as(results, promised)
    return type(promised)(map(_laid_out_as, results, promised))


def _types(results: Any) -> Any:
    if isinstance(results, list | tuple):
        return [_types(each) for each in results]
    if isinstance(results, torch.Tensor):
        return results.dtype, list(results.shape)
    return type(results)


def _laid_out_as(result: Any, promised: Any) -> Any:
    """New memory with the operator's strides, on which the views traced after it rely."""
    if not isinstance(result, torch.Tensor):
        return result
    order = promised.dim_order()
    dense = result.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(result.ndim)])
