"""Finds the gradients of a scalar loss while its scores are at hand, which saves a product.

If the tangents reach the scores through one number, and the work from there on is linear in it, the
forward pass can take that number as 1, and the backward pass need only scale what comes out.
"""

from collections.abc import Collection

import torch
from torch.fx import Node

from accel_backend.frontend.blocks.linearity import is_linear
from accel_backend.frontend.blocks.region import Region, region_of
from accel_backend.frontend.blocks.unrolling import count_blocks
from accel_backend.planning.editing import Editor, is_tensor, reached, shape_of
from accel_backend.torch_compat import aten


def hoist_gradients(scores: Node, backward: Collection[Node]) -> list[Node]:
    """Returns the gradients for a tangent of 1, or none if the joint graph is left as it was."""
    wide = _wide_around(scores)
    cone = reached(
        (node for node in wide if node in backward),
        lambda node: () if _is_scalar(node) else (x for x in node.all_input_nodes if x in backward),
    )
    sources = [node for node in cone if _is_scalar(node) or node.op == "placeholder"]
    # In float16 a gradient relies on the scale of its tangent, not to vanish.
    is_scaled = any(node.meta["val"].dtype == torch.float16 for node in wide)
    if len(sources) != 1 or not _is_scalar(tangent := sources[0]) or is_scaled:
        return []
    edit, before = Editor(scores), {node: (node.args, node.kwargs) for node in tangent.users}
    like = tangent.meta["val"]
    one = edit(aten.full.default, [], 1, dtype=like.dtype, device=like.device)
    for user in cone.intersection(before):
        user.replace_input_with(tangent, one)
    region = region_of(scores, set(scores.graph.nodes))
    gradients = _linear_results(region, one) if region and count_blocks(region) > 1 else []
    if not gradients:
        for user, (args, kwargs) in before.items():
            user.args, user.kwargs = args, kwargs
    for gradient in gradients:
        users, scaled = list(gradient.users), _scaled(edit, gradient, tangent)
        for user in users:
            user.replace_input_with(gradient, scaled)
    edit.finish([one])
    return gradients


def _scaled(edit: Editor, gradient: Node, tangent: Node) -> Node:
    """A mean over no labels has an infinite tangent, and yet gradients of 0."""
    is_zero = edit(aten.eq.Scalar, gradient, 0)
    return edit(aten.masked_fill.Scalar, edit(aten.mul.Tensor, gradient, tangent), is_zero, 0)


def _wide_around(scores: Node) -> set[Node]:
    is_wide, columns = Region(scores).is_wide, str(shape_of(scores)[-1])

    def has_scores(node: Node) -> bool:
        return is_wide(node) and str(shape_of(node)[-1]) == columns

    return reached([scores], lambda node: filter(has_scores, node.users))


def _linear_results(region: Region, one: Node) -> list[Node]:
    """Those that follow from the tangent, if nothing outside the region has seen its stand-in."""
    results = set(region.results)
    changed = reached([one], lambda node: () if node in results else node.users)
    feeds = reached(region.dims, lambda node: node.all_input_nodes)
    gradients = sorted(changed & results)
    is_last = all(region.dims.keys().isdisjoint(node.users) for node in gradients)
    are_linear = all(is_linear(node, changed) for node in changed - {one})
    return gradients if changed <= feeds and is_last and are_linear else []


def _is_scalar(node: Node) -> bool:
    return is_tensor(node) and not shape_of(node)
