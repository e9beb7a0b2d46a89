"""The loss that picks one score from each row."""

from typing import Any

import torch

from lowering.ir import SUM
from lowering.refusal import Refusal
from lowering.rules.activations import floating
from lowering.rules.builder import Builder
from lowering.rules.indexing import checked, take, take_along
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule

NONE, MEAN = 0, 1  # torch's numbers for reductions


@rule(aten.nll_loss_forward.default)
def nll_loss(
    b: Builder, x: Operand, labels: Operand, weight: Operand | None, reduction: int, ignored: Any
) -> tuple[Operand, Operand]:
    if x.ndim != 2 or labels.dtype != torch.int64 or labels.shape != x.shape[:1]:
        raise Refusal("only a batch of rows, with an int64 label for each, is supported")
    if weight and (weight.dtype, weight.shape) != (x.dtype, x.shape[1:]):
        raise Refusal("eager takes one weight for each class")
    counts = labels.apply("ne", ignored)
    labels = checked(b, b.where(counts, labels, 0), x, 1)
    picked = floating(b.reshape(take_along(b, x, 1, b.unsqueeze(labels, 1)), labels.shape))
    weights = floating(take(b, weight, {0: labels})) if weight else b.scalar(1, picked.dtype)
    losses = b.where(counts, -picked * weights if weight else -picked, 0)
    if reduction == NONE:
        return losses, b.scalar(0, x.dtype)
    total, count = (b.reduce(SUM, each, [0]) for each in (losses, b.where(counts, weights, 0)))
    return (total / count if reduction == MEAN else total), count
