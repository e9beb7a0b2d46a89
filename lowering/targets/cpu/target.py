"""The CPU target: it accepts every value of the IR, and prints a kernel as one C file."""

from pathlib import Path

import torch

from lowering.ir import Buffer, Dot, Kernel, Value, volume
from lowering.ir.dtypes import Number
from lowering.loops import build_loops
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Schedule
from lowering.sizes import Sizes, is_static, product
from lowering.targets.base import Target, provenance
from lowering.targets.cpu.expressions import splat
from lowering.targets.cpu.machine import Extension, Machine
from lowering.targets.cpu.printer import Printer
from lowering.targets.cpu.product.codes import settle_codes
from lowering.targets.cpu.product.factors import settle_factors
from lowering.targets.cpu.product.packing import can_pack
from lowering.targets.cpu.product.plan import unit_axes
from lowering.targets.cpu.schedule import CpuSchedule, fusion_limits, schedule_kernel
from lowering.targets.cpu.text import c_size, element_name
from lowering.templates import environment

HEADERS = Path(__file__).with_name("include")
HUGE_PAGE = 2 << 20  # bytes, as in `launch.h`
LARGE_PRODUCT = 128  # along every side


class CpuTarget(Target):
    name = "cpu"
    sorts_masked_rows_quickly = True
    grouped_products = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.limits = fusion_limits(machine)

    def check(self, value: Value) -> None:
        pass

    def adapt(self, kernel: Kernel, sizes: Sizes) -> Kernel:
        return settle_factors(settle_codes(kernel, sizes))

    def schedule(self, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
        return list(schedule_kernel(kernel, self.machine, sizes))

    def prefers_library(self, kernel: Kernel, sizes: Sizes) -> bool:
        dot = kernel.dots[0]  # any other is its sibling
        sides = (dot.left_axes, dot.right_axes, dot.over)
        is_large = all(sizes.hint(volume(axes)) >= LARGE_PRODUCT for axes in sides)
        is_usual = type(dot) is Dot and not dot.groups
        if not is_usual or any(can_pack(factor, dot) for factor in dot.factors):
            return False
        # Ours are then as fast, and join runs of kernels, unless they must copy both factors.
        is_tuned = dot.left.dtype == torch.float32 and self.machine.vector_bytes >= 32
        if is_tuned and any(unit_axes(unbroadcast(x)) & set(dot.over) for x in dot.factors):
            return False
        return is_large and dot.left.dtype in self.machine.library_types

    def emit(self, schedule: Schedule, name: str) -> str:
        assert isinstance(schedule, CpuSchedule)
        kernel, loops = schedule.kernel, build_loops(schedule)
        printer = Printer(schedule, loops)
        tasks = printer.locate_task(loops)
        printer.visit(loops.body)
        buffers = [
            "const " * (buffer not in kernel.outputs)
            + f"{element_name(buffer.dtype)} *restrict {label}"
            for buffer, label in kernel.buffer_names.items()
        ]
        return (
            environment(__package__)
            .get_template("kernel.c.j2")
            .render(
                name=name,
                provenance=provenance(kernel),
                lanes=schedule.costs.lanes,
                has_vpopcnt=Extension.VPOPCNT in self.machine.extensions,
                includes=printer.headers,
                axes=", ".join(f"{axis.name} < {c_size(axis.size)}" for axis in kernel.axes),
                parameters=[*buffers, *(f"i64 {symbol}" for symbol in kernel.symbols)],
                arguments=[*kernel.buffer_names.values(), *map(str, kernel.symbols)],
                has_scatters=bool(kernel.scatters),
                results=_large_results(kernel),
                fills=[_fill(kernel, *each) for each in kernel.fills.items()],
                arrays=printer.arrays,
                types=printer.types,
                keys=printer.keys,
                starts_threads=bool(kernel.fills) or "sort.h" in dict(printer.headers),
                body=printer.code.lines,
                tasks=c_size(tasks),
                work=c_size(sum(schedule.work.values())),
            )
        )


def _large_results(kernel: Kernel) -> dict[str, str]:
    sizes = {x: product(x.shape) * x.dtype.itemsize for x in kernel.allocated}
    large = {x: size for x, size in sizes.items() if not is_static(size) or size >= HUGE_PAGE}
    return {kernel.buffer_names[x]: c_size(size) for x, size in large.items()}


def _fill(kernel: Kernel, buffer: Buffer, number: Number) -> str:
    where = element_name(buffer.dtype), kernel.buffer_names[buffer], c_size(product(buffer.shape))
    return ", ".join((*where, splat(number, buffer.dtype)))
