"""Optimisers, and the `_foreach` operators that they are written in."""

import pytest
import torch

from tests.casekit import difference
from tests.direct import capture, planned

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
