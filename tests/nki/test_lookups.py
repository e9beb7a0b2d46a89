"""Lookups of single elements, which a small table serves on chip."""

import pytest
import torch

from tests.nki.kernels import CONDITIONS, SOME_SLOW, check, conditions, whole


def bytes_through_a_table():
    return (lambda table, x: table[x.long()].sum(1)), whole(256), whole(140, 48).byte()


def scan_of_quantised_codes():
    def fn(tables, codes):
        books = torch.arange(tables.shape[1])
        return tables[:, books, codes.long()].sum(-1).topk(3)

    return fn, whole(5, 4, 16), torch.randint(16, (70, 4), dtype=torch.uint8)


def gather_of_wide_integers():
    return (
        (lambda x, i: x.gather(1, i)),
        torch.randint(2**40, (130, 9)),
        torch.randint(9, (130, 20)),
    )


@pytest.mark.parametrize("condition", SOME_SLOW)
@pytest.mark.parametrize(
    "program", [bytes_through_a_table, scan_of_quantised_codes, gather_of_wide_integers]
)
def test_equals_eager(program, condition):
    with conditions(**CONDITIONS[condition]):
        (kernel,) = check(*program(), exact=True).kernels
    assert "nc_n_gather" in kernel.source
    assert "offsets0" not in kernel.source  # of an indirect transfer


def test_a_gather_from_a_result_that_bounds_made_narrower():
    def fn(x, y):
        values, places = ((x // 3).topk(2, -2).values + y).topk(2, 1)
        return values - places.slice_scatter(places.narrow(2, 0, 1), 2, 1)

    check(fn, torch.rand(6, 6, 2) < 0.5, torch.rand(6, 2, 1) < 0.5, exact=True)
