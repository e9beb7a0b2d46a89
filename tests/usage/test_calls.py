"""What one call may and may not keep for the next."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from accel_backend.runtime import cache
from tests.harness import check, traced


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def block(x, up, down):
    hidden = F.linear(x, up).relu()
    return hidden, F.linear(hidden, down).topk(3).values, torch.zeros(3)


def block_inputs():
    return torch.randn(8, 32), torch.randn(64, 32), torch.randn(40, 64)


def test_a_later_call_never_overwrites_a_result():
    function, calls = torch.compile(block, backend="accel"), [block_inputs() for _ in range(4)]
    with traced() as trace:
        for result in function(*calls[0]):
            result.fill_(7)  # nor does a caller's write reach a later result
        results = [function(*inputs) for inputs in calls]
    close(results, [block(*inputs) for inputs in calls])
    assert trace.ran


def test_a_call_keeps_no_tensor_alive():
    function = torch.compile(block, backend="accel")
    function(*block_inputs())
    inputs = block_inputs()
    watched = [weakref.ref(t.untyped_storage()) for t in (*inputs, *function(*inputs))]
    del inputs
    assert not any(storage() is not None for storage in watched)


@pytest.mark.parametrize("rows", [1, 96])
def test_a_changed_weight_is_seen_however_it_was_written(rows):
    layer, x = torch.nn.Linear(128, 256).requires_grad_(False), torch.randn(rows, 128)

    def fn(x):
        return layer(x).relu(), layer(-x).amax(-1)

    function = torch.compile(fn, backend="accel")
    writes = [
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data.mul_(-1),
        lambda: layer.weight.data[200, 77:78].fill_(50),
        lambda: layer.weight.numpy().__setitem__((3, 5), -40),
        lambda: setattr(layer.weight, "data", torch.randn(256, 128)),
    ]
    with traced() as trace:
        for write in writes:
            write()
            for _ in range(3):
                close(function(x), fn(x))
    assert trace.ran


def pool(hidden, mask, weight):
    pooled = torch.where(mask[..., None], hidden, -torch.inf).amax(1)
    return F.linear(pooled, weight).softmax(-1).topk(4).values


def pool_calls(*sizes):
    weight = torch.randn(24, 32) / 6
    return [(torch.randn(b, n, 32), torch.rand(b, n) < 2, weight) for b, n in sizes]


def test_new_sizes_build_nothing_within_a_regime(empty_cache):
    first, *others = pool_calls((20, 33), (21, 35), (27, 34), (23, 47), (30, 61))
    for tensor in first[:2]:
        torch._dynamo.mark_dynamic(tensor, [0, 1])
    function = torch.compile(pool, backend="accel", options={"strict": True})
    with traced() as trace:
        close(function(*first), pool(*first))
        built = cache.entries().keys()
        for inputs in others:
            close(function(*inputs), pool(*inputs))
    assert len(trace.plans) == 1
    assert cache.entries().keys() == built


def test_nki_specialises_once_for_each_size():
    trace = check(pool, *pool_calls((3, 5), (4, 6), (3, 5), (4, 6)), target="nki", dynamic=True)
    assert len(trace.plans) == 2


def test_inference_mode():
    function, inputs = torch.compile(block, backend="accel"), block_inputs()
    with torch.inference_mode(), traced() as trace:
        for arguments in (inputs, [tensor.clone() for tensor in inputs]):
            results = function(*arguments)
            close(results, block(*inputs))
            assert all(result.is_inference() for result in results)
    assert trace.ran
