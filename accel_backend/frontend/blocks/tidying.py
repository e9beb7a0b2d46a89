"""Respells what follows a head, so that each of its rows stands alone."""

from typing import Any

from torch.fx import Node

from accel_backend.planning.alignment import RESHAPES, is_same
from accel_backend.planning.editing import Editor, bytes_of, reached, shape_of
from accel_backend.torch_compat import aten
from lowering.rules.losses import MEAN, NONE


def loss_by_rows(scores: Node) -> None:
    """`nll_loss` gives its count with its sum, so the gradients would seem to wait for both."""
    for node in _after(scores):
        if node.target is aten.nll_loss_forward.default and shape_of(node.all_input_nodes[1]):
            edit = Editor(node)
            picks: list[Any] = list(node.users)
            results = _nll_loss(edit, *node.args)
            for pick in picks:
                pick.replace_all_uses_with(results[pick.args[1]])
            edit.finish([node, *picks, *results])


def without_round_trips(scores: Node) -> None:
    """Rows that are viewed as batches, and at once as rows again, can be cut anywhere."""
    for node in (each for each in _after(scores) if each.target in RESHAPES):
        cast: Any = node.args[0]
        view = cast.args[0] if cast.target is aten._to_copy.default else cast
        if view.target not in RESHAPES or not _has_shape(source := view.args[0], shape_of(node)):
            continue
        edit = Editor(node)
        node.replace_all_uses_with(
            source if cast is view else edit.copy(cast, [source], cast.kwargs)
        )
        edit.finish([node, cast, view])


def _after(scores: Node) -> list[Node]:
    """All that is wide, and what reads it."""
    least = bytes_of(scores) // 4
    return sorted(reached([scores], lambda node: node.users if bytes_of(node) >= least else ()))


def _has_shape(node: Node, shape: tuple[Any, ...]) -> bool:
    return len(shape_of(node)) == len(shape) and all(map(is_same, shape_of(node), shape))


def _nll_loss(
    edit: Editor, x: Any, labels: Any, weight: Any, reduction: Any, ignored: Any
) -> tuple[Node, Node]:
    is_ignored = edit(aten.eq.Scalar, labels, ignored)
    labels = edit(aten.masked_fill.Scalar, labels, is_ignored, 0)
    picked = edit(aten.gather.default, x, 1, edit(aten.unsqueeze.default, labels, 1))
    losses = edit(aten.neg.default, edit(aten.squeeze.dim, picked, 1))
    if weight:
        weights = edit(aten.gather.default, weight, 0, labels)
        losses = edit(aten.mul.Tensor, losses, weights)
    else:
        weights = edit(aten.ones_like.default, labels, dtype=x.meta["val"].dtype)
    losses, weights = (edit(aten.masked_fill.Scalar, y, is_ignored, 0) for y in (losses, weights))
    count = edit(aten.sum.default, weights)
    if reduction == NONE:
        return losses, count
    total = edit(aten.sum.default, losses)
    return (edit(aten.div.Tensor, total, count) if reduction == MEAN else total), count
