"""The passes in order, from a group of tensors to a kernel that a target can schedule."""

from collections.abc import Callable, Sequence

from lowering.ir import Kernel, Tensor
from lowering.passes.broadcast import insert_broadcasts
from lowering.passes.inline import inline
from lowering.passes.products import settle_products
from lowering.passes.tidy_axes import coalesce, name_axes
from lowering.schedule.legality import check_structure
from lowering.sizes import Sizes


def build_kernel(
    outputs: Sequence[Tensor],
    is_loaded: Callable[[Tensor], bool],
    sizes: Sizes,
    may_group: bool = False,
) -> Kernel:
    kernel = settle_products(inline(outputs, is_loaded, sizes), sizes, may_group)
    check_structure(kernel)
    return insert_broadcasts(name_axes(coalesce(kernel), sizes))
