"""Saved functions and cached plans, one case at a time. test_deployment.py has new processes."""

import io
import logging
import pickletools
import platform
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from accel_backend.frontend import progress, supply
from accel_backend.runtime import cache
from accel_backend.runtime.cpu import CpuRuntime, processor
from accel_backend.storage import codec, plan_cache, saved, trace_key
from accel_backend.storage.fingerprints import fingerprint
from accel_backend.storage.saved import SavedFunction
from tests.direct import capture, planned
from tests.usage.samples.make import SOURCE

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="it cannot save functions")
SAMPLE = (Path(__file__).parent / "samples/format1.bin").read_bytes()
SAMPLE_TORCH, SAMPLE_PYTHON = "2.14.1+cu130", "3.11.7"


def accels_part(file):
    values = (value for _, value, _ in pickletools.genops(file))
    return next(each for each in values if isinstance(each, bytes) and each.startswith(b"accel"))


def kernels_of(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("fused")]


@torch._dynamo.config.patch(enable_aot_compile=True)
def to_file(fn, *args, **settings):
    function = torch.compile(fn, backend="accel", fullgraph=True, **settings)
    with tempfile.TemporaryDirectory() as folder:
        function.aot_compile((args, {})).save_compiled_function(f"{folder}/file")
        return Path(folder, "file").read_bytes()


def from_file(file):
    return torch.compiler.load_compiled_function(io.BytesIO(file))


