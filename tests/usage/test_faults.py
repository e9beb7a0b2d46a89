"""What goes wrong around a kernel gives an exception or eager's result, and never a crash."""

import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from accel_backend import UnsupportedError
from accel_backend.frontend import complaints, supply
from tests.harness import running_on, traced
from tests.usage.processes import exit_codes

BROKEN_COMPILERS = {
    "missing": None,
    "failing": "echo out of order >&2; exit 1",
    "failing to build": 'case "$*" in *-shared*) echo out of order >&2; exit 1;; esac',
    "killed": 'case "$*" in *-shared*) kill -9 $$;; esac',
    "writing nothing": "exit 0",
    "writing nonsense": 'for w; do [ "$last" = -o ] && echo no > "$w" && exit; last=$w; done',
}


@pytest.fixture(params=BROKEN_COMPILERS)
def broken_compiler(request, use_compiler):
    script = use_compiler(BROKEN_COMPILERS[request.param])
    if request.param == "missing":
        script.unlink()
    return str(script)


def test_a_broken_compiler_gives_one_warning_and_eagers_result(broken_compiler, new_function):
    x = torch.randn(4, 50)
    with pytest.warns(UserWarning) as caught:
        for fn in (new_function(), lambda x: (x * 0.1234).topk(3).values):
            function = torch.compile(fn, backend="accel")
            assert function(x).equal(fn(x))
            assert function(x[:3]).equal(fn(x[:3]))
    (warning,) = (str(each.message) for each in caught if "accel" in str(each.message))
    assert broken_compiler in warning


def test_a_broken_compiler_raises_under_strict(broken_compiler, new_function):
    function = torch.compile(new_function(), backend="accel", options={"strict": True})
    with pytest.raises(UnsupportedError, match=broken_compiler):
        function(torch.randn(4, 50))


def test_a_bug_in_accel_gives_a_warning_and_eagers_result(monkeypatch):
    monkeypatch.setattr(complaints, "_warned", set())
    monkeypatch.setattr(supply, "make_plan", lambda *_: {}["planted"])
    x = torch.randn(4, 50)
    with pytest.raises(UnsupportedError, match="planted"):
        torch.compile(lambda x: x.amin(), backend="accel", options={"strict": True})(x)
    with pytest.raises(UserWarning):  # in the test suite, every such bug is an error
        torch.compile(lambda x: x.sum(), backend="accel")(x)
    with pytest.warns(UserWarning, match=r"(?s)an internal error.*Traceback.*planted"):
        assert torch.compile(lambda x: x.amax(), backend="accel")(x) == x.amax()


def test_a_result_too_large_for_memory_raises():
    def fn(a, b):
        return torch.where(a > 0, a, b)

    def job():
        function = torch.compile(fn, backend="accel", options={"strict": True})
        huge = torch.ones(1).expand(1 << 28)
        with pytest.raises((RuntimeError, MemoryError), match=r"(?i)alloc|memory"):
            function(huge[:, None], huge[None])
        assert function(torch.ones(2, 1), torch.ones(1, 2)).equal(torch.ones(2, 2))

    assert exit_codes(job) == [0]


def test_scratch_space_that_cannot_be_had_raises():
    x = torch.randn(1 << 23)

    def job():
        function = torch.compile(lambda x: x.topk(1 << 22).values[-1] * 2, backend="accel")
        with traced() as trace:
            want = function(x)
        limits, pages = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm").read_text()
        used = int(pages.split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), limits[1]))
        with pytest.raises((RuntimeError, MemoryError), match=r"(?i)alloc|memory"):
            function(x)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert trace.ran
        assert function(x) == want

    if sys.platform != "linux":
        pytest.skip("only Linux enforces a limit on address space")
    assert exit_codes(job) == [0]


def test_tensors_without_memory_reach_no_kernel():
    def job():
        function = torch.compile(lambda x: (x * 2).amax(-1), backend="accel")
        assert function(torch.ones(2, 3)).tolist() == [2, 2]
        assert function(torch.ones(2, 3, device="meta")).shape == (2,)
        with FakeTensorMode():
            assert function(torch.ones(2, 3)).shape == (2,)

    assert exit_codes(job) == [0]


LOOKUPS = {
    "gather": lambda x, i: x.gather(1, i[None].expand(6, -1)).amax(-1),
    "index": lambda x, i: x[i].amax(-1),
    "embedding": lambda x, i: F.embedding(i, x) * 2,
    "gather from a topk": lambda x, i: x.topk(6).values.gather(1, i[None].expand(6, -1)),
    "scatter": lambda x, i: x.scatter(1, i[None].expand(6, -1), 0.0),
}


@pytest.mark.parametrize("target", ["cpu", "triton", "nki"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_as_in_eager(name, target):
    fn, x = LOOKUPS[name], torch.randn(6, 6)
    with running_on(target) as options, traced() as trace:
        function = torch.compile(fn, backend="accel", options=options)
        for last in (5, 6, -1, -6, -7, 1 << 32, 1 << 62, -(1 << 63), 2):
            index = torch.tensor([0, 3, last])
            try:
                want = fn(x, index)
            except (IndexError, RuntimeError) as error:
                with pytest.raises(type(error)):
                    function(x, index)
            else:
                assert function(x, index).equal(want)
    assert target == "nki" or (trace.ran and not trace.fallbacks)
