"""Where the result of each stage lives, and the passes over a row that follow from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from lowering.cached import cached_property
from lowering.ir import (
    Axes,
    Axis,
    Carry,
    Kernel,
    Piece,
    Stage,
    Store,
    Value,
    ordered,
    stages_used,
    without,
)

Member = Stage | Store


@dataclass(frozen=True, eq=False)
class Phase:
    """Stages and stores that can share one pass, because none needs another's result."""

    axes: Axes  # all that the pass runs over, rows included
    members: tuple[Member, ...]
    feeds: tuple[Phase, ...]  # which make, tile by tile, the stages that the members read

    @property
    def lone_carry(self) -> Carry | None:
        """If that is all there is to it, the pass may skip the tiles that mean nothing to it."""
        first, *others = self.members
        return first if isinstance(first, Carry) and not others else None

    def upstream(self) -> Iterator[Phase]:
        """The feeds, and theirs."""
        for feed in self.feeds:
            yield from feed.upstream()
            yield feed

    def is_fed_by(self, stage: Stage) -> bool:
        return any(stage in feed.members for feed in self.upstream())


class Placement:
    """A stage is resident, or else it is made tile by tile.

    A resident stage has a phase of its own, and a program then holds all its results. Of any
    other there is only ever the tile that its reader is at, and each reader has it made anew.
    Unless `tiled` says otherwise those are the products. A stage that reads a `Piece` always is.
    """

    def __init__(self, kernel: Kernel, tiled: Iterable[Stage] | None = None) -> None:
        self.kernel = kernel
        self._pieces: dict[Value, frozenset[Axis]] = {}
        for value in kernel.values:
            inherited = (self._pieces[x] for x in value.operands if not isinstance(value, Carry))
            self._pieces[value] = frozenset(value.over if isinstance(value, Piece) else ()).union(
                *inherited
            )
        of_pieces = (stage for stage in kernel.stages if self._pieces[stage])
        self.tiled = frozenset((*(kernel.dots if tiled is None else tiled), *of_pieces))

    @property
    def resident(self) -> list[Stage]:
        return [stage for stage in self.kernel.stages if stage not in self.tiled]

    def pieces(self, value: Value) -> frozenset[Axis]:
        """The axes along which the value stands for one tile of an online fold."""
        return self._pieces.get(value, frozenset())

    def passed_over(self, phase: Phase) -> Axes:
        """The axes whose tiles a phase visits itself. Those of a feed's results are given to it."""
        first = phase.members[0]
        if isinstance(first, Stage) and first in self.tiled:
            return without(first.over, self.pieces(first))
        return without(phase.axes, self.kernel.rows)

    def passes_over(self, stage: Stage) -> int:
        """How many times a program makes each tile of a stage."""
        return sum(phase.is_fed_by(stage) for phase in self.phases)

    @cached_property
    def phases(self) -> list[Phase]:
        """Those of the resident stages and the stores, in order."""
        # Of the resident stages that it waits for, and then of the tiled ones after those.
        depths: dict[Member, tuple[int, int]] = {}
        groups: dict[tuple[tuple[int, int], Axes, Hashable], list[Member]] = defaultdict(list)
        tests = self.kernel.tile_tests
        for member in self.kernel.values:
            if not isinstance(member, Stage | Store):
                continue
            waits, steps = max(
                map(depths.__getitem__, stages_used(member.operands)), default=(0, 0)
            )
            kin: Hashable = None
            if isinstance(member, Stage) and member in self.tiled:
                depths[member] = waits, steps + 1
                kin = member.over if self.pieces(member) and member not in tests else member
            else:
                depths[member] = waits + 1, 0
            groups[depths[member], _covered(member), kin].append(member)
        phase_of: dict[Member, Phase] = {}
        for (_, axes, _), members in sorted(groups.items(), key=lambda group: group[0][0]):
            read = stages_used(operand for member in members for operand in member.operands)
            feeds = dict.fromkeys(phase_of[stage] for stage in read if stage in self.tiled)
            phase_of |= dict.fromkeys(members, Phase(axes, tuple(members), tuple(feeds)))
        return list(dict.fromkeys(p for member, p in phase_of.items() if member not in self.tiled))


def _covered(member: Member) -> Axes:
    reduced = member.over if isinstance(member, Stage) else ()
    return ordered((*reduced, *(axis for operand in member.operands for axis in operand.axes)))
