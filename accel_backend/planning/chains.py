"""Finds the products whose operand comes from a softmax, and where such a chain may start."""

from collections.abc import Mapping
from dataclasses import dataclass

from accel_backend.planning.units import Units
from lowering.ir import MAX, Dot, Fold, Reduce, Tensor, volume
from lowering.ir.folds import Softmax

MOST_LOOKED_AT = 16  # units, so that a long residual stream is not followed to its start


@dataclass(frozen=True)
class Chain:
    starts: list[Tensor]  # to try in turn: the product that makes the scores, then their peak
    product: Tensor
    beside: list[Tensor]  # other reductions of the scores or the weights, such as their total


def chain_to(product: Tensor, units: Units, readers: Mapping[Tensor, list[Tensor]]) -> Chain | None:
    """Only a guess, which saves building kernels: `weigh_in_one_pass` has the last word."""
    if not isinstance(dot := product.stage, Dot):
        return None

    def reduces_keys(unit: Tensor) -> bool:
        return isinstance(unit.stage, Fold | Reduce) and volume(unit.stage.over) == volume(dot.over)

    before = _upstream(product, units)
    if not (peaks := [unit for unit in before if reduces_keys(unit) and _finds_peak(unit)]):
        return None
    scores = [unit for unit in _upstream(peaks[-1], units) if isinstance(unit.stage, Dot)]
    wide = (unit for unit in before if unit.numel == volume((*peaks[-1].axes, *dot.over)))
    beside = [x for unit in wide for x in readers[unit] if reduces_keys(x) and x not in before]
    return Chain([*scores[:1], peaks[-1]], product, beside)


def _upstream(unit: Tensor, units: Units) -> list[Tensor]:
    """The nearest first, through elementwise units and peaks, as far as any other stage."""
    found = [unit]
    for each in found:  # which grows
        if each is unit or not each.stage or _finds_peak(each):
            found += [x for x in units.sources[each] if x in units and x not in found]
            if len(found) > MOST_LOOKED_AT:
                break
    return found[1:]


def _finds_peak(unit: Tensor) -> bool:
    match unit.stage:
        case Fold(folder=Softmax()):
            return True
        case Reduce(reducer=reducer):
            return reducer is MAX
    return False
