"""Scatters against eager: with repeated indices, on two cores, and in rolled loops."""

from functools import partial

import pytest
import torch

from lowering.targets.nki import planning
from tests.nki.kernels import (
    CONDITIONS,
    SOME_SLOW,
    awkward,
    check,
    conditions,
    slow_but,
    whole,
    wide,
)


def reduced(how, base, values):
    def fn(base, rows, values):
        return base.scatter_reduce(0, rows[:, None].expand_as(values), values, how)

    rows = torch.randint(len(base), (len(values),))
    rows[torch.rand(len(rows)) < 0.5] = 3
    return fn, base, rows, values


def in_place(write, target, *args):
    def fn(target, *args):
        write(target, *args)
        return args[0] + 1

    return fn, target, *args


SCATTERS = {
    "sum": lambda: reduced("sum", whole(700, 30), awkward(650, 30)),
    "sum of int64": lambda: reduced("sum", wide(700, 3), wide(650, 3)),
    "few sums": lambda: reduced("sum", whole(150, 9), awkward(2560, 9)),
    "few sums of int64": lambda: reduced("sum", wide(150, 2), wide(2560, 2)),
    "pieces joined": lambda: (
        lambda x, y: torch.cat([x + 1, y], 1),
        whole(130, 301),
        whole(130, 17),
    ),
    "maximum": lambda: reduced("amax", whole(700, 30), awkward(300, 30)),
    "minimum of int64": lambda: reduced("amin", wide(700, 3), wide(300, 3)),
    "maximum of a prime count": lambda: reduced("amax", whole(700, 2), awkward(521, 2)),
    "product": lambda: reduced("prod", whole(700, 3), whole(512, 3).sign()),
    "sum in batches": lambda: reduced("sum", whole(1100, 2), awkward(2560, 2)),
    "sum of int32 in batches": lambda: reduced(
        "sum", *(wide(n, 1, dtype=torch.int32) for n in (1100, 2560))
    ),
    "marks": lambda: (
        lambda x, i, j: (x + 1).index_put((i, j), torch.tensor(0.5)),
        *(whole(70, 4700), torch.randint(70, (1280,)), torch.randint(20, (1280,))),
    ),
    "last wins": lambda: (
        lambda x, i, y: x.index_put((i,), y),
        *(whole(700, 5), torch.randint(40, (3, 150)), whole(3, 150, 5)),
    ),
    "within rows": lambda: (
        lambda i, y: torch.zeros(len(i), 2000).scatter_add(1, i, y),
        *(torch.randint(9, (300, 40)), whole(300, 40)),
    ),
    "in place": lambda: in_place(
        torch.Tensor.index_add_, whole(700, 30), 0, torch.randint(9, (650,)), whole(650, 30)
    ),
    "slice in place": lambda: in_place(
        lambda x, y: x[:, 2:32].add_(y), whole(650, 100), whole(650, 30)
    ),
}


@pytest.mark.parametrize("condition", SOME_SLOW)
@pytest.mark.parametrize("name", slow_but(SCATTERS, "sum", "maximum", "last wins", "in place"))
def test_scatter(name, condition):
    with conditions(**CONDITIONS[condition]):
        report = check(*SCATTERS[name](), exact=True)
    source = "".join(kernel.source for kernel in report.kernels)
    assert ("oob_mode.skip" in source) != (name in ("slice in place", "pieces joined"))
    assert "few" not in name or condition != "plain" or "tally(" in source


@pytest.mark.parametrize("cores", slow_but([1, 2], 2))
@pytest.mark.parametrize(
    "name", slow_but(["marks", "sum in batches", "maximum", "minimum of int64", "product"], "marks")
)
def test_the_second_core_combines_into_a_spare_copy(name, cores, monkeypatch):
    monkeypatch.setattr(planning, "_with_spares", partial(with_spares_only, planning._with_spares))
    with conditions(cores=cores, width=None if name == "marks" else 4):
        report = check(*SCATTERS[name](), exact=True)
    assert any("merge_spare(" in kernel.source for kernel in report.kernels)


def with_spares_only(with_spares, estimates):
    found = with_spares(estimates)
    return [each for each in found if each.layout.has_spare] or found


def test_an_update_of_a_prime_length_is_not_made_in_place():
    (kernel,) = check(lambda x, y: x.add_(y), whole(20_011), whole(20_011), exact=True).kernels
    assert "return out0" in kernel.source
