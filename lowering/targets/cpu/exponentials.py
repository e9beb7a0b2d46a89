"""The exponentials of a softmax are at most 1, which makes them cheaper than others."""

import torch

from lowering.ir import MAX, Map, Piece, Reduce, Value
from lowering.ir.folds import Softmax
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Placement


def cheaper_exponentials(placement: Placement) -> dict[Value, str]:
    """Each with its function in `functions.h`. An online softmax's sum to at least 1."""
    values = placement.kernel.values
    weighs = all(isinstance(x.folder, Softmax) for x in values if isinstance(x, Piece))
    found: dict[Value, str] = {}
    for value in values:
        if isinstance(value, Map) and value.op == "exp" and value.dtype == torch.float32:
            if weighs and placement.pieces(value):
                found[value] = "weight_f32"
            elif _is_less_its_peak(value.args[0]):
                found[value] = "exp_of_negative"
    return found


def _is_less_its_peak(difference: Value) -> bool:
    if not (isinstance(difference, Map) and difference.op == "sub"):
        return False
    x, peak = map(unbroadcast, difference.args)
    if isinstance(peak, Map) and peak.op == "maximum":
        peak = unbroadcast(peak.args[0])
    return isinstance(peak, Reduce) and peak.reducer is MAX and peak.value is x
