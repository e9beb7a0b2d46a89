"""Prints the loop IR as the body of an NKI kernel."""

from typing import Any

from lowering.ir import Buffer, Dot, Stage
from lowering.loops import (
    Advance,
    Fetch,
    Finish,
    Loop,
    LoopKernel,
    Note,
    Put,
    Recall,
    RunLoop,
    Seed,
    Start,
    Update,
    Write,
    statements,
)
from lowering.schedule import Array, Vector
from lowering.sizes import Size, as_python, is_static, symbol, symbols_in
from lowering.targets.nki import scans, scatters, transfers
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.products import ProductPrinter
from lowering.targets.nki.schedule import FactorTiles, NkiSchedule, Rolled
from lowering.targets.nki.stages import row_summed, start_stage
from lowering.targets.nki.text import call


class Printer(ProductPrinter):
    def __init__(self, schedule: NkiSchedule, loops: LoopKernel, tf32: bool) -> None:
        names = schedule.kernel.buffer_names
        code = Code(schedule.layout, {schedule.inside[x]: name for x, name in names.items()})
        updates = [each for each in statements(loops.body) if isinstance(each, Update)]
        super().__init__(code, row_summed(updates, code), tf32)
        self._row_loops = schedule.program
        self._seeds: dict[Seed, Tile] = {}
        self._stages: dict[Stage, Any] = {}
        self._loops = loops

    def lines(self) -> list[str]:
        for scatter in self._loops.kernel.scatters:
            scatters.prepare(self.code, scatter)
        self.visit(self._loops.body)
        for scatter in self._loops.kernel.scatters:
            scatters.finish(self.code, scatter)
        return self.code.lines

    def note(self, note: Note) -> None:
        self.code(f"# {note.text}")

    def loop(self, loop: Loop) -> None:
        """The cores share out the outermost loop over rows."""
        constraint = loop.level.constraint
        shares = constraint in self._row_loops and not self.code.frame.is_shared_out
        shares &= self.code.frame.layout.may_share(constraint.axis)
        (self._roll if isinstance(constraint, Rolled) else self._unroll)(loop, shares)

    def _unroll(self, loop: Loop, shares: bool) -> None:
        code, constraint, counter = self.code, loop.level.constraint, loop.level.counter
        step, span = constraint.size, code.settle(loop.level.span)
        if is_static(span) and span <= step:
            return self._body(loop, span, start=0)
        # The cores must run the same rolled loops, so both take the last of an odd number of tiles.
        repeats_last = shares and -(-span // step) % 2 == 1 and _has_rolled_loop(loop)
        if repeats_last and not code.frame.layout.is_repeatable:
            shares = repeats_last = False
        first, stride = (symbol("core") * step, symbol("cores") * step) if shares else (0, step)
        turn, start = (f"{counter}_turn", 0) if repeats_last else (counter, first)
        start, stop = self._known(loop.start, 0) + start, self._known(loop.stop, span)
        bounds = ", ".join(map(as_python, (start, stop, stride)))
        with code.indented(f"for {turn} in range({bounds}):"):
            if repeats_last:
                code(f"{counter} = min({turn} + {as_python(first)}, {(span - 1) // step * step})")
            count = step if is_static(span) and span % step == 0 else code.settle(loop.level.valid)
            if not is_static(count):
                noun = "rows" if isinstance(constraint, Vector) else "size"
                code(f"{constraint.axis.name}_{noun} = {as_python(count)}")
                count = symbol(f"{constraint.axis.name}_{noun}")
            self._body(loop, count, is_shared_out=shares or code.frame.is_shared_out)

    def _known(self, bound: Size, otherwise: Size) -> Size:
        """Tiles that a mask rules out are skipped only if that is known at compile time."""
        bound, rolled = self.code.settle(bound), {x.counter for x in self.code.frame.rolled}
        return otherwise if rolled & symbols_in([bound]) else bound

    def _roll(self, loop: Loop, shares: bool) -> None:
        """The index of a rolled loop allows no arithmetic, so a tile keeps count instead.

        Cores whose trip counts differ may deadlock. Of an odd number, both take the middle trip.
        """
        code, step, counter = self.code, loop.level.constraint.size, loop.level.counter
        trips, rest = divmod(loop.level.span, step)
        first, count = "0", str(trips)
        shares &= trips % 2 == 0 or code.frame.layout.is_repeatable
        if shares:
            first, count = f"{trips // 2 * step} * core", f"({trips} + cores - 1) // cores"
        function, rolled = code.name(f"{counter}_body"), (*code.frame.rolled, loop.level)
        code(f"{counter} = {call('new_counter', first)}")
        with code.indented(f"def {function}(_):"):
            self._body(loop, step, rolled=rolled, is_shared_out=shares or code.frame.is_shared_out)
            code(call("advance", str(counter), str(step)))
        code(call("nl.fori_loop", "0", count, function))
        if rest:
            self._body(loop, rest, start=trips * step)

    def _body(self, loop: Loop, count: Size, start: int | None = None, **changes: Any) -> None:
        """For a piece of `count` positions. With a `start`, the counter stands still there."""
        frame, level = self.code.frame, loop.level
        known = {**frame.known, level.valid: count}
        if start is not None:
            known[level.counter] = start
        is_across = level.constraint.axis is frame.layout.partition
        partitions = count if is_across else frame.partitions
        known = {size: meaning for size, meaning in known.items() if not is_static(size)}
        with self.code.framed(known=known, partitions=partitions, **changes):
            self.visit(loop.body)

    def fetch(self, fetch: Fetch) -> None:
        code, memory, result = self.code, fetch.window.place.memory, fetch.result
        if isinstance(memory, Buffer):
            self.tiles[result] = transfers.load(code, fetch, self.tiles)
        else:
            self.tiles[result] = self.array_tile(fetch.window, result)

    def write(self, write: Write) -> None:
        code, memory, tile = self.code, write.window.place.memory, self.tiles[write.source]
        if isinstance(memory, FactorTiles):
            return self.write_factor(memory, write.source)
        if isinstance(memory, Array):
            self.arrays[memory] = code.view(tile)
            return
        shape = code.shape(write.source.sequences)
        if set(tile.shape) != set(shape):
            tile = code.converted(tile, tile.dtype, shape)
        with code.first_core_only():
            transfers.store(code, write, tile)

    def put(self, put: Put) -> None:
        scatters.put(self.code, put, self.tiles)

    def seed(self, seed: Seed) -> None:
        self._seeds[seed] = scans.start(self.code, seed.scan, self.code.shape(seed.rows))

    def advance(self, advance: Advance) -> None:
        source = self.tiles[advance.source]
        self.tiles[advance.result] = scans.advance(self.code, advance, source, self._seeds)

    def start(self, start: Start) -> None:
        if isinstance(start.state.stage, Dot):
            self.start_product(start.state)
        else:
            self._stages[start.state.stage] = start_stage(start.state, self)

    def recall(self, recall: Recall) -> None:
        self.tiles[recall.result] = self._stages[recall.state.stage].recall(recall.number)

    def update(self, update: Update) -> None:
        self._stages[update.state.stage].update(*update.operands)

    def finish(self, finish: Finish) -> None:
        for result in finish.results:
            self.tiles[result] = self._stages[finish.state.stage].result(result.value)


def _has_rolled_loop(loop: Loop) -> bool:
    inner = (each for each in statements(loop.body) if isinstance(each, Loop))
    return any(isinstance(x, RunLoop) or isinstance(x.level.constraint, Rolled) for x in inner)
