"""Looking bytes up in a table of their bit counts, which is a population count."""

from typing import Any

import torch
from torch.fx import Node

from lowering.patterns.registry import RESHAPING, Match, before, pattern
from lowering.rules import Builder, Operand
from lowering.rules.registry import aten

_COUNTS = [byte.bit_count() for byte in range(256)]
_LOOKUPS = (aten.index.Tensor, aten.index_select.default)


def counts_bits(table: torch.Tensor) -> int:
    """1 or 0. A tensor on a device is not read, since that would wait for it."""
    is_plain = type(table) in (torch.Tensor, torch.nn.Parameter) and table.is_cpu
    return int(is_plain and table.shape == (256,) and table.tolist() == _COUNTS)


def is_byte_table(node: Node) -> bool:
    """Whether it is a list of integers, which only bytes look into."""
    x: Any = node.meta.get("val")
    is_list = isinstance(x, torch.Tensor) and x.ndim == 1 and not x.dtype.is_floating_point
    return bool(is_list and node.users and all(_bytes_into(node, user) for user in node.users))


@pattern(*_LOOKUPS)
def population_count(b: Builder, match: Match, table: Operand, *given: Any) -> Operand | None:
    source: Any = match.node.args[0]
    literal = before(source, aten.lift_fresh_copy.default)
    if literal.op == "get_attr" and len(source.users) == 1:
        is_counts = counts_bits(literal.meta["operation"].args[0])
    else:
        is_counts = source.meta.get("counts_bits", False)
    if not (is_counts and _bytes_into(source, match.node)):
        return None
    index = given[-1][0] if match.node.target is aten.index.Tensor else given[-1]
    counts = index.to(torch.int32).apply("and", 0xFF).apply("popcount")
    return b.reshape(counts, b.result.shape)


def _bytes_into(table: Node, lookup: Node) -> bool:
    """A uint8 index would be a mask, so the bytes have been cast."""
    if lookup.target not in _LOOKUPS or lookup.all_input_nodes[:-1] != [table]:
        return False
    cast = before(lookup.all_input_nodes[-1], *RESHAPING)
    if cast.target is not aten._to_copy.default:
        return False
    source, index = (x.meta["val"].dtype for x in (cast.args[0], cast))
    return source == torch.uint8 and index in (torch.int32, torch.int64)
