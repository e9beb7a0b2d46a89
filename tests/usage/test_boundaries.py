"""Where kernels meet eager: what tracing predicted may not be what arrives."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel_backend import UnsupportedError
from accel_backend.errors import BuildError
from accel_backend.frontend import complaints, supply
from accel_backend.planning.fx import from_fx
from accel_backend.planning.plan import Call, Check, Launch, Plan, Variable
from accel_backend.runtime.checks import NotAsTraced
from accel_backend.runtime.eager import ordered_topk
from accel_backend.runtime.host import Host
from tests.direct import capture
from tests.harness import check, explain, running_on, traced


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


@pytest.fixture
def ir(monkeypatch):
    """Compiles for the IR interpreter, with reductions split in two launches."""
    monkeypatch.setattr(complaints, "_warned", set())
    with running_on("loops") as options:
        yield lambda fn, strict=False, **settings: torch.compile(
            fn, backend="accel", options=options | {"strict": strict}, **settings
        )


def masked(x, mask, target):
    return (x[mask] - target).square().sum()


def shape_alone(x, mask, target):
    return torch.ones_like(x[mask]) + target


def counted(x, mask, target):
    count = mask.sum().item()
    torch._check(count == 4)
    return target * count


@pytest.mark.parametrize("fn", [masked, shape_alone, counted])
def test_a_size_from_the_data_is_asserted_at_each_call(fn, ir):
    function, x, target = ir(fn, fullgraph=True), torch.arange(6.0), torch.ones(4)
    with traced() as trace:
        assert function(x, x < 4, target).equal(fn(x, x < 4, target))
    assert trace.ran
    for count in (2, 6, 0):
        with pytest.raises(RuntimeError, match="assertion failed"):
            function(x, x < count, target)


LIES = {
    "shape": lambda x: x[:2].clone(),
    "type": lambda x: x.double(),
    "dimensions": lambda x: x[None].clone(),
}


@torch.library.custom_op("boundaries::liar", mutates_args=())
def liar(x: torch.Tensor, about: str) -> torch.Tensor:
    return x.T.contiguous().T if about == "strides" else LIES[about](x)


liar.register_fake(lambda x, about: torch.empty_like(x))


@pytest.mark.parametrize("about", LIES)
def test_an_operator_that_returns_something_else_than_it_said(about, ir):
    def fn(x):
        return (liar(x + 1, about) * 2).amax(-1)

    x = torch.randn(40, 9)
    with pytest.warns(UserWarning, match=r"boundaries.liar at .*py:\d+ gave .*predicted float32"):
        torch.testing.assert_close(ir(fn)(x), fn(x))
    with pytest.raises(UnsupportedError, match="liar"):
        ir(fn, strict=True)(x)


def test_other_strides_than_predicted_only_cost_a_copy():
    def fn(x):
        return (liar(x, "strides") * 2).amax(-1)

    check(fn, (torch.randn(4, 9),), target="cpu", eager=["boundaries.liar"])


@pytest.mark.parametrize(
    "gradient",
    [
        lambda like: torch._efficientzerotensor(like.shape),
        lambda like: torch._neg_view(torch.ones_like(like)),
        lambda like: torch.complex(like, like).detach().conj().imag,
    ],
)
def test_a_gradient_whose_memory_does_not_hold_its_values(gradient):
    def fn(x):
        return (x * 2).tanh()

    x = torch.randn(4, 50, requires_grad=True)
    with traced() as trace:
        y = torch.compile(fn, backend="accel", options={"strict": True})(x)
        for _ in range(2):
            found = torch.autograd.grad(y, x, gradient(y), retain_graph=True)
            torch.testing.assert_close(found, torch.autograd.grad(fn(x), x, gradient(y)))
    assert len(trace.ran) == 3


effects = []


@torch.library.custom_op("boundaries::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    effects.append(len(effects))
    return x.clone()


note.register_fake(torch.empty_like)


def eventful(x, state):
    top = note((x * torch.rand_like(x)).softmax(-1)).sort().values[:, -3:]
    state.add_(1)
    return note(top.sum(-1) + x.amax()) * torch.rand(4), x.sort().indices[:, :2]


@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_kernel_rejected_at_a_launch_loses_and_repeats_nothing(good_calls, ir):
    x, load, launches = torch.randn(4, 300), supply.load_kernels, []

    def outcome(function):
        torch.manual_seed(0)
        effects.clear()
        state = torch.zeros(3)
        return [function(x, state) for _ in range(good_calls + 2)], state, len(effects)

    def rejecting(launcher):
        def launch(*args):
            launches.append(launcher)
            if len(launches) > rejected:
                raise BuildError("planted")
            return launcher(*args)

        return launch

    with traced() as trace:
        ir(eventful)(x, torch.zeros(3))
    count, want = len(trace.ran), outcome(eventful)
    assert count > 5
    spoiled = mock.patch.object(
        supply, "load_kernels", lambda p: {k: rejecting(v) for k, v in load(p).items()}
    )
    for place in range(count) if good_calls == 0 else [count // 2]:
        rejected = good_calls * count + place
        torch._dynamo.reset(), launches.clear(), complaints._warned.clear()
        with spoiled, pytest.warns(UserWarning, match="could not be built: planted"):
            torch.testing.assert_close(outcome(ir(eventful)), want)
        assert len(launches) == rejected + 1


def test_a_launch_may_write_into_an_input():
    graph, cpu = from_fx(capture(lambda x: [x.add_(1)], [torch.zeros(3)])), torch.device("cpu")
    given, written, output = (operation.name for operation in graph)
    old, new = (
        Variable(n, torch.float32, (3,), (1,), of) for n, of in (("0", given), [written] * 2)
    )
    launch = Launch("add", "cpu", cpu, "", "", (old,), (), (new,), ())
    plan = Plan(graph, (Check(old, cpu, is_written=True), launch, Call(output)), lowered=(written,))
    failures = []

    def rejected(x):
        raise BuildError("planted")

    for launcher in (lambda x: [x.add_(1)], rejected):
        host = Host(plan, {launch: launcher}, False, lambda _, error: failures.append(type(error)))
        for x in (torch.zeros(3), torch.zeros(6)[::2]):
            assert host.function()([x])[0] is x and x.tolist() == [1, 1, 1]
    assert failures == [NotAsTraced, BuildError, NotAsTraced]


@pytest.mark.parametrize("largest", [True, False])
def test_a_topk_left_to_eager_keeps_the_order_of_kernels(largest):
    for x in (torch.randn(5, 40), torch.randint(4, (5, 40)), torch.randn(5, 40).log()):
        want = [each[:, :3] for each in x.sort(descending=largest, stable=True)]
        torch.testing.assert_close(ordered_topk(x, 3, 1, largest), want, equal_nan=True)


def test_a_topk_left_to_eager_on_a_neuron_device_stays_a_topk():
    x = mock.Mock(device=torch.device("xla"))
    with mock.patch("torch.topk") as topk:
        assert ordered_topk(x, 3) is topk.return_value
    assert not x.sort.called


def test_logging_changes_nothing(caplog):
    def fn(x):
        return F.pad(x, (0, -x.shape[1] % 8), value=-torch.inf).unflatten(1, (-1, 8)).amax(2)

    with caplog.at_level(logging.INFO, "accel_backend"):
        check(
            fn, *((torch.randn(2, n),) for n in (4, 12, 13)), target="ir", dynamic=None, eager=None
        )
    assert "graph planned" in caplog.text


def test_a_plan_is_made_again_far_from_its_sizes():
    calls = [(torch.randn(rows, 5),) for rows in (20, 30, 5000, 25)]
    assert len(check(lambda x: x.softmax(0), *calls, target="cpu", dynamic=True).plans) == 2
