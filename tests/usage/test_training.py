import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.models import MODELS
from tests.casekit import StableTopk
from tests.harness import check, traced


def gate(x, weight):
    return F.linear(x, weight).softmax(-1).topk(3).values


def gate_inputs():
    return torch.randn(12, 32).requires_grad_(), (torch.randn(16, 32) / 6).requires_grad_()


@pytest.mark.slow
def test_thirty_steps_with_a_varying_batch_end_at_eagers_weights():
    reference = MODELS["topk_sae"](True)[0].requires_grad_()
    model, untrained = copy.deepcopy(reference), reference.encoder.weight.detach().clone()
    batches = [torch.randn(int(rows), 24) for rows in torch.randint(8, 16, (30,))]

    def train(forward, parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            F.mse_loss(forward(batch)[0], batch).backward()
            optimizer.step()

    train(reference, reference.parameters())
    with traced() as trace:
        train(torch.compile(model, backend="accel", options={"strict": True}), model.parameters())
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    assert (model.encoder.weight - untrained).abs().max() > 0.01
    assert len(trace.ran) >= 2 * len(batches)
    assert len(trace.plans) <= 4  # forward and backward, for the first size and then for any


@pytest.mark.parametrize("placed", ["outside", "inside"])
def test_autocast(placed):
    autocast = torch.autocast("cpu", torch.bfloat16)

    def fn(x, weight):
        return F.linear(x, weight).relu().amax(-1)

    def observed(function):
        x, weight = (tensor.detach().requires_grad_() for tensor in inputs)
        result = function(x, weight)
        result.float().sum().backward()
        return result, x.grad, weight.grad

    inputs = gate_inputs()
    if placed == "inside":
        function = torch.compile(autocast(fn), backend="accel")
    else:
        function = autocast(torch.compile(fn, backend="accel"))
    with traced() as trace:
        got = observed(function)
    assert got[0].dtype == torch.bfloat16
    torch.testing.assert_close(got, observed(autocast(fn)), rtol=2e-2, atol=2e-2)
    assert trace.ran
    assert "aten.amax" not in trace.fallbacks


def test_activation_checkpointing_recomputes_the_selection():
    def fn(x, weight):
        return checkpoint(gate, x, weight, use_reentrant=False).square()

    trace = check(fn, gate_inputs(), target="cpu", grad=True)
    _, backward = trace.plans
    assert any("aten.topk" in launch.program.kernel.ops for launch in backward.launches)


def test_checkpointing_around_a_compiled_function():
    inputs, function = gate_inputs(), torch.compile(gate, backend="accel")
    with traced() as trace:
        got = torch.autograd.grad(checkpoint(function, *inputs, use_reentrant=False).sum(), inputs)
    with StableTopk():
        want = torch.autograd.grad(gate(*inputs).sum(), inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert trace.ran


def test_checkpointing_replays_random_numbers():
    def fn(x):
        return checkpoint(lambda x: F.dropout(x).amax(-1), x, use_reentrant=False)

    x, gradients = torch.rand(20, 6, requires_grad=True), []
    with traced() as trace:
        for function in (fn, torch.compile(fn, backend="accel")):
            torch.manual_seed(1)
            gradients += torch.autograd.grad(function(x).sum(), x)
    torch.testing.assert_close(*gradients)
    assert trace.ran
