"""What accel makes of a program: its kernels, and what it leaves to torch and why."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Node

from accel_backend.errors import UnsupportedError
from accel_backend.planning.plan import LIBRARY, Launch, Plan
from accel_backend.planning.translate import EMPTY
from accel_backend.torch_compat import op_name, user_line

_PROMISED = {
    f"aten.{name}"
    for name in (
        *("topk", "max", "min", "amax", "amin", "argmax", "argmin", "where", "masked_fill"),
        *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"),
    )
}


class KernelReport:
    """One launch."""

    def __init__(self, launch: Launch, plan: Plan) -> None:
        self.name = launch.program.name
        self.target = launch.runtime.target.name
        self.source = launch.program.source
        self.ops = list(launch.program.kernel.ops)
        self._launch = launch
        self._sizes = plan.symbols.sizes

    def inspect(self, arch: str) -> Any:
        """Compile or check the kernel for a device that need not be present."""
        return self._launch.runtime.inspect(self._launch.program, arch, self._sizes)

    def __repr__(self) -> str:
        return f"<{self.target} kernel {self.name}>"


@dataclass(frozen=True)
class EagerOperator:
    op: str
    reason: str
    location: str


class Report:
    def __init__(self, plans: Sequence[Plan], ranges: Mapping[Node, range] | None = None) -> None:
        self._plans = plans
        self._ranges = ranges or {}
        self.kernels = [KernelReport(launch, plan) for plan in plans for launch in plan.launches]
        eager = [operator for plan in plans for operator in _eager_operators(plan)]
        self.fallbacks = [operator for operator in eager if operator.reason != LIBRARY]
        self.library_calls = [operator for operator in eager if operator.reason == LIBRARY]
        self.intermediate_bytes = sum(plan.intermediate_bytes() for plan in plans)
        self._notes = sorted({kernel._launch.runtime.note for kernel in self.kernels} - {""})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write each kernel as a script that checks it against PyTorch, and `report.html`."""
        from accel_backend.tools import page, reference, scripts

        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        files = scripts.file_names([kernel._launch for kernel in self.kernels])
        for plan in self._plans:
            boundaries = reference.Boundaries(plan)
            for each in plan.launches:
                check = boundaries.covering(each)
                source = scripts.script(each, check, plan.symbols.sizes, files, self._ranges)
                (folder / files[each]).write_text(source, encoding="utf-8")
        html = page.page([self._summary(), *self._notes], self._plans, files)
        (folder / "report.html").write_text(html, encoding="utf-8", errors="replace")

    def _summary(self) -> str:
        return (
            f"kernels: {len(self.kernels)}, library calls: {len(self.library_calls)}, "
            f"fallbacks: {len(self.fallbacks)}, intermediates: {self.intermediate_bytes:,} bytes"
        )

    def __repr__(self) -> str:
        launches = [kernel._launch for kernel in self.kernels]
        kernels = (
            (k.name, k.target, launch.program.schedule.kind, " ".join(k.ops).replace("aten.", ""))
            for k, launch in zip(self.kernels, launches, strict=True)
        )
        refused = (why for plan in self._plans for why in plan.refused_fusions)
        sections = [
            "\n".join([self._summary(), *self._notes]),
            _table(("kernel", "target", "schedule", "operators"), kernels),
            _table(("library call", "location"), ((c.op, c.location) for c in self.library_calls)),
            _table(
                ("fallback", "reason", "location"),
                ((each.op, each.reason, each.location) for each in self.fallbacks),
            ),
            _table(
                ("not fused", "reason"),
                ((f"{why.producer.op} -> {why.consumer.op}", why.reason) for why in refused),
            ),
        ]
        return "\n\n".join(filter(None, sections))


def described(launch: Launch) -> str:
    """The kernel's name, and the lines of the user's program that it comes from."""
    by_file = defaultdict(set)
    for origin in launch.program.kernel.origins:
        if origin.location and not origin.is_view:
            file, _, line = origin.location.rpartition(":")
            by_file[file].add(line)
    lines = "; ".join(f"{file}:{', '.join(sorted(by_file[file], key=int))}" for file in by_file)
    name = f"the {launch.runtime.target.name} kernel {launch.program.name}"
    return f"{name} (from {lines})" if lines else name


def check_strict(plan: Plan) -> None:
    for operator in _eager_operators(plan):
        if operator.op in _PROMISED and operator.reason not in (LIBRARY, EMPTY):
            where = f" at {operator.location}" if operator.location else ""
            raise UnsupportedError(f"{operator.op}{where} would run in eager: {operator.reason}")


def _eager_operators(plan: Plan) -> list[EagerOperator]:
    return [EagerOperator(op_name(n), why, user_line(n)[0]) for n, why in plan.eager_operators()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Equal rows, such as those of a model's layers, are counted instead of repeated."""
    counted = [(f"{count} x", *row) for row, count in Counter(rows).items()]
    if not counted:
        return ""
    lines = [("", *header), *counted]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
