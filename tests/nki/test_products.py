"""Products whose factors are transposed on chip, grouped and integer products, and chains."""

import pytest
import torch
import torch.nn.functional as F

from tests.nki.kernels import CONDITIONS, INF, NAN, check, conditions, whole


def gathered_rows():
    return (lambda x, w, i: x[i] @ w), whole(50, 140), whole(140, 40), torch.randint(50, (130,))


def gathered_columns():
    def fn(x, w, i):
        return (x @ w[i].T).amax(1)

    return fn, whole(5, 140), whole(50, 140), torch.randint(50, (150,))


def int8_weights():
    def fn(x, w, steps):
        return F.linear(x, w.to(x.dtype)) * steps

    return fn, whole(9, 200, dtype=torch.bfloat16), whole(135, 200).char(), whole(135).bfloat16()


def depth_of_two_axes():
    def fn(x, w, steps):
        return F.linear(x, (w.float() * steps).flatten(1))

    return fn, whole(6, 160), whole(133, 5, 32).char(), whole(133, 5, 1)


def experts_in_any_order():
    def fn(x, w, chosen, tokens, weights):
        return (x[tokens, None] @ w[chosen]).squeeze(1) * weights

    w = whole(5, 140, 60)
    w[1, 0, 0], w[2, 1, 1] = NAN, INF  # which only their own rows may show
    rows = torch.randint(5, (150,)), torch.randint(40, (150,))
    return fn, whole(40, 140), w, *rows, whole(150, 1)


def experts_by_offsets():
    def fn(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends)

    ends = torch.tensor([3, 3, 140, 260], dtype=torch.int32)
    return fn, whole(260, 32).bfloat16(), whole(4, 48, 32).bfloat16(), ends


PROGRAMS = [
    *(gathered_rows, gathered_columns, int8_weights, depth_of_two_axes),
    *(experts_in_any_order, experts_by_offsets),
]


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_equals_eager(program, condition):
    with conditions(**CONDITIONS[condition]):
        kernel = check(*program(), exact=True).kernels[-1]
    assert ("keep_chosen" if "experts" in program.__name__ else "turn_into") in kernel.source
    assert kernel.inspect("trn1").estimated_seconds > 0
