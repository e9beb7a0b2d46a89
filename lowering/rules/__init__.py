"""Rules: how each ATen operator is said in the IR. Importing a module registers its rules."""

from lowering.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    composites,
    counting,
    creation,
    diagonals,
    division,
    draws,
    indexing,
    joins,
    losses,
    masks,
    norms,
    powers,
    products,
    quantised,
    reductions,
    scans,
    scatters,
    searches,
    selection,
    shifts,
    views,
)
from lowering.rules.builder import Builder, Layout
from lowering.rules.operand import Operand
from lowering.rules.registry import RULES, rule_for

__all__ = ["RULES", "Builder", "Layout", "Operand", "rule_for"]
