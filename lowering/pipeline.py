"""The passes in order, from a group of tensors to a kernel that a target can schedule."""

from collections.abc import Callable, Sequence

from lowering.ir import Kernel, Tensor
from lowering.passes.bit_counts import find_bit_counts
from lowering.passes.broadcast import insert_broadcasts
from lowering.passes.inline import inline
from lowering.passes.picking import pick_in_passing
from lowering.passes.products import settle_products
from lowering.passes.tidy_axes import coalesce, name_axes
from lowering.passes.weighing import weigh_in_one_pass
from lowering.schedule.legality import check_structure
from lowering.sizes import Sizes


def build_kernel(
    outputs: Sequence[Tensor],
    is_loaded: Callable[[Tensor], bool],
    sizes: Sizes,
    may_group: bool = False,
    adapt: Callable[[Kernel, Sizes], Kernel] = lambda kernel, _: kernel,
) -> Kernel:
    kernel = pick_in_passing(weigh_in_one_pass(inline(outputs, is_loaded, sizes), sizes), sizes)
    kernel = settle_products(kernel, sizes, may_group)
    kernel = adapt(find_bit_counts(kernel), sizes)
    check_structure(kernel)
    return insert_broadcasts(name_axes(coalesce(kernel), sizes))
