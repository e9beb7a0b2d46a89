"""PyTorch's own samples and error inputs, for every operator that has a rule.

By default each operator gets a seeded handful; `--slow` runs every sample in every type.
"""

import contextlib
import random
from collections import Counter
from functools import cache, partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lowering.ir.dtypes import HALVES, NAMES
from lowering.rules import RULES
from lowering.rules.registry import aten
from tests.casekit import StableTopk, difference
from tests.direct import capture, planned
from tests.harness import INTERPRETED

# Entries of op_db that reach a rule under another name, or through several rules.
SPELLINGS = {
    "__getitem__", "__rsub__", "__rdiv__", "argsort", "cdist", "chunk", "einsum", "log_softmax",
    "matmul", "softmax", "square", "take_along_dim", "to", "bool", "char", "bfloat16", "half",
    "long", "linalg.vector_norm", "nn.functional.batch_norm",
    "nn.functional.cross_entropy", "nn.functional.linear",
    "nn.functional.max_pool2d", "nn.functional.max_pool3d", "__rpow__", "__rmod__",
    "nn.functional.nll_loss", "nn.functional.normalize", "nn.functional.rms_norm",
    "torch.ops.aten._safe_softmax.default",
}  # fmt: skip
# The values of the first three are undefined. The others share only a name with a rule.
LEFT_OUT = ("empty", "empty_like", "new_empty", "round.decimals", "masked.", "nn.functional.unfold")
LEFT_OUT += ("sparse.", "bmm.triton", "nn.functional.silu.complex", "as_strided_scatter")
LEFT_OUT += ("nn.functional.batch_norm.without_cudnn",)
LEFT_OUT += ("bincount",)  # no sample asserts its length
RULE_NAMES = {op.overloadpacket.__name__ for op in RULES if op.namespace == "aten"}
OPERATORS = {
    info.full_name: info
    for info in op_db
    if info.name in SPELLINGS or info.name.removeprefix("nn.functional.") in RULE_NAMES
    if not info.full_name.startswith(LEFT_OUT)
}
# On a real target each kernel has to be built, so the quick run keeps to these.
CENTRAL = ("topk", "amax", "max.reduction_with_dim", "argmin", "where", "masked_fill", "addmm")
CENTRAL += ("matmul", "softmax", "sum", "gather", "scatter", "cat", "sort")
NUMBERS = (True, 0, 1, 2, 3, 4, -1, -2, 7, 300, 2**40, 0.5, -0.5, 2.0, 0.1, 1e30, torch.nan)


