"""The option `frozen`: what is computed once, and all that must not change because of it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel_backend.errors import BuildError
from accel_backend.frontend import supply
from accel_backend.runtime import folding
from tests.harness import running_on, traced


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


class Search(nn.Module):
    def __init__(self):
        super().__init__()
        self.corpus = nn.Parameter(torch.randn(40, 16), requires_grad=False)
        self.register_buffer("bias", torch.rand(40))

    def forward(self, queries):
        return F.linear(queries, F.normalize(self.corpus), self.bias.log()).amax(-1)


@pytest.fixture
def compiled():
    """Compiles with the option, for the IR interpreter unless told otherwise."""
    with running_on("ir") as options:
        yield lambda fn, **more: torch.compile(
            fn, backend="accel", options=options | {"frozen": True}, **more
        )


def ops_of_a_call(trace, function, *args):
    trace.ran.clear()
    result = function(*args)
    return result, {op for launch in trace.ran for op in launch.ops}


def test_what_follows_from_weights_is_computed_once_for_each_module(compiled):
    modules, x = [Search(), Search()], torch.randn(5, 16)
    function = compiled(lambda module, x: module(x))
    with traced() as trace:
        for is_first in (True, False):
            for module in modules:
                result, ops = ops_of_a_call(trace, function, module, x)
                close(result, module(x))
                assert "aten.amax" in ops
                assert ("aten.log" in ops, "aten.div" in ops) == (is_first, is_first)
    assert len(trace.plans) == 1


def test_weights_that_are_loaded_or_replaced_are_seen(compiled):
    module, x = Search(), torch.randn(5, 16)
    function = compiled(module)
    for change in (
        lambda: None,
        lambda: module.load_state_dict(Search().state_dict()),
        lambda: setattr(module.corpus, "data", torch.randn(40, 16)),
        lambda: setattr(module, "bias", torch.rand(40)),
    ):
        change()
        close(function(x), module(x))


def test_plans_share_what_is_kept_and_it_ends_with_the_weights(compiled):
    gc.collect()
    before, module = len(folding._launched), Search()
    function = compiled(lambda module, x: module(x), dynamic=False)
    function(module, torch.randn(5, 16))
    kept = len(folding._launched)
    function(module, torch.randn(6, 16))
    assert len(folding._launched) == kept > before
    other = Search()  # which tracing has not seen, and so does not hold
    function(other, torch.randn(5, 16))
    watched = weakref.ref(other.corpus)
    del other
    assert watched() is None and len(folding._launched) == kept


def test_results_written_buffers_and_other_tensors_are_not_frozen(compiled):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.rand(8))
            self.register_buffer("count", torch.ones(8))
            self.cache = torch.rand(8)
            torch._dynamo.mark_static_address(self.cache)

        def forward(self, x):
            self.count += 1
            mixed = x * self.count.log() * self.cache.exp()
            return mixed, self.table.exp()[2:], *self.table.sort()

    module, x = Stateful(), torch.randn(3, 8)
    twin, function = copy.deepcopy(module), compiled(module)
    for _ in range(3):
        results = function(x)
        close(results, twin(x))
        for each in (*results, module.cache, twin.cache):
            each.numpy()[...] += 1  # which torch cannot notice


def test_random_numbers_are_drawn_at_every_call(compiled):
    module, x = Search(), torch.randn(5, 16)
    function = compiled(lambda x: x @ F.dropout(module.corpus).T)
    assert not function(x).equal(function(x))


def test_widened_weights_are_not_kept(compiled):
    module = nn.Module()
    module.register_buffer("codes", torch.randint(-9, 9, (40, 16), dtype=torch.int8))
    function, x = compiled(lambda x: F.linear(x, module.codes.float())), torch.randn(5, 16)
    with traced() as trace:
        close(function(x), F.linear(x, module.codes.float()))
    assert len(trace.ran) == 1


def test_nor_are_those_that_eager_needs_widened(compiled):
    module = nn.Module()
    module.register_buffer("codes", torch.randint(-9, 9, (256, 256, 3, 3), dtype=torch.int8))
    function, x = compiled(lambda x: F.conv2d(x, module.codes.float())), torch.randn(1, 256, 3, 3)
    with traced() as trace:
        assert all("aten._to_copy" in ops_of_a_call(trace, function, x)[1] for _ in range(2))


def test_a_kernel_that_is_rejected_while_folding_leaves_the_call_to_eager(compiled, monkeypatch):
    def rejected(*_):
        raise BuildError("planted in folding")

    monkeypatch.setattr(supply, "load_kernels", lambda plan: dict.fromkeys(plan.launches, rejected))
    module, x = Search(), torch.randn(5, 16)
    with pytest.warns(UserWarning, match="planted in folding"):
        close(compiled(module)(x), module(x))


def test_gradients_and_weights_that_are_trained(compiled):
    module = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)), Search())
    twin, function = copy.deepcopy(module), compiled(module)
    for _ in range(3):
        x = torch.randn(5, 16)
        for model, forward in ((module, function), (twin, twin)):
            forward(x).sum().backward()
            for each in model[0].parameters():
                each.data -= 0.1 * each.grad
        close([*module.parameters()], [*twin.parameters()])


def test_a_saved_function_folds_the_weights_that_it_is_given(tmp_path):
    def fn(module, x):
        return module(x)

    x, path = torch.randn(5, 16), str(tmp_path / "search.bin")
    function = torch.compile(fn, backend="accel", fullgraph=True, options={"frozen": True})
    function.aot_compile(((Search(), x), {})).save_compiled_function(path)
    with open(path, "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    modules, before = [Search(), Search()], len(folding._launched)
    for module in modules * 2:
        close(loaded(module, x), module(x))
    assert len(folding._launched) > before
