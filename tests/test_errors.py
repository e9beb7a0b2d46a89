"""Bad input that tracing lets through, so that it is up to accel to raise as eager does."""

import pytest
import torch
import torch.nn.functional as F

from tests.direct import capture, planned
from tests.harness import running_on, traced

# Each takes a float32 tensor of shape [3, 5].
REJECTED = {
    "topk of booleans": lambda x: (x > 0).topk(2),
    "product of two types": lambda x: x @ x.T.double(),
    "fill too large for float16": lambda x: x.half().masked_fill(x > 0, -1e9),
    "fill too large for int8": lambda x: x.char().masked_fill(x > 0, (x > 0).sum() + 300),
    "bound too large for float16": lambda x: x.half().clamp(max=1e9),
    "bound too large for bfloat16": lambda x: x.bfloat16().clamp_min(torch.finfo().min),
    "bound too large for float32": lambda x: F.hardtanh(x, -1e39, 1e39),
    "bound too large for int8": lambda x: x.char().clamp(-200, 200),
    "alpha too large for float16": lambda x: x.half().add(x.half(), alpha=70_000),
    "alpha too large for int8": lambda x: x.char().addmm(
        x.char(), x.new_ones(5, 5).char(), alpha=200
    ),
    "value too large for int8": lambda x: x.char().addcmul(x.char(), x.char(), value=200),
    "slope too large for float32": lambda x: F.leaky_relu(x, 1e39),
    "range too large for float32": lambda x: x.histc(4, -1e39, 1e39),
    "layer norm with a narrower weight": lambda x: F.layer_norm(x, (5,), x[0].half()),
    "layer norm with two types": lambda x: F.layer_norm(x.half(), (5,), x[0], x[1].half()),
    "group norm with a wider weight": lambda x: F.group_norm(x, 1, x[0].double()),
    "batch norm with wider statistics": lambda x: F.batch_norm(x, *x[:2].double().abs()),
    "integers divided by zero": lambda x: x.int() // 0,
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_eager_rejects_raises_its_error(name):
    fn, x = REJECTED[name], torch.randn(3, 5)
    with pytest.raises(RuntimeError) as expected:
        fn(x)
    compiled = planned(capture(lambda x: [fn(x)], [x], functional=True), [x], "ir")
    with pytest.raises(expected.type) as raised:
        compiled(x)
    assert str(raised.value) == str(expected.value)


# Each takes a tensor of shape [4, 6] and two indices, for which there is room below 4.
LOOKUPS = {
    "plain": lambda x, at: x[at],
    "scatter": lambda x, at: x.scatter(0, at[:, None].expand(2, 6), 0),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None].expand(2, 6), x),
    "expanded": lambda x, at: x[0].expand(4, 6)[at],
    "expanded, then computed": lambda x, at: F.embedding(at, x[:1].expand(4, 6) * 2).amax(1),
    "expanded, then reshaped": lambda x, at: x[0].expand(2, 2, 6).reshape(4, 6).index_select(0, at),
    "constant": lambda x, at: torch.ones_like(x).gather(0, at[:, None]),
    "one of two indices": lambda x, at: x[:, :1].expand(4, 4)[at.clamp(max=3), at],
    "one row": lambda x, at: x[:1].index_select(0, (at > 3).long()),
}


@pytest.mark.quick_on("ir", "cpu")
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises(name, target):
    fn, x, good = LOOKUPS[name], torch.randn(4, 6), torch.tensor([3, 0], dtype=torch.int32)
    compiled = planned(capture(lambda x, at: [fn(x, at.long())], [x, good]), [x, good], target)
    assert not compiled.fallbacks
    assert compiled(x, good)[0].equal(fn(x, good.long()))
    with pytest.raises(IndexError):
        compiled(x, good + 1)


def test_an_index_out_of_range_in_a_broadcast_argument_raises():
    table, at = torch.randn(6).expand(4, 6), torch.tensor([3, 4])
    compiled = planned(capture(lambda x, at: [x[at]], [table, at]), [table, at], "ir")
    assert not compiled.fallbacks
    with pytest.raises(IndexError):
        compiled(table, at)


def test_k_that_outgrows_a_dynamic_row_raises():
    with running_on("ir") as options, traced() as trace:
        compiled = torch.compile(
            lambda x: x.topk(6), backend="accel", options=options, dynamic=True
        )
        compiled(torch.randn(3, 9))
        with pytest.raises(RuntimeError, match="range"):
            compiled(torch.randn(3, 5))
    assert trace.ran


@pytest.mark.parametrize(
    ("fn", "dtype", "outgrown"),
    [
        pytest.param(lambda x, n: x % n, torch.uint8, 256, id="divisor that wraps to zero"),
        pytest.param(lambda x, n: x // (n - 2), torch.int32, 2, id="divisor of zero"),
        pytest.param(lambda x, n: x.masked_fill(x > 1, n), torch.int8, 200, id="int8 fill"),
        pytest.param(lambda x, n: x.masked_fill(x > 1, n), torch.half, 70_000, id="float16 fill"),
        pytest.param(lambda x, n: x.clamp(max=n), torch.int16, 40_000, id="int16 bound"),
        pytest.param(lambda x, n: x.clamp(max=n), torch.half, 70_000, id="float16 bound"),
    ],
)
def test_a_dynamic_integer_that_outgrows_its_type_raises(fn, dtype, outgrown):
    x = torch.arange(9).to(dtype)
    with running_on("ir") as options, traced() as trace:
        compiled = torch.compile(fn, backend="accel", options=options, dynamic=True)
        assert compiled(x, 7).equal(fn(x, 7))
        with pytest.raises(RuntimeError, match=r"overflow|ZeroDivision"):
            compiled(x, outgrown)
    assert trace.ran
