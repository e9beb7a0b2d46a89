"""Asks a target about a group, once for all the groups that compute alike."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from lowering.cached import cached_property
from lowering.ir import Kernel, Tensor
from lowering.ir.signatures import Signatures
from lowering.ir.verifier import verify
from lowering.pipeline import build_kernel
from lowering.refusal import Refusal
from lowering.schedule import Schedule
from lowering.schedule.legality import check_fusion
from lowering.sizes import Sizes
from lowering.targets.base import Program, Target


@dataclass(frozen=True)
class Verdict:
    refusal: str = ""
    prefers_library: bool = False


@dataclass(frozen=True, eq=False)
class Candidate:
    """A kernel that might be. It is built only when something asks for it."""

    outputs: Sequence[Tensor]
    is_loaded: Callable[[Tensor], bool]
    target: Target
    sizes: Sizes

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that it computes or loads, in an order that like candidates share."""
        order, seen = list(self.outputs), set(self.outputs)
        for tensor in order:  # which grows as sources are found
            for read in () if self.is_loaded(tensor) else tensor.reads:
                if read.tensor not in seen:
                    seen.add(read.tensor)
                    order.append(read.tensor)
        return order

    @cached_property
    def kernel(self) -> Kernel:
        may_group, adapt = self.target.grouped_products, self.target.adapt
        return build_kernel(self.outputs, self.is_loaded, self.sizes, may_group, adapt)

    @cached_property
    def schedules(self) -> list[Schedule]:
        return self.target.schedule(self.kernel, self.sizes)

    @cached_property
    def programs(self) -> list[Program]:
        for schedule in self.schedules:
            verify(schedule.kernel)
        return [self.target.program(schedule) for schedule in self.schedules]


class Trials:
    def __init__(self) -> None:
        self._signatures = Signatures()
        self._verdicts: dict[Hashable, Verdict] = {}
        self._models: dict[Hashable, Candidate] = {}

    def model_for(self, candidate: Candidate) -> Candidate:
        """The first candidate that computes the same and comes from the same lines."""
        signature = self._signatures.of_group(candidate.outputs, candidate.is_loaded)
        computed = (t for t in candidate.tensors if t.reads and not candidate.is_loaded(t))
        lines = tuple((t.origin.op, t.origin.location) for t in (*candidate.outputs, *computed))
        return self._models.setdefault((candidate.target, signature, lines), candidate)

    def verdict(self, candidate: Candidate, is_fusion: bool) -> Verdict:
        signature = self._signatures.of_group(candidate.outputs, candidate.is_loaded)
        key = candidate.target, is_fusion, signature
        if key not in self._verdicts:
            try:
                self._verdicts[key] = _judge(candidate, is_fusion)
            except Refusal as refusal:
                self._verdicts[key] = Verdict(str(refusal))
        return self._verdicts[key]


def _judge(candidate: Candidate, is_fusion: bool) -> Verdict:
    kernel, target, sizes = candidate.kernel, candidate.target, candidate.sizes
    if is_fusion:
        check_fusion(kernel, target.limits, sizes)
    is_product = bool(candidate.schedules and kernel.dots) and kernel.stages == kernel.dots
    return Verdict(prefers_library=is_product and target.prefers_library(kernel, sizes))
