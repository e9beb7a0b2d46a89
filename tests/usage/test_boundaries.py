"""Where kernels meet eager: what tracing predicted may not be what arrives."""

import pytest
import torch
from torch import nn

from tests.harness import check, explain, traced


@pytest.mark.parametrize("make", [lambda: nn.GroupNorm(2, 8), lambda: nn.LayerNorm(6)])
def test_a_norm_with_float32_parameters_keeps_float32_statistics(make):
    norm, x = make(), (30 + torch.randn(2, 8, 6)).bfloat16().requires_grad_()

    def gradients(function):
        return torch.autograd.grad(function(x * 1)[..., :3].exp().sum(), [x, *norm.parameters()])

    def fn(x):
        return norm(x * 2)

    with traced() as trace:
        found = gradients(torch.compile(fn, backend="accel", options={"strict": True}))
    torch.testing.assert_close(found, gradients(fn), rtol=2e-2, atol=2e-2)
    assert any("_norm" in op for kernel in trace.report.kernels for op in kernel.ops)


@pytest.mark.parametrize("sizes", [[3, 0, 4], [3, 4, 0]])
def test_an_empty_piece_of_a_split(sizes):
    def fn(x):
        return [(p.logsumexp(0), p.any(0), p.mean(0), p.T @ p[:, 0]) for p in x.split(sizes)]

    assert check(fn, (torch.rand(7, 4),), target="ir", eager=None).ran


def test_equal_results_have_memory_of_their_own():
    def fn(x):
        return [(x + 1).unsafe_split(2)[0] for _ in range(2)]

    first, second = torch.compile(fn, backend="accel")(torch.randn(4, 3))
    assert first.equal(second) and first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("step", [lambda x, table: x[x], lambda x, table: table[x]])
def test_a_chain_of_lookups(step):
    def fn(x, table):
        for _ in range(14):
            x = step(x, table)
        return x

    check(fn, (torch.randperm(50), torch.randperm(50)), target="ir")


def test_a_refused_fusion_is_reported_after_either_side_has_merged():
    def fn(x):
        peak = x.sum(1, True).amax(0, True)
        return (peak + torch.lgamma(peak) * x).amax(1).amin()

    assert "other work has to run between the two" in str(explain(fn, torch.rand(8, 16)))
