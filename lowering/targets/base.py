"""What a target is, and what it makes."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from lowering.ir import Kernel, Value
from lowering.schedule import Schedule
from lowering.schedule.legality import FusionLimits
from lowering.sizes import Sizes


@dataclass(frozen=True, eq=False)
class Program:
    """The source of one launch. It takes `kernel.inputs` and `kernel.symbols`, in that order."""

    name: str
    source: str
    schedule: Schedule

    @property
    def kernel(self) -> Kernel:
        return self.schedule.kernel


class Target(ABC):
    name: str
    limits: FusionLimits
    static_shapes = False  # whether each new size needs kernels of its own
    sorts_masked_rows_quickly = False  # whether values that tie for last cost its sort little
    compensates_scans = False  # whether a running sum of float32 carries its rounding error along
    elements_per_packed_mark = 0  # below which a mask of bytes costs less than one of bits
    grouped_products = False  # whether it is quick at a product whose rows each pick a matrix

    @abstractmethod
    def check(self, value: Value) -> None:
        """Raise `Refusal` if a value that a rule made has an operator or a type that is lacking."""

    @abstractmethod
    def schedule(self, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
        """The launches that do the kernel's work, or `Refusal`. Asked for every fusion tried."""

    @abstractmethod
    def emit(self, schedule: Schedule, name: str) -> str:
        """The source for one of this target's schedules. It never refuses."""

    def adapt(self, kernel: Kernel, sizes: Sizes) -> Kernel:
        """The same work in forms of the target's own, before a fusion is judged."""
        return kernel

    def prefers_library(self, kernel: Kernel, sizes: Sizes) -> bool:
        """Whether torch's own product is faster, for a kernel whose only stage is a `Dot`."""
        return False

    def program(self, schedule: Schedule) -> Program:
        name = kernel_name(schedule)
        return Program(name, self.emit(schedule, name), schedule)


def kernel_name(schedule: Schedule, most_ops: int = 4) -> str:
    ops = [re.sub(r"\W", "_", op.split(".")[1], flags=re.ASCII) for op in schedule.kernel.ops]
    ops = list(dict.fromkeys(op.strip("_") for op in ops))
    telling = [op for op in ops if re.search("mm|conv|topk|sort|max|min|sum|mean|norm", op)]
    kept = sorted((telling + [op for op in ops if op not in telling])[:most_ops], key=ops.index)
    return "_".join(["fused", *kept, *(["partial"] if schedule.kind == "split" else [])])


def provenance(kernel: Kernel) -> list[str]:
    """Lines for a comment: each line of the user's program, and the operators that it became.

    They hold only printable ASCII and no backslash, `*/` or `??`, so they cannot leave a comment.
    """
    by_line: dict[tuple[str, str], list[str]] = {}
    for origin in kernel.origins:
        if not origin.is_view:
            by_line.setdefault((origin.location, origin.code), []).append(origin.op)
    lines = []
    for (location, code), ops in by_line.items():
        if location:
            lines.append(f"{os.path.basename(location)}: {code}"[:96])
        lines.append(f"  {', '.join(dict.fromkeys(ops))}")
    return [re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=\?)\?", " ", line).rstrip() for line in lines]
