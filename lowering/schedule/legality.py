"""Which kernels are worth having in one piece, whatever the target."""

from dataclasses import dataclass

from lowering.ir import (
    Carry,
    Dot,
    Fold,
    Gather,
    Kernel,
    Load,
    Piece,
    Reduce,
    Scan,
    Scatter,
    Stage,
    TopK,
    Value,
    stages_used,
    volume,
    walk,
    without,
)
from lowering.ir.folds import Folder, Softmax
from lowering.passes.folds import lower_folds
from lowering.refusal import Refusal
from lowering.schedule import Placement
from lowering.sizes import Size, Sizes

DEEPEST_RECOMPUTED = 128  # past this depth, a score costs less to load than to compute again


@dataclass(frozen=True)
class FusionLimits:
    on_chip: int  # the most elements that a stage's result may have per row, its ranks aside
    enough_rows: int  # the fewest rows that keep the device busy
    small_work: int  # up to this many elements, one launch fewer beats keeping the device busy
    longest_row: int = 1 << 14  # that several passes find at hand
    chains_products: bool = False  # whether a fold may weigh values, and so hold a second product
    pairs_products: bool = False  # whether elementwise work may read two products of one shape
    rounds_stored_products: bool = False  # whether one that is written to memory is rounded first
    tiles_reductions: bool = False  # whether it places stages by `place_stages`
    tests_tiles: bool = False  # whether a loop can skip a tile because of what its data says
    scatters_as_rows: bool = False  # whether it tiles the axes along which writes meet as rows


