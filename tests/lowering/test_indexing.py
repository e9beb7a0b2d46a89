"""Index propagation, and the phases of a schedule."""

import pytest
import torch
from expecttest import assert_expected_inline

from lowering.ir import Load
from lowering.schedule import Dealt, Grid, Indexing, MatrixUnit, Placement, Schedule, Tiling, Vector
from lowering.schedule.split import split
from lowering.sizes import Sizes, as_python
from tests.lowering.kit import built


def printed(sequences):
    return "\n".join(f"{axis.name}: {each}" for axis, each in sequences.items())


def test_the_starts_of_nested_constraints_add_up():
    kernel = built(lambda x: x.amax(1), (10, 100))
    (rows, columns), load = kernel.axes, kernel.values[0]
    indexing = Indexing([Grid(rows, 2), Tiling(columns, 64), Vector(columns, 16)])
    assert_expected_inline(
        printed(indexing.along(load.axes)),
        """\
r0: r0_grid:2:1
c0: c0_step + c0_tile:16:1 valid min(16, -c0_step + min(64, 100 - c0_tile))""",
    )


@pytest.mark.parametrize(("length", "tile"), [(112, 64), (120, 64), (112, 72)])
def test_vectors_are_whole_if_they_divide_both_the_axis_and_its_tiles(length, tile):
    (axis,) = built(lambda x: x.amax(), (length,)).axes
    vectors = Indexing([Tiling(axis, tile), Vector(axis, 16)])[axis]
    assert vectors.is_ragged == bool(length % 16 or tile % 16)


@pytest.mark.parametrize("length", [3, 5, 16, 17, 18, 19, 50])
def test_dealt_pieces_cover_each_position_once(length):
    (axis,) = built(lambda x: x.amax(), (length,)).axes
    indexing = Indexing([Dealt(axis, 4)])
    piece, (level,), seen = indexing[axis], indexing.levels(axis), []
    for counter in range(0, length, 4):
        value = Sizes({level.counter: counter}).value
        seen += [value(piece.start + piece.stride * i) for i in range(value(piece.valid))]
        assert 0 < value(piece.valid) <= 4
    assert sorted(seen) == list(range(length))
    assert piece.stride == -(-length // 4)


def test_an_access_scales_sequences_by_the_strides():
    kernel = built(lambda x: x[1:, ::2].amax(1), (9, 64))
    rows, columns = kernel.axes
    load = next(value for value in kernel.values if isinstance(value, Load))
    access = Indexing([Grid(rows, 4), Vector(columns, 8)]).access(load.index)
    assert_expected_inline(as_python(access.offset), """2*c0_step + 64*r0_grid + 64""")
    assert [each.stride for each in access.sequences.values()] == [64, 2]


def test_each_operand_of_a_product_has_its_own_mapping():
    kernel = built(torch.mm, (64, 48), (48, 32))
    rows, columns, depth = kernel.axes
    unit = MatrixUnit((Vector(rows, 4),), (Vector(columns, 16),), (Vector(depth, 8),))
    each = Indexing([Grid(rows, 32)]).of_product(unit)
    assert_expected_inline(
        printed(each.first),
        """\
r0: r0_grid + r0_step:4:1
d0: d0_step:8:1""",
    )
    assert_expected_inline(
        printed(each.second),
        """\
d0: d0_step:8:1
r1: r1_step:16:1""",
    )
    assert_expected_inline(
        printed(each.accumulator),
        """\
r0: r0_grid + r0_step:4:1
r1: r1_step:16:1""",
    )


def test_a_split_axis_is_as_long_as_its_part():
    whole = built(torch.amax, (103,))
    kernel = split(whole, whole.axes[0], 4, Sizes())[0]
    (part, columns), load = kernel.axes, kernel.values[0]
    indexing = Indexing([Grid(part, 1), Vector(columns, 8)])
    assert_expected_inline(
        printed(indexing.along(load.axes)),
        """\
part: part_grid:1:1
c0: c0_step:8:1 valid min(8, -c0_step + 3*((part_grid + 1) // 4) + 25)""",
    )


def test_independent_stages_share_a_pass():
    kernel = built(lambda x: x / (x.amax(1, True) - x.amin(1, True)), (4, 100))
    placement = Placement(kernel)
    kinds = [[type(member).__name__ for member in phase.members] for phase in placement.phases]
    assert kinds == [["Reduce", "Reduce"], ["Store"]]
    rows, columns = kernel.axes
    assert Schedule(kernel, (Grid(rows, 1),), placement).kind == "resident"
    assert Schedule(kernel, (Grid(rows, 1), Tiling(columns, 32)), placement).kind == "streamed"
