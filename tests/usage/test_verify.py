import contextlib
import logging
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from accel_backend import MismatchError, UnsupportedError
from accel_backend.frontend import supply
from accel_backend.tools.comparison import first_difference
from benchmarks.workloads import WORKLOADS
from lowering.targets.base import Program, Target
from tests.casekit import observe
from tests.harness import running_on, traced

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def reproducers_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextlib.contextmanager
def spoiled(spoil):
    """Every launch has its results changed."""
    load = supply.load_kernels

    def wrapped(launcher):
        return lambda *args: [spoil(result) for result in launcher(*args)]

    def load_spoiled(plan):
        return {launch: wrapped(launcher) for launch, launcher in load(plan).items()}

    with mock.patch.object(supply, "load_kernels", load_spoiled):
        yield


def verified(fn, options=None, **settings):
    return torch.compile(
        fn, backend="accel", options={"verify": True, **(options or {})}, **settings
    )


def reproducer(message):
    return Path(re.search(r"To reproduce this, run (.*)", str(message))[1])


CORRECT = {
    "router": lambda: WORKLOADS["moe_router"].build(0.01),
    "rounding": lambda: WORKLOADS["quantize_rows"].build(0.002),
    "ties": lambda: ((lambda x: (x.topk(5), x.kthvalue(3))), (torch.randint(3, (9, 200)).float(),)),
    "half": lambda: ((lambda x: (x @ x.T).softmax(-1).topk(9)), (torch.randn(99, 40).bfloat16(),)),
    "sort_front": lambda: ((lambda x: x.argsort(stable=True)[:, :3]), (torch.randn(4, 300),)),
    "sort_back": lambda: ((lambda x: x.sort().values[:, -3:]), (torch.randn(4, 300),)),
    "shape_alone": lambda: ((lambda x, y: torch.ones_like(x) + y.amax()), (torch.ones(4),) * 2),
}


@pytest.mark.parametrize("name", CORRECT)
def test_right_kernels_pass(name, caplog):
    fn, inputs = CORRECT[name]()
    with running_on("loops") as options, caplog.at_level(logging.DEBUG, "accel_backend.tools"):
        verified(fn, options)(*inputs)
    assert "agrees with eager" in caplog.text


def test_a_product_in_tf32_passes_where_it_is_allowed(caplog):
    torch.set_float32_matmul_precision("high")
    try:
        with caplog.at_level(logging.DEBUG, "accel_backend.tools"):
            verified(lambda a: (a @ a.T).topk(4), {"target": "nki"})(torch.randn(40, 64))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "agrees with eager" in caplog.text


def test_dynamic_sizes_and_backward_kernels_are_verified(caplog):
    def fn(x, weight):
        return F.layer_norm(x, (24,), weight).flatten().view(x.shape[0], -1).topk(2).values

    with traced() as trace:
        function = verified(fn, dynamic=True)
        with caplog.at_level(logging.DEBUG, "accel_backend.tools"):
            for rows in (5, 7):
                inputs = (torch.randn(rows, 24), torch.randn(24))
                observe(function, tuple(x.requires_grad_() for x in inputs), grad=True)
    assert len(trace.plans) >= 2
    assert caplog.text.count("agrees with eager") >= 4


def test_a_mismatch_names_the_kernel_and_the_line_and_saves_the_inputs():
    def fn(x):
        return (x * 2).topk(3)

    x, line = torch.randn(4, 50), fn.__code__.co_firstlineno + 1
    with (
        spoiled(lambda t: t if t.is_floating_point() else t + 1),
        pytest.raises(MismatchError) as e,
    ):
        verified(fn)(x)
    assert re.search(rf"kernel fused_mul_topk \(from .*test_verify.py:{line}\)", str(e.value))
    assert "12 of 12 elements" in str(e.value)
    script = reproducer(e.value)
    assert script.parent.stat().st_mode & 0o077 == 0
    assert runpy.run_path(str(script))["example_inputs"]()[0].equal(x)


def test_the_script_reproduces_a_wrong_kernel():
    def fn(x):
        return x.clamp(max=7.25).amax(-1)

    def miscompiled(target, schedule, program=Target.program):
        right = program(target, schedule)
        assert "7.25" in right.source
        return Program(right.name, right.source.replace("7.25", "7.5"), schedule)

    with mock.patch.object(Target, "program", miscompiled):
        function = verified(fn)
        function(torch.randn(4, 50))  # only some inputs show the fault
        with pytest.raises(MismatchError) as error:
            function(10 * torch.randn(4, 50))
    with pytest.raises(SystemExit, match=r"the kernel gives 7.5 and PyTorch 7.25"):
        runpy.run_path(str(reproducer(error.value)), run_name="__main__")


def test_a_failed_build_gets_a_script_too(use_compiler, new_function, capfd):
    use_compiler('case "$*" in *-shared*) echo out of order >&2; exit 1;; esac')
    with pytest.raises(UnsupportedError, match=r"fused_\w+ \(from .*conftest.py:\d+\)") as error:
        verified(new_function(), {"strict": True})(torch.randn(4, 50))
    with pytest.raises(Exception) as again:
        runpy.run_path(str(reproducer(error.value)), run_name="__main__")
    assert "out of order" in f"{again.value} {capfd.readouterr().err}"


def test_a_tie_must_go_to_the_lowest_index():
    x = torch.tensor([1.0, 3.0, 3.0, 2.0])

    def expected():
        return aten.topk.default(x, 2)

    assert first_difference([x[1:3], torch.tensor([1, 2])], expected) is None
    assert "result 1" in first_difference([x[1:3], torch.tensor([2, 1])], expected)


def test_rounding_may_settle_a_near_tie_but_no_other():
    x = torch.tensor([[1.0, 1.0], [1.0, 1.000001], [0.5, 1.0], [0.0, 1.0]])

    def expected():
        return aten.topk.default(aten.sum.dim_IntList(x, [1]), 4)[1:]

    assert first_difference([torch.tensor([0, 1, 2, 3])], expected) is None
    assert first_difference([torch.tensor([1, 0, 3, 2])], expected) is not None


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.01])
def test_a_huge_masking_value_hides_no_error(wrong):
    x = torch.tensor([1.0, 1.0, 1.0, -1e30])
    got = torch.tensor([wrong, 1.0, 1.0, -1e30])
    assert "1 of 4" in first_difference([got], lambda: [aten.mul.Tensor(x, 1.0)])