@pytest.fixture
def remove_compiler(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("CC", str(tmp_path / "missing"))


def test_the_sample_of_format_1_runs_or_says_why_not(remove_compiler):
    remove_compiler()
    exec(SOURCE, names := {})
    x, mask = torch.rand(11, 32), torch.rand(32) > 0.5
    features = processor.features(processor.host_instructions())
    if torch.__version__ != SAMPLE_TORCH or not {"Linux on x86_64", "AVX2"} <= set(features):
        cause = "AVX2" if torch.__version__ == SAMPLE_TORCH else f"needs torch {SAMPLE_TORCH[:4]}"
        with pytest.raises(RuntimeError, match=cause):
            SavedFunction.deserialize_compile_artifacts(accels_part(SAMPLE))
        return
    if platform.python_version() == SAMPLE_PYTHON:
        function = from_file(SAMPLE)
    else:  # torch's part is bytecode
        inner = SavedFunction.deserialize_compile_artifacts(accels_part(SAMPLE))
        function = lambda x, mask: inner(len(x), x, mask)[0]  # noqa: E731
    assert function(x, mask).equal(names["best"](x, mask))
    assert kernels_of(lambda: function(x, mask))


# Older releases cannot load their own guards on `torch.cond`.
cond = torch.cond if torch.__version__ >= "2.14" else lambda p, a, b: torch.where(p, a(), b())


def training_step(x, weight, steps):
    steps.add_(1)
    scaled = cond(x.sum() > 0, lambda: x * 2, lambda: x * torch.inf)
    return (scaled @ weight).amax(-1), x[:, 1:]


@pytest.fixture(scope="module")
def file():
    torch._dynamo.reset()
    return to_file(training_step, *step_inputs())


def step_inputs():
    return torch.ones(3, 8), torch.linspace(0, 1, 40).view(8, 5).requires_grad_(), torch.zeros(())


def test_a_saved_function_keeps_gradients_writes_views_and_branches(file, remove_compiler):
    def outcome(function):
        x, weight, steps = step_inputs()
        best, view = function(x, weight, steps)
        best.sum().backward()
        return best, weight.grad, steps, view.data_ptr() - x.data_ptr()

    remove_compiler()
    function = from_file(file)
    torch.testing.assert_close(outcome(function), outcome(training_step))
    kernels = kernels_of(lambda: outcome(function))
    assert len(kernels) >= 2
    assert cond is not torch.cond or "fused_mul" in kernels  # the branch


def test_a_saved_function_guards_global_settings_but_not_threads(file):
    function, threads = from_file(file), torch.get_num_threads()
    with torch.no_grad(), pytest.raises(RuntimeError, match="grad_mode"):
        function(*step_inputs())
    torch.set_num_threads(threads + 1)
    try:
        torch.testing.assert_close(function(*step_inputs()), training_step(*step_inputs()))
    finally:
        torch.set_num_threads(threads)


def test_a_damaged_file_is_refused(file):
    start, length = file.index(accels_part(file)), len(accels_part(file))
    for place in (0, 40, 200, length // 2, length - 1):
        damaged = bytearray(file)
        damaged[start + place] ^= 1
        with pytest.raises(RuntimeError, match="damaged"):
            from_file(bytes(damaged))
    guards = file.index(b"GuardsState")
    with pytest.raises(RuntimeError, match="damaged: its bytecode or its guards"):
        from_file(file[:guards] + b"g" + file[guards + 1 :])
    with pytest.raises(Exception, match="truncated"):
        from_file(file[: start + length // 2])


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (saved, "FORMAT", 0, "has format 1, and this release reads format 0"),
        (torch, "__version__", "2.0.0", r"needs torch 2\..*; here is 2.0.0"),
        (CpuRuntime, "features", lambda _: ("RVV",), "cpu kernels need .*; here is RVV"),
        (torch, "empty", mock.Mock(side_effect=RuntimeError), "needs the device cpu"),
    ],
)
def test_a_file_for_something_else_names_the_cause(file, owner, name, value, message):
    with mock.patch.object(owner, name, value), pytest.raises(RuntimeError, match=message):
        from_file(file)


def test_a_missing_operator_is_named():
    with pytest.raises(codec.Unreadable, match=r"nowhere\.op\.default: import what defines it"):
        codec.loads('[[], {"operator": "nowhere.op.default"}]')


def test_saving_without_a_compiler_is_an_error(remove_compiler, new_function, empty_cache):
    remove_compiler()
    with pytest.raises(RuntimeError, match=r"cannot save this function.*C compiler"):
        to_file(new_function(), torch.ones(3, 4))


def test_outside_its_bands_a_plan_serves_until_there_is_a_compiler(remove_compiler, monkeypatch):
    monkeypatch.setattr("accel_backend.storage.coverage.MOST_PLANS", 1)
    x, large = torch.randn(20, 5), torch.randn(5000, 5)
    torch._dynamo.mark_dynamic(x, 0)
    file = to_file(lambda x: x.amax(0), x)
    for plans in (1, 0):
        function = from_file(file)
        with mock.patch.object(supply, "make_plan", wraps=supply.make_plan) as make_plan:
            assert function(large).equal(large.amax(0))
        assert kernels_of(lambda function=function: function(large))
        assert make_plan.call_count == plans
        remove_compiler()


def test_a_plan_is_plain_data():
    def fn(x, rows):
        ends = x[rows].sort().values[:, -2:].lgamma()
        return [ends.masked_fill(ends > 0, -torch.inf).double().sum(1), x.new_zeros(len(x) // 2)]

    tensors = torch.randn(7, 300), torch.tensor([1, 0, 4])
    plan = planned(capture(fn, tensors, dynamic=True), tensors, "loops").plan
    graph = codec.loads(codec.dumps(plan.graph))
    again = codec.loads(codec.dumps(plan), graph=graph)
    assert plan.launches and plan.domain.symbols and again.domain == plan.domain
    assert repr(again) == repr(plan) and repr(graph) == repr(plan.graph)


@pytest.fixture
def start(empty_cache, tmp_path, monkeypatch):
    """Compiles and calls as a new process would, and says what it had to do."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))

    def run(fn, *args):
        torch._dynamo.reset()
        hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        with mock.patch.object(supply, "make_plan", wraps=supply.make_plan) as make_plan:
            result = torch.compile(fn, backend="accel", options={"strict": True})(*args)
        is_traced = hits == torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        return result, is_traced, make_plan.called

    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield run


def test_stale_and_damaged_plans_are_made_again(start, new_function, monkeypatch):
    fn, x = new_function(), torch.randn(4, 50)
    assert start(fn, x)[1:] == (True, True)
    assert start(fn, x)[1:] == (False, False)
    (entry,) = (each for each in cache.entries() if each.suffix == ".plan")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert start(fn, x)[1:] == (False, True)
    for module in (plan_cache, trace_key):
        monkeypatch.setattr(module, "own_source", lambda: "another release")
    assert start(fn, x)[1:] == (True, True)
    assert start(fn, x)[0].equal(fn(x))


def test_kernels_with_one_source_keep_their_own_shapes(start):
    def fn(x):
        return x.amax(0), x.amax(0, keepdim=True)

    x = torch.randn(12, 5)
    for is_planned in (True, False):
        results, _, was_planned = start(fn, x)
        torch.testing.assert_close(results, fn(x))
        assert was_planned == is_planned


def test_a_float_that_tracing_made_a_constant_is_not_kept(start):
    def fn(x, floor):
        return x.clamp(min=floor) * floor

    function, x = torch.compile(fn, backend="accel"), torch.randn(3, 40)
    for floor in (0.1, 0.2, 0.3):
        assert function(x, floor).equal(fn(x, floor))


def test_inputs_that_share_memory_get_a_graph_of_their_own(start):
    def fn(a, b):
        return a.add_(1) + b

    assert start(fn, torch.zeros(4), torch.zeros(4))[0].tolist() == [1] * 4
    both = torch.zeros(4)
    assert start(fn, both[:], both[:])[0].tolist() == [2] * 4


def test_a_cache_that_can_only_be_read_still_serves(start, new_function, remove_compiler):
    fn, x = new_function(), torch.randn(4, 50)
    start(fn, x)
    remove_compiler()
    with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError("read-only")):
        assert start(fn, x)[1:] == (False, False)


def defined(source, **names):
    exec(source, names)
    return names["rule"]


def test_a_rules_fingerprint_follows_all_that_it_reaches():
    def settings(**values):
        vars(module := types.ModuleType("settings")).update(values)
        return module

    def rules():
        return [
            defined("def rule(x): return x * 2"),
            defined("def rule(x): return x + 2"),
            *(defined("def rule(x): return x * n", n=n) for n in (2, 2.0, 3)),
            *(defined(f"def rule(x): return f(x)\ndef f(x, n={n}): return x * n") for n in (2, 3)),
            *(defined("def rule(x): return x * m.n", m=settings(n=n)) for n in (2, 3)),
            *((lambda by: lambda x: torch.mul(x, by))(n) for n in (2, 3)),
        ]

    assert [*map(fingerprint, rules())] == [*map(fingerprint, rules())]
    assert len({*map(fingerprint, rules())}) == len(rules())
    for unknown in (torch.ones(1), types.SimpleNamespace(), sys.stdout):
        with pytest.raises(codec.Unstorable):
            fingerprint(defined("def rule(x): return x * n", n=unknown))
    for outside in ("os.environ['N']", "os.getenv('N')", "open('n').read()"):
        with pytest.raises(codec.Unstorable):
            fingerprint(defined(f"import os\ndef rule(x): return x * float({outside})"))


def test_a_long_build_says_what_it_is_doing(use_compiler, new_function, monkeypatch, caplog):
    use_compiler("sleep 0.1")
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    with caplog.at_level(logging.WARNING):
        torch.compile(new_function(), backend="accel")(torch.randn(4, 50))
    assert "accel is still building 1 kernel," in caplog.text


def test_equal_layers_are_planned_once():
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight).softmax(-1)
        return [x]

    tensors = [torch.randn(16, 16) for _ in range(13)]
    compiled = planned(capture(layers, tensors), tensors, "ir")
    launches = compiled.plan.launches
    assert len(launches) >= 6 and len({launch.program for launch in launches}) <= len(launches) // 3
    torch.testing.assert_close(compiled(*tensors), layers(*tensors))


def test_a_saved_function_refuses_to_write_what_it_also_reads():
    def shift(cache, new):
        cache[1:101] = new * 2

    function = from_file(to_file(shift, torch.zeros(200, 100), torch.ones(100, 100)))
    memory = torch.ones(300, 100)
    with pytest.raises(RuntimeError, match="overlaps another"):
        function(memory[:200], memory[:100])
    assert memory.sum() == 300 * 100
    assert kernels_of(lambda: function(memory[:200], memory[200:]))
    assert memory.sum() == 400 * 100
