import itertools

import pytest
import torch

import accel_backend
from accel_backend import register_rule
from tests.harness import check, explain

_numbers = itertools.count()


def new_operator(fake=lambda x, shift: torch.empty_like(x)):
    def shifted(x: torch.Tensor, shift: float) -> torch.Tensor:
        return fake(x, shift).copy_(x + shift)

    op = torch.library.custom_op(f"tests::shifted{next(_numbers)}", shifted, mutates_args=())
    op.register_fake(fake)
    return op


def test_without_a_rule_the_operator_falls_back():
    op = new_operator()
    (fallback,) = explain(lambda x: op(x, 1.0).topk(2), torch.randn(3, 9)).fallbacks
    assert fallback.op.startswith("tests.shifted")


@pytest.mark.parametrize("naming", ["definition", "packet", "overload"])
def test_with_a_rule_it_fuses(naming):
    op = new_operator()
    packet = getattr(torch.ops.tests, op._name)
    named = {"definition": op, "packet": packet, "overload": packet.default}[naming]
    register_rule(named)(lambda x, shift: x + shift)
    trace = check(lambda x: op(x, 1.5).topk(2), (torch.randn(3, 9),), target="ir")
    assert len(trace.ran) == 1


def test_gradients_come_from_the_operators_own_formula():
    op = new_operator()
    op.register_autograd(lambda ctx, grad: (3 * grad, None))
    register_rule(op)(lambda x, shift: x + shift)
    x = torch.randn(3, 9, requires_grad=True)
    check(lambda x: op(x, 1.5).amax(-1), (x,), target="ir", grad=True)


def test_a_rule_may_write_to_its_own_tensors_and_see_dynamic_sizes():
    op = new_operator()
    register_rule(op)(lambda x, shift: x.reshape(-1).clone().add_(shift).view(x.shape))
    calls = [(torch.randn(n, 9),) for n in (3, 5)]
    trace = check(lambda x: op(x, 1.5).topk(2), *calls, target="ir", dynamic=True)
    assert len(trace.plans) == 1


def test_a_rule_may_decline():
    op = new_operator()
    register_rule(op)(lambda x, shift: x + shift if shift > 0 else NotImplemented)
    trace = check(
        lambda x: op(op(x, 1.0), -2.0).topk(2), (torch.randn(9),), target="ir", eager=None
    )
    assert len(trace.fallbacks) == 1


def test_the_result_is_new_memory_with_the_operators_strides():
    op = new_operator(lambda x, shift: x.new_empty(x.shape))
    register_rule(op)(lambda x, shift: x + shift if shift else x)
    x = torch.randn(4, 6)
    check(lambda x: (op(x, 1.0), op(x, 2.0).view(-1)), (x.T,), target="ir")
    assert torch.compile(lambda x: op(x, 0.0), backend="accel")(x).data_ptr() != x.data_ptr()


def test_a_rule_that_gives_another_shape_is_an_error():
    op = new_operator()
    register_rule(op)(lambda x, shift: x.sum(-1))
    with pytest.raises(Exception, match=r"the rule for tests.shifted\d+.default returns"):
        accel_backend.explain(lambda x: op(x, 1.0), torch.randn(3, 9))


def test_an_aten_operator_without_a_rule_can_get_one(monkeypatch):
    monkeypatch.setattr("accel_backend.frontend.user_rules._rules", {})
    register_rule(torch.ops.aten.hypot)(lambda a, b: (a * a + b * b).sqrt())
    check(lambda a, b: torch.hypot(a, b).topk(2), (torch.randn(9), torch.randn(9)), target="ir")


@pytest.mark.parametrize("op", [torch.relu, "aten::relu", torch.ops.aten.relu_])
def test_only_a_functional_operator_can_have_a_rule(op):
    with pytest.raises(TypeError, match="register_rule takes an operator"):
        register_rule(op)
