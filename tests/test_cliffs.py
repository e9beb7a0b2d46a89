"""After a call at any first size, a plan does about as well as a fresh one would."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_backend.options import Options
from accel_backend.planning.planner import captured, make_plan
from accel_backend.runtime import Runtimes
from lowering.loops import Fetch, Loop, Multiply, Update, Write, build_loops, statements
from lowering.loops.nodes import Compound
from lowering.schedule import Array, Grid
from lowering.sizes import BAND, Sizes, symbol
from tests.direct import capture
from tests.harness import check

PROGRAMS = {  # and the shapes of their inputs, from three sizes
    "deep product": (lambda a, b: [a.T @ b], lambda x, y, z: [(x, y), (x, z)]),
    "search": (lambda q, c: list((q @ c.T).topk(2)), lambda x, y, z: [(x, z), (y, z)]),
    "column softmax": (lambda a: [a.softmax(0).argmax(0)], lambda x, y, z: [(x, y)]),
    "row softmax": (lambda a: [a.softmax(1)], lambda x, y, z: [(x, y)]),
    "topk": (lambda a: list(a.topk(2)), lambda x, y, z: [(x, y)]),
    "pooling": (lambda a: [a.amax(1).sum(0)], lambda x, y, z: [(x, y, z)]),
}
PROCESSORS = {"cpu": torch.get_num_threads(), "triton": 132}
LAUNCH = 1 << 20  # elements of work, and bytes of memory, that are too few to matter
FACTOR = BAND**2


def sizes_of_a_call():
    powers = st.tuples(*[st.integers(1, 20)] * 3).filter(lambda each: sum(each) <= 30)
    return powers.map(lambda each: [(1 << power) + 1 for power in each])


def moved(sizes):
    factors = st.tuples(*[st.sampled_from([1 / 500, 1 / 7, 1, 1, 7, 500])] * 3)
    return factors.map(lambda each: [max(3, int(n * factor)) for n, factor in zip(sizes, each)])


def elements(body, sizes):
    """What one program reads, writes, reduces and multiplies, padding included."""
    total = 0
    for each in body:
        if isinstance(each, Compound):
            trips = 1
            if isinstance(each, Loop):
                sizes.hints[each.level.counter] = 0
                if not isinstance(each.level.constraint, Grid):
                    span, step = map(sizes.value, (each.level.span, each.level.constraint.size))
                    trips = math.ceil(span / step)
            total += trips * elements(each.body, sizes)
        elif isinstance(each, Multiply) and each.sums:  # a routine, which skips the padding
            total += math.prod(sizes.value(x.valid) for x in each.state.piece.values())
        elif isinstance(each, Update | Multiply):
            total += math.prod(sizes.value(x.size) for x in each.state.piece.values())
        elif isinstance(each, Fetch | Write):
            var = each.result if isinstance(each, Fetch) else each.source
            total += math.prod(sizes.value(x.size) for x in var.sequences.values())
    return total


def work_and_memory(plan, arguments, target):
    """The work of the busiest processor, and the bytes that are written or set aside."""
    work = memory = 0
    for launch in plan.launches:
        sizes = Sizes({symbol(name): n for name, n in plan.domain.bind(arguments).items()})
        schedule = launch.program.schedule
        loops = build_loops(schedule)
        programs = math.prod(
            -(-sizes.value(x.span) // sizes.value(x.constraint.size)) for x in loops.grid
        )
        work += elements(loops.body, sizes) * math.ceil(programs / PROCESSORS[target])
        places = (window.place for each in statements(loops.body) for window in each.windows_used)
        arrays = {place.memory for place in places if isinstance(place.memory, Array)}
        memory += sum(sizes.value(each.count) * each.dtype.itemsize for each in arrays)
        memory += sum(
            math.prod(map(sizes.value, b.shape)) * b.dtype.itemsize for b in schedule.kernel.outputs
        )
    return work + LAUNCH, memory + LAUNCH


@pytest.mark.parametrize("target", ["cpu", "triton"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_work_and_scratch_stay_near_a_fresh_plans(name, target, request):
    fn, shapes = PROGRAMS[name]
    graph = captured(capture(fn, [torch.empty(each) for each in shapes(5, 7, 11)], dynamic=True))
    runtimes = Runtimes(Options(target))

    def arguments(sizes):
        return graph.size_reader()([torch.empty(each, device="meta") for each in shapes(*sizes)])

    @settings(
        max_examples=200 if request.config.getoption("slow") else 8, deadline=None, derandomize=True
    )
    @given(sizes_of_a_call().flatmap(lambda first: st.tuples(st.just(first), moved(first))))
    def holds(calls):
        first, later = map(arguments, calls)
        kept = make_plan(graph, first, runtimes)
        if not kept.domain.suits(later):
            return  # so it is planned afresh
        fresh = make_plan(graph, later, runtimes)
        if not [*kept.eager_operators(), *fresh.eager_operators()]:
            costs = (work_and_memory(plan, later, target) for plan in (kept, fresh))
            assert all(ours <= FACTOR * best for ours, best in zip(*costs, strict=True))

    holds()


@pytest.mark.parametrize("rows", [(512, 2), (2, 512)], ids=str)
def test_a_far_size_is_planned_afresh_and_a_near_one_is_not(rows):
    calls = [(torch.randn(n, 40),) for n in (*rows, rows[1] + 1)]
    trace = check(lambda x: x.topk(3), *calls, target="cpu", dynamic=True)
    assert len(trace.plans) == 2
