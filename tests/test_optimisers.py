"""Optimisers, and the `_foreach` operators that they are written in."""

from functools import partial

import pytest
import torch

from tests.casekit import difference
from tests.direct import capture, planned
from tests.harness import check, running_on, traced

FOREACH = {
    "lists": lambda xs, ys: torch._foreach_add(xs, ys, alpha=0.5),
    "a number": lambda xs, ys: torch._foreach_pow(0.9, torch._foreach_mul(xs, 3)),
    "numbers": lambda xs, ys: torch._foreach_addcdiv(xs, xs, ys, [0.5, -2.0]),
    "a tensor": lambda xs, ys: torch._foreach_mul(xs, ys[0][0, 0]),
    "bounds": lambda xs, ys: torch._foreach_minimum(torch._foreach_maximum(xs, ys), 1.0),
    "reductions": lambda xs, ys: [*torch._foreach_norm(xs), *torch._foreach_max(ys)],
}


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_operators_become_kernels(name):
    def fn(*tensors):
        return list(FOREACH[name](tensors[:2], tensors[2:]))

    tensors = [
        torch.randn(3, 5),
        torch.randn(7).double(),
        torch.randn(3, 5),
        torch.rand(7).double(),
    ]
    compiled = planned(capture(fn, tensors), tensors, "ir")
    assert compiled.plan.launches and not compiled.fallbacks, compiled
    assert not difference(compiled(*tensors), fn(*tensors))


OPTIMISERS = {
    "AdamW": partial(torch.optim.AdamW, lr=torch.tensor(0.01)),
    "AdamW in lists": partial(torch.optim.AdamW, lr=0.01, amsgrad=True, foreach=True),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "RMSprop": partial(torch.optim.RMSprop, centered=True, foreach=True),
}


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow if n != "AdamW" else ()) for n in OPTIMISERS],
)
def test_a_step_overwrites_each_parameter_in_one_kernel(name, target):
    ours = [torch.randn(shape).requires_grad_() for shape in [(30, 70), (30, 70), (9,)]]
    theirs = [each.detach().clone().requires_grad_() for each in ours]
    optimiser, reference = OPTIMISERS[name](ours), OPTIMISERS[name](theirs)
    with running_on(target) as options, traced() as trace:
        compiled = torch.compile(lambda: optimiser.step(), backend="accel", options=options)
        for step in (optimiser.step, compiled, compiled):
            for first, second in zip(ours, theirs):
                first.grad = second.grad = torch.randn_like(first)
            step(), reference.step()
    torch.testing.assert_close(ours, theirs)
    (plan,) = trace.plans
    assert not trace.fallbacks and not plan.intermediate_bytes, trace.report
    assert len(plan.launches) <= len(ours) + 1, trace.report  # and one for the counts of steps
    assert not any(launch.allocated for launch in plan.launches)


def swap(x, y):
    total = x + y
    old = x.clone()
    x.copy_(total * y)
    y.copy_(total - old * old)


def old_value_is_read_later(x, y):
    old = x.clone()
    x.mul_(y)
    return old.T @ x


def reads_other_elements(x, y):
    x.copy_(x.T + y)
    y.sub_(y.mean(0))


def new_value_is_returned(x, y):
    x.copy_(new := x * y)
    y.zero_()
    return new, x[1], y


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize(
    ("fn", "overwritten"),
    [
        (swap, 2),
        (old_value_is_read_later, 0),
        (reads_other_elements, 0),
        (new_value_is_returned, 2),
    ],
)
def test_an_input_is_overwritten_only_unseen(fn, overwritten, target):
    trace = check(fn, (torch.randn(40, 40), torch.randn(40, 40)), target=target)
    assert sum(len(launch.written) for launch in trace.ran) == overwritten, trace.report
    assert overwritten or trace.report.intermediate_bytes >= 40 * 40 * 4  # the copy is counted


def test_an_update_after_a_bad_index_does_not_happen():
    x = torch.zeros(3)
    with pytest.raises(IndexError):
        torch.compile(lambda x, at: x.add_(x.new_ones(4)[at]), backend="accel")(
            x, torch.tensor([0, 9, 1])
        )
    assert not x.any()
