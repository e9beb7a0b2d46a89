"""What `explain` and the profiler say of a program."""

import time

import pytest
import torch
import torch.nn.functional as F

import accel_backend
from tests.harness import explain


@torch.library.custom_op("explained::slow_attention", mutates_args=())
def slow_attention(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


slow_attention.register_fake(torch.empty_like)


def test_timed_steps_are_listed_by_their_share():
    def fn(x):
        return slow_attention(x * 2).topk(2)

    report = accel_backend.explain(fn, torch.randn(4, 50), timed=True)
    (fallback,) = report.fallbacks
    assert not report.library_calls
    assert fallback.seconds >= 0.02 and all(kernel.seconds > 0 for kernel in report.kernels)
    rows = str(report).split("\n\n")[1].splitlines()[1:]
    shares = [float(row.split()[2].rstrip("%")) for row in rows]
    assert len(shares) == 3 and shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=0.2)
    assert accel_backend.explain(fn, torch.randn(4, 50)).fallbacks[0].seconds is None


def test_graph_breaks_are_shown_with_their_lines():
    def fn(x):
        x = x * 2
        print(end="")
        return x.amax()

    report = explain(fn, torch.randn(4))
    (found,) = report.graph_breaks
    assert found.location == f"{__file__}:{fn.__code__.co_firstlineno + 2}"
    assert found.reason in str(report)
    assert not explain(torch.amax, torch.randn(4)).graph_breaks


def test_a_break_in_a_loop_is_shown():
    def fn(x):
        for _ in range(2):
            x = x * 2 if x.sum() > 0 else x
        return x

    assert explain(fn, torch.randn(4)).graph_breaks


def test_dynamic_is_explains_own_unless_the_function_names_it():
    (kernel,) = accel_backend.explain(lambda x: x.amax(1), torch.randn(7, 9), dynamic=True).kernels
    assert "s0" in kernel.source
    report = accel_backend.explain(lambda x, dynamic: x.amax(dynamic), torch.randn(7, 9), dynamic=1)
    assert "s0" not in report.kernels[0].source


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_graphs(dynamic):
    def fn(x):
        return x.tanh().amax(-1)

    x = torch.randn(4, 9, requires_grad=True)
    report = accel_backend.explain(fn, x, dynamic=dynamic)
    assert len(report.kernels) == 1 and x.grad is None
    assert "aten.eq" in [op for kernel in report.backward.kernels for op in kernel.ops]
    assert "In the backward pass" in str(report)
    assert accel_backend.explain(fn, x.detach()).backward is None
    whole_step = accel_backend.explain(lambda x: fn(x).sum().backward(), x)
    assert len(whole_step.kernels) > 1 and whole_step.backward is None


def test_an_operator_with_patterns_alone_is_not_said_to_have_no_rule():
    report = explain(lambda x: F.max_pool2d(x, 2, return_indices=True), torch.randn(1, 2, 6, 6))
    (fallback,) = report.fallbacks
    assert "no rule" not in fallback.reason


def test_a_cache_that_starts_empty_adds_no_noise():
    report = explain(lambda x: torch.cat([torch.tensor([]), x * 2], -2).amax(), torch.randn(4, 9))
    assert len(report.kernels) == 1 and not report.fallbacks


def test_a_product_left_to_the_library_says_why_it_was_not_fused():
    def fn(a, b):
        return (scores := a @ b), scores.amax(-1)

    report = explain(fn, *torch.empty(2, 1024, 1024).half(), target="triton")
    assert [call.op for call in report.library_calls] == ["aten.mm"]
    assert "aten.mm -> aten.amax" in str(report)


def test_the_profiler_names_each_kernel():
    def fn(x):
        return x.topk(2).values.lgamma().sum()

    function, x = torch.compile(fn, backend="accel"), torch.randn(4, 50)
    function(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(function(x), fn(x))
    names = [event.name for event in profile.events() if event.name.startswith("fused")]
    assert names == [kernel.name for kernel in accel_backend.explain(fn, x).kernels]
