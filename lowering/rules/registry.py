"""The table from ATen operators to the rules that lower them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

aten: Any = torch.ops.aten

# Takes a Builder and the operator's arguments, with Operands for tensors and Sizes for SymInts.
# Returns an Operand for each result, which the caller casts to eager's type, or raises Refusal.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}
RULES_BY_NAME: dict[str, Rule] = {}  # for operators of packages that may not be imported


def rule(*ops: Any) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    return RULES.get(op) or RULES_BY_NAME.get(str(op))
