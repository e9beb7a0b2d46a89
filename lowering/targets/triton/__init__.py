"""The Triton target, for NVIDIA and AMD GPUs."""

from lowering.ir import Kernel, Load, Map, Value, volume
from lowering.loops import build_loops
from lowering.passes.bit_products import with_bit_products
from lowering.refusal import Refusal
from lowering.schedule import Schedule
from lowering.sizes import Sizes
from lowering.targets.base import Target
from lowering.targets.triton.emit import emit
from lowering.targets.triton.expressions import SPELLINGS
from lowering.targets.triton.launches import schedule_kernel
from lowering.targets.triton.products import on_tensor_cores
from lowering.targets.triton.schedule import LIMITS, Gpu, TritonSchedule
from lowering.targets.triton.siblings import as_siblings

LARGE_PRODUCT = 1 << 28  # multiply-adds, beyond which a better inner loop outweighs a launch
DEEP_PRODUCT = 256  # beyond this depth, writing the result twice costs little beside computing it
DEEP_PRODUCT_ON_TENSOR_CORES = 1023


class TritonTarget(Target):
    name = "triton"
    limits = LIMITS
    grouped_products = True

    def __init__(self, gpu: Gpu, device: str = "cuda", autotune: bool = False) -> None:
        self.gpu = gpu
        self.device = device  # for the outputs of a kernel that has no inputs to follow
        self.autotune = autotune

    def check(self, value: Value) -> None:
        if isinstance(value, Map) and value.op not in SPELLINGS:
            raise Refusal(f"Triton has no {value.op}")

    def adapt(self, kernel: Kernel, sizes: Sizes) -> Kernel:
        return with_bit_products(as_siblings(kernel), sizes)

    def schedule(self, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
        return [*schedule_kernel(kernel, sizes, self.gpu, self.autotune)]

    def emit(self, schedule: Schedule, name: str) -> str:
        assert isinstance(schedule, TritonSchedule)
        return emit(schedule, build_loops(schedule), name, self.device)

    def prefers_library(self, kernel: Kernel, sizes: Sizes) -> bool:
        """A large product stays only with other work to fuse, which a deep one does not repay."""
        dot = kernel.dots[0]  # any other is its sibling
        if dot.groups or not dot.dtype.is_floating_point:
            return False  # the libraries look up no matrix, and have no product of integers
        if sizes.at_most(volume((*dot.axes, *dot.over)), LARGE_PRODUCT):
            return False
        if not any(isinstance(value, Map) for value in kernel.values):
            return True
        if not on_tensor_cores(dot, self.gpu):
            return not sizes.at_most(volume(dot.over), DEEP_PRODUCT)
        has_prologue = not all(isinstance(factor, Load) for factor in dot.factors)
        return not has_prologue and not sizes.at_most(
            volume(dot.over), DEEP_PRODUCT_ON_TENSOR_CORES
        )
