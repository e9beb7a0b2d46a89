"""The loads and the checks of `memory.h`, at their edges."""

import ctypes
import mmap

import pytest
import torch

from tests.cpu.regimes import run, whole
from tests.direct import capture, planned

PROT_NONE = 0


def before_a_guard_page(x):
    """A copy of the vector, past whose end any read would end the process."""
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, PROT_NONE) == 0
    return memory[mmap.PAGESIZE - x.nbytes : mmap.PAGESIZE].view(x.dtype).copy_(x)


@pytest.mark.parametrize("has_half_the_lanes", [False, True])
def test_part_of_a_vector_is_read_and_no_more(has_half_the_lanes, instructions):
    dtypes = [torch.int8, torch.bfloat16, torch.float32, torch.int64]
    total = torch.float64 if has_half_the_lanes else torch.float32

    def fn(*vectors):
        return [sum(x.to(total) * 8**number for number, x in enumerate(vectors))]

    examples = [torch.ones(40, dtype=dtype) for dtype in dtypes]
    compiled = planned(capture(fn, examples, dynamic=True), examples, "cpu")
    assert len(compiled.plan.launches) == 1 and not compiled.fallbacks
    for length in range(2, 34):
        vectors = [before_a_guard_page(whole((length,)).to(dtype)) for dtype in dtypes]
        assert torch.equal(compiled(*vectors)[0], fn(*vectors)[0]), length


def test_an_index_is_checked_in_all_its_bits(instructions):
    def fn(x, index):
        return [x.gather(0, index) + 1]

    x, index = whole((100,)), torch.randint(100, (37,))
    assert "narrowed_in_range(" in run(fn, [x, index])
    compiled = planned(capture(fn, [x, index]), [x, index], "cpu")
    for stray in (100, -1, 2**31, 2**32 + 5, -(2**32)):
        for place in (0, 13, 36):
            with pytest.raises(IndexError):
                compiled(x, index.index_fill(0, torch.tensor(place), stray))