def as_function(info, sample):
    """The call as a function of its tensors. Views are copied, so that a kernel reads them."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def fn(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        results = tree_leaves(info.op(first, *args, **kwargs))
        if info.name == "kthvalue":  # eager may name any of several equal values
            results = results[:1]
        return [x.clone() if x._is_view() or any(x is t for t in tensors) else x for x in results]

    return fn, [x for x in leaves if isinstance(x, torch.Tensor)]


def reference(fn, tensors):
    with StableTopk():
        return fn(*tensors)


def is_as_close_to_float64(fn, tensors, got, want):
    """Eager rounds some partial results to half precision, which a kernel need not imitate."""
    exact = reference(fn, [x.double() if x.is_floating_point() else x for x in tensors])
    rounded = [torch.empty_like(w).copy_(e) for e, w in zip(exact, want)]
    return not difference(got, rounded)


def traceable(fn, tensors):
    try:
        return capture(fn, tensors)
    except Exception:  # torch.compile would break the graph here, and never ask the backend
        return None


def outcome(info, sample, target):
    """Compares one call with eager, and says what computed it."""
    fn, tensors = as_function(info, sample)
    if not (module := traceable(fn, tensors)):
        return "untraceable"
    compiled = planned(module, tensors, target)
    ops = {op for launch in compiled.plan.launches for op in launch.program.kernel.ops}
    if not ops or (compiled.fallbacks and ops == {"aten.clone"}):
        return "eager"
    try:
        want = reference(fn, tensors)
    except (RuntimeError, IndexError, TypeError) as error:
        with pytest.raises(type(error)):
            compiled(*tensors)
            pytest.fail(f"eager raises {error}\n{sample.summary()}\n{compiled}")
        return "raises"
    got = compiled(*tensors)
    if fault := difference(got, want):
        is_half = any(x.dtype in HALVES for x in (*tensors, *want))
        assert is_half and is_as_close_to_float64(fn, tensors, got, want), (
            f"{fault}\n{sample.summary()}\n{compiled}"
        )
    return "partly" if compiled.fallbacks else "kernels"


@cache
def dtypes_of(name):
    return [dtype for dtype in NAMES if OPERATORS[name].supports_dtype(dtype, "cpu")]


def samples_of(name, dtype):
    """op_db seldom passes a Python number, which is all that some rules take."""
    info = OPERATORS[name]
    samples = list(info.sample_inputs("cpu", dtype))
    x = torch.testing.make_tensor(3, 5, dtype=dtype, device="cpu")
    if isinstance(info, BinaryUfuncInfo) and info.supports_rhs_python_scalar:
        samples += [SampleInput(x, number, **samples[0].kwargs) for number in NUMBERS]
    if name.startswith("nn.functional.max_pool"):  # over a thousand, of which half ask for indices
        samples = [each for each in samples if not each.kwargs["return_indices"]][::7]
    if name == "index_put":
        places = [torch.rand(3, 5) < 0.5, torch.rand(3) < 0.5, torch.tensor([2, -3])]
        samples += [SampleInput(x, (each,), x[0, 0].clone()) for each in places]
    return samples


def check_some_samples(name, target, wanted):
    chooser, ran = random.Random(name), 0
    dtypes = chooser.sample(dtypes_of(name), len(dtypes_of(name)))
    for dtype in dtypes + [torch.float32] * (torch.float32 in dtypes):
        samples = samples_of(name, dtype)
        chooser.shuffle(samples)
        outcomes = (outcome(OPERATORS[name], sample, target) for sample in samples)
        ran += any(each in ("kernels", "partly") for each in islice(outcomes, 30))
        if ran == wanted:
            return
    assert ran, "no sample ran in a kernel"


@pytest.mark.parametrize("name", OPERATORS)
def test_some_samples_in_the_interpreter(name):
    check_some_samples(name, "ir", wanted=1)


@pytest.mark.quick_on("loops", "cpu", "triton", "nki")
@pytest.mark.parametrize("name", CENTRAL)
def test_some_samples(name, target):
    check_some_samples(name, target, wanted=4 if target in INTERPRETED else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_all_samples(name, target, record_property):
    if target == "nki" and name.endswith("with_dtype"):
        pytest.skip("every sample is in float64, which the chip lacks")
    info = OPERATORS[name]
    samples = (sample for dtype in dtypes_of(name) for sample in samples_of(name, dtype))
    outcomes = Counter(outcome(info, sample, target) for sample in samples)
    for dtype in NAMES.keys() - set(dtypes_of(name)):  # eager rejects these
        rejected = []
        with contextlib.suppress(RuntimeError, ValueError, TypeError):  # no sample can be made
            rejected += islice(info.sample_inputs("cpu", dtype), 4)
        outcomes.update(outcome(info, sample, target) for sample in rejected)
    record_property("outcomes", dict(outcomes))
    assert outcomes["kernels"] or outcomes["partly"], outcomes


def test_error_inputs_that_tracing_lets_through():
    """Tracing rejects most of them, and accel never sees those. The rest must raise when run."""
    planned_for = set()
    for info in (info for info in OPERATORS.values() if info.error_inputs_func):
        for error in info.error_inputs("cpu"):
            fn, tensors = as_function(info, error.sample_input)
            if "out" in error.sample_input.kwargs or not (module := traceable(fn, tensors)):
                continue
            try:
                fn(*tensors)  # op_db lists a few that eager accepts
            except error.error_type:
                compiled = planned(module, tensors, "ir")
                with pytest.raises(error.error_type):
                    compiled(*tensors)
                    pytest.fail(f"{info.full_name} did not raise {error.error_regex}\n{compiled}")
                planned_for.add(info.name)
    assert {"gather", "scatter", "scatter_add"} <= planned_for


# Rules that no sample of op_db reaches, each with a call on a tensor of shape [2, 4, 6].
CALLS = {
    aten.add.Scalar: lambda op, x: op(x, 3, 2),
    aten.sub.Scalar: lambda op, x: op(x, 3, 2),
    aten.mul.Scalar: lambda op, x: op(x, 0.1),
    aten.div.Scalar_mode: lambda op, x: op(x, 3, rounding_mode=None),
    aten.clamp.default: lambda op, x: op(x, 1, 2.5),
    aten.clamp_max.default: lambda op, x: op(x, 2),
    aten.empty.memory_format: lambda op, x: op((2, 6)).slice_scatter(x[:, 0].float()),
    aten.empty_like.default: lambda op, x: op(x).slice_scatter(x),
    aten.new_empty.default: lambda op, x: op(x, (2, 6)).slice_scatter(x[:, 0]),
    aten.zero.default: lambda op, x: op(x),
    aten.fill.Tensor: lambda op, x: op(x, x[1, 1, 1]),
    aten.copy.default: lambda op, x: x.slice_scatter(op(x[..., :3], x[0, :, 3:]), 2, 0, 3),
    aten.alias.default: lambda op, x: op(x).clone(),
    aten.slice_backward.default: lambda op, x: op(x, (2, 4, 12), 2, 1, 12, 2),
    aten.select_backward.default: lambda op, x: op(x, (2, 3, 4, 6), 1, -1),
    aten.scatter.value: lambda op, x: op(x, 2, torch.arange(16).view(2, 4, 2) % 5, 1),
    aten.convolution.default: lambda op, x: op(
        x.float(), x[..., :1].float(), x[0, :2, 0].float(), [1], [0], [1], False, [0], 1
    ),
}


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_rule_without_samples(op):
    info = SimpleNamespace(name=str(op), op=partial(CALLS[op], op))
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        x = torch.testing.make_tensor(2, 4, 6, dtype=dtype, device="cpu")
        assert outcome(info, SampleInput(x), "ir") == "kernels"


SCALED = {
    "add": lambda x, s: x + s,
    "subtract from": lambda x, s: s - x,
    "multiply": lambda x, s: x * s,
    "multiply by": lambda x, s: s * x,
    "divide": lambda x, s: x / s,
    "divide by": lambda x, s: s / x,
    "compare": lambda x, s: x > s,
    "clamp": lambda x, s: x.clamp(min=s),
    "where": lambda x, s: torch.where(x > 0, x, s),
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", [*SCALED, "power"])
def test_half_precision_rounds_as_eager_does(name, dtype):
    """Bit for bit. Eager rounds some scalars to half precision first, and leaves others alone."""
    special = torch.tensor([0.1, -0.0, torch.inf, -torch.inf, torch.nan, 0, 300, 1001])
    tensors = [torch.cat([special, 3 * torch.randn(1016)]).to(dtype)]
    if name == "power":
        fn = lambda x: [x**exponent for exponent in (1, 2, 3, 0.5, -0.5, -1, -2)]  # noqa: E731
    else:
        tensors += [torch.tensor(0.1), torch.tensor(1001), torch.tensor([2051])]
        fn = lambda x, *given: [SCALED[name](x, s) for s in (0.1, 1001, *given)]  # noqa: E731
    compiled = planned(capture(fn, tensors), tensors, "ir")
    assert not compiled.fallbacks
    assert not difference(compiled(*tensors), fn(*tensors), exact=True)
