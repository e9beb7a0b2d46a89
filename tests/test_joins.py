"""`cat`, `pad` and slice assignment, with pieces of any number and length."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, explain

pytestmark = pytest.mark.quick_on("ir")


def assigned(x, y):
    x = x.clone()
    x[:, 3:303] = y.neg()
    x[:, 1:600:2] += y
    x[:, -5:] = 7
    return x


JOINS = {
    "long and uneven": lambda x, y: torch.cat((x * 2, y.exp(), x[:, :1]), 1),
    "along the rows": lambda x, y: torch.cat((x[:, :300], y[:1], y + 1)),
    "many short": lambda x, y: torch.cat([x[:, n : 2 * n] + n for n in range(1, 9)], 1).amax(1),
    "padded and cut": lambda x, y: F.pad(x.abs(), (3, -40, 1, 2), value=-1.0),
    "assigned": assigned,
}


@pytest.mark.parametrize("fn", JOINS.values(), ids=JOINS)
def test_joins(target, fn):
    check(fn, (torch.randn(3, 701), torch.randn(3, 300)), target=target)


def test_a_growing_cache(target):
    calls = [(torch.randn(2, length, 16), torch.randn(2, 1, 16)) for length in (5, 6)]
    check(lambda past, new: torch.cat((past, new.exp()), 1), *calls, target=target, dynamic=True)


def test_many_small_pieces_are_left_to_eager():
    report = explain(lambda *pieces: torch.cat(pieces), *(torch.randn(n) for n in range(1, 40)))
    assert "small pieces" in report.fallbacks[0].reason
