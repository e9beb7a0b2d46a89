"""Writes each pass over a row: what begins its stages, their work on a tile, and what ends them."""

from lowering.ir import SUM, Index, Reduce, Store, TopK, volume, without
from lowering.schedules import Phase
from lowering.sizes import as_python
from lowering.targets.triton import expressions
from lowering.targets.triton.schedule import Method, key_type
from lowering.targets.triton.templates import macros
from lowering.targets.triton.values import Values
from lowering.targets.triton.writer import Block


def write_pass(phase: Phase, values: Values) -> None:
    stages: list[_Reduction | _Selection] = []
    for member in phase.members:
        if isinstance(member, Reduce):
            stages.append(_Reduction(member, values))
        elif isinstance(member, TopK):
            stages.append(_Selection(member, values))
    for stage in stages:
        stage.begin()
    with values.writer.loops(phase.axes):
        for stage in stages:
            stage.update()
        for member in phase.members:
            if isinstance(member, Store):
                values.store(member)
    for stage in stages:
        stage.finish()


class _Reduction:
    """Streamed, each lane keeps a result of its own, so that threads meet only at the end.

    The tiles of a product are reduced at once instead, as its accumulator fills the registers.
    """

    def __init__(self, stage: Reduce, values: Values) -> None:
        self.stage, self.values, self.writer = stage, values, values.writer
        self.name = self.writer.name(stage.reducer.name)
        self.dims = self.writer.dims(stage.value.axes)
        self.kept = self.writer.dims(stage.axes)
        self.is_streamed = bool(self.writer.looped(stage.over))
        self.by_lane = self.is_streamed and not values.kernel.dot and self.dims != self.kept
        self.running = f"{self.name}_lanes" if self.by_lane else self.name
        self.identity = stage.reducer.identity(stage.dtype)

    def begin(self) -> None:
        if self.is_streamed:
            shape = self.writer.shape(self.dims if self.by_lane else self.kept)
            start = expressions.filled(shape, self.identity, self.stage.dtype)
            self.writer.assign(self.running, start)

    def update(self) -> None:
        stage = self.stage
        tile = self.writer.spread(self.values[stage.value], self.dims)
        if mask := self.writer.mask(stage.over, self.dims):
            padding = expressions.literal(self.identity, stage.dtype)
            padding = padding or expressions.filled((), self.identity, stage.dtype)
            tile = f"tl.where({mask}, {tile}, {padding})"
        elif self._resembles_product():
            tile = f"({tile} + 0.0)"  # or Triton 3.6 may take a sum of products for a TF32 `tl.dot`
        tile = tile if self.by_lane else self._reduced(tile)
        if self.is_streamed:
            tile = expressions.operation(stage.reducer.combine, stage.dtype, (self.running, tile))
        self.writer.assign(self.running, tile)

    def finish(self) -> None:
        if self.by_lane:
            self.writer.assign(self.name, self._reduced(self.running))
        self.values.reduced[self.stage] = Block(self.name, self.kept)

    def _resembles_product(self) -> bool:
        shape = self.writer.shape(self.dims)
        is_sum = self.stage.reducer is SUM and self.stage.dtype.is_floating_point
        return is_sum and len(shape) == 3 and min(shape) >= 16

    def _reduced(self, text: str) -> str:
        for dim, axis in reversed(list(enumerate(self.dims))):
            if axis in self.stage.over:
                text = macros("reduce").along(self.stage, text, dim)
        return text


class _Selection:
    """A topk works on matrices of keys and tags, by the template of its method."""

    def __init__(self, topk: TopK, values: Values) -> None:
        self.topk, self.values, self.writer = topk, values, values.writer
        writer, schedule = self.writer, self.writer.schedule
        self.method = schedule.methods[topk]
        self.template = macros(self.method.value)
        self.down = writer.dims(without(topk.value.axes, topk.over))
        self.across = writer.dims(topk.over)
        # For the templates.
        self.name = writer.name("best")
        self.keys, self.tags = f"{self.name}_keys", f"{self.name}_tags"
        self.rows, self.width = writer.count(self.down), writer.count(self.across)
        self.slots = schedule.slots(topk)
        self.k = as_python(topk.k)
        self.length = as_python(volume(topk.over))
        self.is_streamed = bool(writer.looped(topk.over))
        self.by_lane = self.is_streamed and not values.kernel.dot
        self.key_type = expressions.TYPES[key_type(topk)]
        self.tag_type = "tl.int64" if schedule.wide_tags else "tl.int32"
        self.scratch = schedule.scratch.get(topk)

    def begin(self) -> None:
        self.writer.write(self.template.begin(self))
        if self.method is Method.RADIX:
            with self.writer.nested(self.template.while_too_many(self)):
                self.writer.write(self.template.begin_counting(self))
                with self.writer.loops(self.topk.over):
                    self.writer.write(self.template.count(self, *self._pairs()))
                self.writer.write(self.template.narrow(self))

    def update(self) -> None:
        self.writer.write(self.template.update(self, *self._pairs()))

    def finish(self) -> None:
        self.writer.write(self.template.finish(self))
        self.values.selected[self.topk] = self.keys, self.tags

    def _pairs(self) -> tuple[str, str]:
        writer, topk = self.writer, self.topk
        dims = writer.dims(topk.value.axes)
        tile = writer.spread(self.values[topk.value], dims)
        position = self.values.index(Index.flat(topk.over))
        if writer.schedule.wide_offsets or not position.dims:
            position = Block(f"tl.cast({position.text}, {self.tag_type})", position.dims)
        if not position.text.isidentifier():
            position = writer.assign(writer.name("position"), position.text, position.dims)
        names = writer.name("keys"), writer.name("tags")
        mask = writer.mask(topk.over, dims)
        writer.write(macros("pairs").make(topk, *names, tile, position.within(dims), mask))
        keys, tags = (writer.as_matrix(Block(name, dims), self.down, self.across) for name in names)
        return keys, tags