def with_folds_lowered(kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> Kernel:
    """A fold goes online where a second pass would fetch its row again, or multiply again."""
    placement = Placement(kernel)

    def is_online(fold: Fold) -> bool:
        products = [dot for dot in kernel.dots if dot in stages_used(fold.operands)]
        if any(placement.passes_over(dot) > 1 for dot in products):
            return False
        return sizes.hint(volume(fold.over)) > (limits.on_chip if products else limits.longest_row)

    return lower_folds(kernel, is_online, limits.tests_tiles)


def place_stages(kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> Placement:
    """Besides the products, two kinds of reduction are made tile by tile.

    One gives an online fold its scores, as for a lone query. The other leaves a long row of a
    product, as an indexer's sum over its heads does for the topk over its keys.
    """
    if not limits.tiles_reductions:
        return Placement(kernel)
    for carry in (x for x in kernel.stages if isinstance(x, Carry)):
        pieces = (x for x in walk(carry.updated) if isinstance(x, Piece) and _weighs(x.folder))
        scores = [x for x in stages_used(pieces) if set(carry.over) <= set(x.axes)]
        if scores:
            return Placement(kernel, (*kernel.dots, *scores))
    long = [
        stage
        for stage in kernel.stages
        if isinstance(stage, Reduce)
        and any(isinstance(each, Dot) for each in stages_used(stage.operands))
        and not sizes.at_most(_results_per_row(stage, kernel), limits.on_chip)
    ]
    placement = Placement(kernel, (*kernel.dots, *long))
    is_streamed = (_is_streamed(stage, placement) for stage in long)
    return placement if all(is_streamed) else Placement(kernel)


def _weighs(folder: Folder) -> bool:
    return isinstance(folder, Softmax) and folder.weighed > 0


def _is_streamed(stage: Stage, placement: Placement) -> bool:
    """Whether one pass reduces all of it, and nothing else reads it or its product."""
    kernel = placement.kernel
    phases = [phase for phase in placement.phases if phase.feeds]
    row = set(without(stage.axes, kernel.rows))
    is_gathered = any(isinstance(x, Gather) and x.value in placement.tiled for x in kernel.values)
    return (
        len(phases) == 1
        and not is_gathered
        and all(isinstance(x, TopK | Reduce) and set(x.over) == row for x in phases[0].members)
    )


def check_structure(kernel: Kernel) -> None:
    """Refuse what no target can tile yet."""
    if len(kernel.dots) > 1 and not _are_siblings(kernel):
        raise Refusal("products share a kernel only through a softmax, or side by side")
    for dot in kernel.dots:
        if stages_used(dot.operands):
            raise Refusal("the operands of a product must be ready before it starts")
        if dot.groups and kernel.stages != kernel.dots:
            raise Refusal("a grouped product shares its kernel only with elementwise work")
    if len(kernel.stores) > 1 and not all(each.is_plain for each in kernel.scatters):
        raise Refusal("a scatter is the only result of its kernel")
    for scatter in (each for each in kernel.scatters if each.start is None):
        if any(_races(value, scatter, kernel) for value in kernel.values):
            raise Refusal("it would read memory that it also writes")
    for value in kernel.values:
        if isinstance(value, Gather) and not set(value.over) <= set(value.value.axes):
            raise Refusal("it gathers from a result that is partly broadcast")
    for scan in kernel.scans:
        if not set(scan.axes) <= {*kernel.rows, *scan.over}:
            raise Refusal("the rows of a scan would not stay independent")
        if any(set(scan.over) & {*dot.axes, *dot.over} for dot in kernel.dots):
            raise Refusal("a scan cannot run along a side of a product")


def _are_siblings(kernel: Kernel) -> bool:
    """Whether it is elementwise work on two products of one shape, as gate and up are."""
    shapes = {(dot.axes, dot.over, type(dot), dot.groups) for dot in kernel.dots}
    return len(kernel.stages) == 2 and len(shapes) == 1 and kernel.dots[0].axes == kernel.rows


def _races(load: Value, scatter: Scatter, kernel: Kernel) -> bool:
    """Only elementwise work may read what it overwrites, and each element only its own."""
    if not isinstance(load, Load):
        return False
    if load.buffer is not scatter.buffer:
        return load.buffer.storage is not None and load.buffer.storage is scatter.buffer.storage
    is_elementwise = not kernel.stages and all(x.axes == load.axes for x in kernel.stores)
    return not (scatter.is_plain and load.index == scatter.index and is_elementwise)


def check_fusion(kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> None:
    """Refuse a fusion that would cost more than the memory traffic that it saves."""
    for fold in (weighings := kernel.weighings):
        _check_weighing(fold, kernel, limits)
    if len(kernel.dots) > 1 and not limits.pairs_products:
        raise Refusal("the target holds one product in a kernel")
    kernel = with_folds_lowered(kernel, limits, sizes)
    placement = place_stages(kernel, limits, sizes)
    reducers = placement.resident
    meeting = [axis for each in kernel.scatters for axis in each.over if limits.scatters_as_rows]
    if any(dot.groups and without(dot.axes, (*kernel.rows, *meeting)) for dot in kernel.dots):
        raise Refusal("the rows of a grouped product would not stay independent")
    for scan in kernel.scans:
        _check_scan(scan, kernel, limits, sizes)
    if not reducers:
        free = (*kernel.rows, *(axis for scan in kernel.scans for axis in scan.over))
        if kernel.stores[1:] and any(without(store.axes, free) for store in kernel.stores):
            raise Refusal("the results have different shapes")
        return
    for dot in (each for each in kernel.dots if not placement.pieces(each)):
        if not any(dot in stages_used(stage.operands) for stage in kernel.stages):
            raise Refusal("a product shares its kernel only with reductions of it")
        if any(set(dot.axes) <= set(store.axes) for store in kernel.stores):
            raise Refusal("the product is written to memory anyway")
        if _is_recomputed(dot, placement, limits, sizes):
            raise Refusal("a deep product would be computed again for each pass over it")
    per_row = [_results_per_row(stage, kernel) for stage in reducers]
    if not all(sizes.at_most(count, limits.on_chip) for count in per_row):
        raise Refusal("the result of a stage would not fit on chip")
    if weighings or sizes.hint(volume(kernel.rows)) >= limits.enough_rows:
        return
    # Too few rows. A lone long reduction can be split; these cannot.
    serial = [(*s.axes, *s.over) for s, n in zip(reducers, per_row, strict=True) if n != 1]
    serial += [store.axes for store in kernel.stores]
    if any(sizes.hint(volume(axes)) > limits.small_work for axes in serial):
        raise Refusal("too few rows would be left to fill the device")


def _check_scan(scan: Scan, kernel: Kernel, limits: FusionLimits, sizes: Sizes) -> None:
    is_gathered = any(isinstance(x, Gather) and x.value is scan for x in kernel.values)
    if is_gathered and not sizes.at_most(volume(scan.over), limits.on_chip):
        raise Refusal("the result of a scan would not fit on chip")
    readers = (value.axes for value in kernel.values if set(scan.over) <= set(value.axes))
    work = max(sizes.hint(volume(axes)) for axes in readers)
    if work > max(limits.small_work, 2 * sizes.hint(volume(scan.axes))):
        raise Refusal("a much larger tensor would have to follow the order of a scan")


def _check_weighing(fold: Fold, kernel: Kernel, limits: FusionLimits) -> None:
    if not limits.chains_products:
        raise Refusal("the target holds one product in a kernel")
    if stages_used(fold.others):
        raise Refusal("the values that a softmax weighs must be ready before it starts")
    if any(stage is not fold and stage not in stages_used([fold.value]) for stage in kernel.stages):
        raise Refusal("a softmax that weighs values shares its kernel only with its scores")
    for stage in (each for each in stages_used([fold.value]) if not isinstance(each, Dot)):
        is_scores = isinstance(stage, Reduce) and stage.axes == fold.value.axes
        if not (limits.tiles_reductions and is_scores) or kernel.dots:
            raise Refusal("scores that are not a product are better off in a kernel of their own")
    if any(set(fold.over) & set(store.axes) for store in kernel.stores):
        raise Refusal("the weights are written to memory anyway")
    if any(isinstance(value, Gather) for value in kernel.values):
        raise Refusal("the weighted sums are read in another order than they are made")


def _results_per_row(stage: Stage, kernel: Kernel) -> Size:
    ranks = [stage.rank] if isinstance(stage, TopK) and stage.rank else []
    return volume(without(stage.axes, (*kernel.rows, *ranks)))


def _is_recomputed(dot: Dot, placement: Placement, limits: FusionLimits, sizes: Sizes) -> bool:
    return (
        placement.passes_over(dot) > 1
        and sizes.hint(volume(dot.over)) > DEEPEST_RECOMPUTED
        and sizes.hint(_results_per_row(dot, placement.kernel)) > limits.on_chip
    )
