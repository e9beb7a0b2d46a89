"""Work that a slice throws away is not done, and work that rows share is done once."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.harness import check


def rows_multiplied(trace):
    """The most that any product of the last plan has, with an example's sizes."""
    plan = trace.plans[-1]
    products = (x for x in plan.graph if "mm" in x.name)
    return max(x.type.shape[-2] for x in products)


def layer(x, up, down):
    x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), up, up[:, 0])), down)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True))


def layer_inputs(rows=3, length=9):
    return randn(rows, length, 8), randn(12, 8), randn(8, 12)


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda y: y[:, -1], 3),
        (lambda y: y[:, 0], 3),
        (lambda y: y[:, -2:], 6),
        (lambda y: y[:, 1::4].transpose(0, 1), 6),
        (lambda y: y[1], 9),
    ],
)
def test_a_layer_computes_the_rows_that_are_kept(pick, rows):
    trace = check(lambda *args: pick(layer(*args)).amax(-1), layer_inputs(), target="ir")
    assert rows_multiplied(trace) == rows


def test_a_product_computes_the_columns_that_are_kept():
    inputs = randn(5, 8), randn(40, 8), randn(40)
    trace = check(lambda *args: F.linear(*args).relu()[:, 3:9].sum(-1), inputs, target="ir")
    assert [x.type.shape for x in trace.plans[0].graph if "addmm" in x.name] == [(5, 6)]


def test_a_pick_may_take_one_of_several_interleaved_parts():
    inputs = randn(5, 8), randn(40, 8)
    trace = check(lambda x, w: F.linear(x, w).view(5, 10, 4)[..., 1].sum(-1), inputs, target="ir")
    assert [x.type.shape for x in trace.plans[0].graph if "mm" in x.name] == [(5, 10)]


def test_dynamic_sizes_are_narrowed_in_one_graph():
    calls = layer_inputs(3, 9), layer_inputs(5, 11)
    trace = check(lambda *args: layer(*args)[:, -1].topk(2), *calls, target="cpu", dynamic=True)
    assert len({id(plan.graph) for plan in trace.plans}) == 1
    assert rows_multiplied(trace).is_Symbol


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y[:, -1],  # whose strides the caller sees
        lambda y: (y[:, -1].amax(), y.amax()),
        lambda y: y.softmax(1)[:, -1].amax(),
        lambda y: y.cumsum(1)[:, -1].amax(),
        lambda y: y.view(9, 3, 8)[:, -1].view(3, 3, 8).softmax(0)[0].amax() + y[0, 0, 0],
    ],
)
def test_rows_that_are_needed_or_seen_stay(after):
    trace = check(lambda *args: after(layer(*args)), layer_inputs(), target="ir")
    assert rows_multiplied(trace) == 27


def experts(x, router, up, down, counted=lambda chosen: chosen):
    tokens = x.flatten(0, 1)
    weights, chosen = (tokens @ router).softmax(-1).topk(2)
    chosen, order = chosen.flatten().sort(stable=True)
    ends = counted(chosen).float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
    gate, linear = torch._grouped_mm(tokens[order // 2], up, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * linear + up[:, 0, :8][chosen], down, ends)
    rows = torch.empty_like(rows).index_copy(0, order, rows)
    return x + (rows.view(-1, 2, 8) * weights[..., None]).sum(1).view(x.shape)


@pytest.mark.parametrize(("counted", "rows"), [(lambda x: x, 6), (lambda x: 3 - x, 54)])
def test_only_the_kept_tokens_go_to_their_experts(counted, rows):
    def last(*args):
        return experts(*(x.bfloat16() for x in args), counted)[:, -1].float().sum(-1)

    inputs = randn(3, 9, 8), randn(8, 4), randn(4, 8, 16) / 3, randn(4, 8, 8) / 3
    graph = check(last, inputs, target="cpu").plans[0].graph
    assert {x.type.shape[0] for x in graph if "grouped_mm" in x.name} == {rows}


def depths(trace):
    kernels = (launch.source for launch in trace.ran if "dot(" in launch.source)
    return sorted(int(re.search(r"d0=(\d+)", source)[1]) for source in kernels)


def pairs(users, items, weight, bias):
    shape = len(users), len(items), -1
    both = torch.cat((users[:, None].expand(shape), items.expand(shape)), -1)
    return F.linear(both, weight, bias).relu().sum(-1)


def edges(neighbours, centres, weight, bias):
    both = torch.cat((neighbours - centres, centres.expand_as(neighbours)), 1)
    return F.conv2d(both, weight, bias).amax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "shapes", "pieces"),
    [
        (pairs, [(40, 24), (50, 40), (64, 64), (64,)], [24, 40]),
        (edges, [(2, 32, 100, 12), (2, 32, 100, 1), (64, 64, 1, 1), (64,)], [32, 32]),
    ],
)
def test_a_piece_that_rows_share_is_multiplied_once(function, shapes, pieces, dtype):
    inputs = [randn(shape, dtype=dtype) / 4 for shape in shapes]
    assert depths(check(function, inputs, target="ir")) == pieces
