"""The branches of `torch.cond` and the body of a `while_loop` run as kernels."""

import pytest
import torch

from tests.harness import check, explain


def cond(predicate, if_true, if_false, operands=()):
    """Eager's own would trace the branches too, and so be no independent reference."""
    if torch.compiler.is_dynamo_compiling():
        return torch.cond(predicate, if_true, if_false, operands)
    return (if_true if predicate else if_false)(*operands)


def while_loop(condition, body, carried):
    if torch.compiler.is_dynamo_compiling():
        return torch.while_loop(condition, body, carried)
    while condition(*carried):
        carried = body(*carried)
    return carried


def route(x, weight):
    def best(x):
        return cond(x[0, 0] > 0, lambda: (x @ weight).amax(-1), lambda: x.lgamma().sum(-1))

    return cond(x.sum() > 0, best, lambda x: (x * 2).amin(-1), (x,)) + 1


def refine(x, weight):
    def step(turn, x):
        return turn + 1, (x @ weight).softmax(-1)

    return while_loop(lambda turn, x: turn < 3, step, (x.new_zeros(()), x))


def ops_of(kernels):
    return {op for kernel in kernels for op in kernel.ops}


@pytest.mark.quick_on("cpu")
def test_only_the_branch_that_is_taken_runs(target):
    x, weight = torch.rand(5, 8) + 1, torch.randn(8, 8)
    trace = check(route, (x, weight), (-x, weight), target=target)
    assert {"aten.amax", "aten.amin"} <= ops_of(trace.ran)
    assert "aten.lgamma" not in trace.fallbacks


def test_the_report_has_every_branch():
    report = explain(route, -torch.ones(5, 8), torch.ones(8, 8))
    assert {"aten.amax", "aten.amin"} <= ops_of(report.kernels)
    assert [each.op for each in report.fallbacks] == ["aten.lgamma"]


@pytest.mark.quick_on("cpu")
def test_a_loop_plans_its_body_once(target):
    trace = check(refine, (torch.randn(5, 8), torch.randn(8, 8)), target=target)
    assert len(trace.plans) == 3
    assert sum("aten._softmax" in launch.ops for launch in trace.ran) == 3


def test_a_loop_that_counts_in_python_over_dynamic_sizes():
    def fn(x):
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.tanh() * i + 1), (-2, x))[1]

    check(fn, (torch.randn(5, 8),), (torch.randn(7, 8),), target="ir", dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [route, lambda *args: refine(*args)[1]])
@torch._dynamo.config.patch(capture_scalar_outputs=True)  # for the gradient of a loop
def test_gradients(fn):
    args = torch.rand(5, 8).requires_grad_(), torch.randn(8, 8).requires_grad_()
    trace = check(fn, args, target="ir", grad=True, eager=None)
    assert not any("cond" in op or "loop" in op for op in trace.fallbacks)
    assert len({plan.graph for plan in trace.plans if plan.launches}) > 3
