"""Which operators end up in which kernel."""

import networkx as nx
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_backend.planning import trials
from accel_backend.planning.dependencies import Dependencies
from lowering.ir.signatures import Signatures
from tests.lowering.kit import plan_of, results


def kernels(plan):
    ops = (launch.program.kernel.ops for launch in plan.launches)
    return [" ".join(sorted(each)).replace("aten.", "") for each in ops]


def test_a_product_fuses_through_a_mask_into_a_topk():
    plan = plan_of(lambda q, c: (q @ c.T).clamp(min=0).topk(3)[0].sum(1), (8, 16), (5000, 16))
    assert kernels(plan) == ["clamp mm sum topk"]
    assert plan.intermediate_bytes == 0


def test_eager_work_between_two_groups_keeps_them_apart():
    plan = plan_of(lambda x: (y := x.amax(1, True)) + torch.lgamma(y), (8, 16))
    assert kernels(plan) == ["amax", "add"]
    assert [why.reason for why in plan.refused_fusions] == ["other work has to run between the two"]


def test_a_cheap_tensor_is_computed_again_rather_than_stored():
    plan = plan_of(lambda x: ((y := x * 2).amax(0), y.amax(1)), (300, 400))
    assert kernels(plan) == ["amax mul", "amax mul"]


def test_a_costly_operand_of_a_product_is_made_first():
    assert kernels(plan_of(lambda x, w: x.exp() @ w, (8, 16), (16, 32))) == ["exp", "mm"]


def test_like_layers_are_judged_once(monkeypatch):
    def judgements(layers):
        def fn(x, w):
            for _ in range(layers):
                x = (x @ w).softmax(1)
            return x

        asked.clear()
        assert len(plan_of(fn, (8, 16), (16, 16)).launches) >= layers
        return len(asked)

    asked, judge = [], trials._judge
    monkeypatch.setattr(trials, "_judge", lambda *args: asked.append(args) or judge(*args))
    assert judgements(5) == judgements(11)


def test_signatures_tell_apart_what_computes_differently():
    signatures = Signatures()

    def of(fn, shape=(4, 4)):
        return signatures.of_group(results(fn, shape, shape), lambda _: False)

    functions = [lambda x, y: x + y, lambda x, y: x + x, lambda x, y: x + y.T, lambda x, y: x - y]
    functions += [lambda x, y: x * 0.0, lambda x, y: x * -0.0, lambda x, y: x.amax(0)]
    functions += [lambda x, y: x.amax(1), lambda x, y: x.amin(1)]
    assert len({*map(of, functions), of(functions[0], (4, 5))}) == len(functions) + 1
    assert of(functions[0]) == of(lambda x, y: y + x)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9))), st.randoms())
def test_merging_keeps_the_graph_acyclic_and_finds_all_between(pairs, random):
    graph = nx.DiGraph([(a, b) for a, b in pairs if a < b])
    dependencies = Dependencies(graph, lambda vertex: -vertex)
    for merged in range(10, 15):
        if graph.edges:
            first, last = random.choice(list(graph.edges))
            between = dependencies.between(first, last)
            assert set(between) == nx.descendants(graph, first) & nx.ancestors(graph, last)
            dependencies.merge([first, *between, last], merged)
            assert nx.is_directed_acyclic_graph(graph)
