"""What accel makes of a program: its kernels, and what it leaves to torch and why."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_backend.planning.graph import Operation
from accel_backend.planning.plan import LIBRARY, Launch, Plan
from lowering.cached import cached_property


class KernelReport:
    """One launch."""

    def __init__(self, launch: Launch, plan: Plan, seconds: float | None) -> None:
        self.name = launch.name
        self.target = launch.target
        self.source = launch.source
        self.ops = launch.ops
        self.seconds = seconds
        self._launch = launch
        self._domain = plan.domain

    def inspect(self, arch: str) -> Any:
        """Compile or check the kernel for a device that need not be present."""
        from lowering.sizes import Sizes, symbol

        values = self._domain.bind(self._domain.planned_at)
        sizes = Sizes({symbol(name): value for name, value in values.items()})
        return self._launch.runtime.inspect(self._launch.program, arch, sizes)

    def __repr__(self) -> str:
        return f"<{self.target} kernel {self.name}>"


@dataclass(frozen=True)
class EagerOperator:
    op: str
    reason: str
    location: str
    seconds: float | None = None


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    location: str


@dataclass(frozen=True)
class Observations:
    """What `explain` saw of a program, beyond its plans."""

    ranges: Mapping[Operation, range] = field(default_factory=dict)  # of integer tensors
    seconds: Mapping[Launch | Operation, float] = field(default_factory=dict)
    graph_breaks: Sequence[GraphBreak] = ()
    plan_backward: Callable[[], Sequence[Plan]] = tuple


class Report:
    def __init__(self, plans: Sequence[Plan], seen: Observations | None = None) -> None:
        self._plans = plans
        self._seen = seen = seen or Observations()
        self.kernels = [
            KernelReport(launch, plan, seen.seconds.get(launch))
            for plan in plans
            for launch in plan.launches
        ]
        eager = [
            EagerOperator(operation.op, reason, operation.location, seen.seconds.get(operation))
            for plan in plans
            for operation, reason in plan.eager_operators()
        ]
        self.fallbacks = [operator for operator in eager if operator.reason != LIBRARY]
        self.library_calls = [operator for operator in eager if operator.reason == LIBRARY]
        self.graph_breaks = list(seen.graph_breaks)
        self.intermediate_bytes = sum(plan.intermediate_bytes for plan in plans)
        self._notes = sorted({note for plan in plans for note in plan.notes})

    @cached_property
    def backward(self) -> "Report | None":
        """For the gradients of the results, if they need any. It is planned when first read."""
        plans = self._seen.plan_backward()
        return Report(plans) if plans else None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write each kernel as a script that checks it against PyTorch, and `report.html`."""
        from accel_backend.tools import page, scripts

        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        files = scripts.write_scripts(folder, self._plans, self._seen.ranges)
        html = page.page([self._summary(), *self._notes], self._plans, files)
        (folder / "report.html").write_text(html, encoding="utf-8", errors="replace")

    def _summary(self) -> str:
        return (
            f"kernels: {len(self.kernels)}, library calls: {len(self.library_calls)}, "
            f"fallbacks: {len(self.fallbacks)}, intermediates: {self.intermediate_bytes:,} bytes"
        )

    def __repr__(self) -> str:
        kernels = (
            (k.name, k.target, k._launch.kind, " ".join(k.ops).replace("aten.", ""))
            for k in self.kernels
        )
        refused = (why for plan in self._plans for why in plan.refused_fusions)
        sections = [
            "\n".join([self._summary(), *self._notes]),
            _aligned(("", "share", "time", "step", "kind", "location"), list(self._times())),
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
            _table(
                ("graph break", "location"), ((b.reason, b.location) for b in self.graph_breaks)
            ),
            f"In the backward pass:\n{self.backward}" if self.backward else "",
        ]
        return "\n\n".join(filter(None, sections))

    def _times(self) -> Iterator[Sequence[str]]:
        """The slowest first. Equal steps, such as those of a model's layers, are added up."""
        steps = [((k.name, "kernel", k._launch.location), k.seconds) for k in self.kernels]
        for kind, operators in (("fallback", self.fallbacks), ("library call", self.library_calls)):
            steps += [((each.op, kind, each.location), each.seconds) for each in operators]
        times = defaultdict(list)
        for row, seconds in steps:
            if seconds is not None:
                times[row].append(seconds)
        total = sum(map(sum, times.values()))
        for row, each in sorted(times.items(), key=lambda item: -sum(item[1])):
            yield f"{len(each)} x", f"{sum(each) / total:5.1%}", f"{sum(each) * 1e3:.3f} ms", *row


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Equal rows, such as those of a model's layers, are counted instead of repeated."""
    return _aligned(("", *header), [(f"{count} x", *row) for row, count in Counter(rows).items()])


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
