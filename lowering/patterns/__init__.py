"""Spellings that span several operators, rewritten to the form that fuses best.

A pattern is tried before its operator's rule. It gets the builder, a `Match` to look at the
operators around, and the rule's arguments. It returns what the rule would, or None to pass.
"""

from lowering.patterns import (  # noqa: F401
    bags,
    bit_tables,
    chosen_keys,
    cosines,
    literals,
    maxima,
    races,
    samplers,
    shared_features,
    sinks,
    sorts,
    sparse_products,
)
from lowering.patterns.registry import PATTERNS, Match

__all__ = ["PATTERNS", "Match"]
