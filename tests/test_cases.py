"""The kinds of fault that users have reported against compilers like this one."""

import pytest
import torch

from tests import cases, operator_cases
from tests.casekit import CASES, fresh
from tests.harness import check, running_on

SELECTIONS = {f"aten.{op}" for op in ("topk", "amax", "amin", "argmax", "argmin", "max", "min")}
SELECTIONS |= {"aten.where", "aten.masked_fill"}


def accepted(module):
    return [
        n
        for n, case in CASES.items()
        if case.build.__module__ == module.__name__ and not case.raises
    ]


@pytest.mark.quick_on("cpu", "triton", "nki")
@pytest.mark.parametrize("name", accepted(cases))
def test_matches_eager(name, target):
    check_case(name, target)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", accepted(operator_cases))
def test_operator_matches_eager(name, target):
    check_case(name, target)


def check_case(name, target):
    case = CASES[name]
    fn, calls = case.build()
    trace = check(
        fn,
        *calls,
        target=target,
        exact=case.exact,
        grad=case.grad,
        dynamic=case.dynamic,
        eager=None,
    )
    if case.native:
        assert trace.ran
        assert not SELECTIONS & set(trace.fallbacks), str(trace.report)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.raises])
def test_raises_like_eager(name, target):
    fn, calls = CASES[name].build()
    with running_on(target) as options:
        compiled = torch.compile(fn, backend="accel", options=options)
        for call in calls:
            with pytest.raises((RuntimeError, IndexError)) as raised:
                compiled(*fresh(call))
            assert "BackendCompilerFailed" not in raised.typename
