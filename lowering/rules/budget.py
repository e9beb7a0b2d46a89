"""When a rule may compare all pairs, where eager's work is linear, to keep a fusion whole."""

from lowering.ir import TopK, volume
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.sizes import Size

FREE_PAIRS = 1 << 15  # about the cost of leaving a kernel for eager and starting another
PAIRS_PER_ELEMENT = 2  # comparisons fill vectors, and eager takes its elements one by one
PAIRS_PER_SCORE = 8  # eager's topk spends several times as long on each


def affords(b: Builder, pairs: Size, elements: Size, source: Operand | None) -> bool:
    """Whether so many pairs are cheap beside eager's `elements`, and any topk behind `source`."""
    scores = _ranked(source) if source else 0
    budget = FREE_PAIRS + PAIRS_PER_ELEMENT * elements + PAIRS_PER_SCORE * scores
    return b.sizes.at_most(pairs, budget)


def _ranked(x: Operand, most_steps: int = 32) -> Size:
    """The number of scores that a topk read to make `x`, a few steps back; otherwise 0."""
    tensors = [x.tensor]
    for tensor in tensors:
        if isinstance(topk := tensor.stage, TopK):
            return volume(topk.value.axes)
        if len(tensors) < most_steps:
            tensors += {read.tensor: None for read in tensor.reads if read.tensor not in tensors}
    return 0
