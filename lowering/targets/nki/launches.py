"""A launch, whose steps hand their results on through HBM, with the cores waiting in between.

That spares a split, or the work around a routine, the cost of further launches.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from lowering.cached import cached_property
from lowering.ir import Buffer
from lowering.schedule import Schedule
from lowering.sizes import Sizes
from lowering.targets.nki.regular import extent
from lowering.targets.nki.schedule import NkiSchedule


@dataclass(frozen=True, eq=False, kw_only=True)
class Launch(Schedule):
    steps: tuple[NkiSchedule, ...]

    @property
    def kind(self) -> str:
        return "resident" if [step.kind for step in self.steps] == ["resident"] else "streamed"

    @cached_property
    def inside(self) -> Mapping[Buffer, Buffer]:
        return {buffer: own for step in self.steps for buffer, own in step.inside.items()}

    @cached_property
    def names(self) -> Mapping[Buffer, str]:
        if len(self.steps) == 1:  # its body is the launch's own
            return self.steps[0].kernel.buffer_names
        between = {buffer: f"between{i}" for i, buffer in enumerate(self.between)}
        return self.kernel.buffer_names | between

    @cached_property
    def between(self) -> list[Buffer]:
        """What only the steps read and write."""
        return [buffer for buffer in self.inside if buffer not in self.kernel.buffer_names]

    def handed_on(self, step: NkiSchedule) -> list[Buffer]:
        later = self.steps[self.steps.index(step) + 1 :]
        return [x for x in step.kernel.outputs if any(x in each.kernel.inputs for each in later)]

    def scratch_bytes(self, sizes: Sizes) -> int:
        between = (self.inside[buffer] for buffer in self.between)
        own = sum(extent(buffer) * buffer.dtype.itemsize for buffer in between)
        return own + sum(step.scratch_bytes(sizes) for step in self.steps)
