"""Which kernels are worth having in one piece, whatever the target."""

from dataclasses import dataclass

from lowering.ir import Dot, Gather, Kernel, Stage, TopK, stages_used, volume, without
from lowering.refusal import Refusal
from lowering.schedules import phases
from lowering.sizes import Size, Sizes

DEEPEST_RECOMPUTED = 128  # past this depth, a score costs less to load than to compute again


@dataclass(frozen=True)
class FusionLimits:
    on_chip: int  # the most elements that a stage's result may have per row, its ranks aside
    enough_rows: int  # the fewest rows that keep the device busy
    small_work: int  # up to this many elements, one launch fewer beats keeping the device busy


def check_structure(kernel: Kernel) -> None:
    """Refuse what the IR does not allow."""
    dots = [stage for stage in kernel.stages if isinstance(stage, Dot)]
    if len(dots) > 1:
        raise Refusal("a kernel holds one product")
    if dots and stages_used(dots[0].operands):
        raise Refusal("the operands of a product must be ready before it starts")
    for value in kernel.values:
        if isinstance(value, Gather) and not set(value.over) <= set(value.value.axes):
            raise Refusal("it gathers from a result that is partly broadcast")


def check_fusion(kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> None:
    """Refuse a fusion that would cost more than the memory traffic that it saves."""
    dot = kernel.dot
    reducers = [stage for stage in kernel.stages if stage is not dot]
    if not reducers:
        if any(without(store.axes, kernel.rows) for store in kernel.stores):
            raise Refusal("the results have different shapes")
        return
    if dot and not any(dot in stages_used(stage.operands) for stage in reducers):
        raise Refusal("a product shares its kernel only with reductions of it")
    if dot and any(set(dot.axes) <= set(store.axes) for store in kernel.stores):
        raise Refusal("the product is written to memory anyway")
    if dot and _is_recomputed(dot, kernel, limits, sizes):
        raise Refusal("a deep product would be computed again for each pass over it")
    per_row = [_results_per_row(stage, kernel) for stage in reducers]
    if not all(sizes.at_most(count, limits.on_chip) for count in per_row):
        raise Refusal("the result of a stage would not fit on chip")
    if sizes.hint(volume(kernel.rows)) >= limits.enough_rows:
        return
    # Too few rows. A lone long reduction can be split; these cannot.
    serial = [(*s.axes, *s.over) for s, n in zip(reducers, per_row, strict=True) if n != 1]
    serial += [store.axes for store in kernel.stores]
    if any(sizes.hint(volume(axes)) > limits.small_work for axes in serial):
        raise Refusal("too few rows would be left to fill the device")


def _results_per_row(stage: Stage, kernel: Kernel) -> Size:
    ranks = [stage.rank] if isinstance(stage, TopK) and stage.rank else []
    return volume(without(stage.axes, (*kernel.rows, *ranks)))


def _is_recomputed(dot: Dot, kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> bool:
    operands = (
        [x for member in phase.members for x in member.operands] for phase in phases(kernel)
    )
    return (
        sum(dot in stages_used(each) for each in operands) > 1
        and sizes.hint(volume(dot.over)) > DEEPEST_RECOMPUTED
        and sizes.hint(_results_per_row(dot, kernel)) > limits.on_chip
    )
