"""The launch path for Neuron devices, with the simulator standing in for the SDK."""

import inspect
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from accel_backend.errors import BuildError
from accel_backend.nki import SimulationError, sdk, simulated
from accel_backend.nki.simulator.launch import Kernel
from accel_backend.options import Options
from accel_backend.runtime import Runtimes
from benchmarks import neuron
from tests.nki.kernels import explain, whole


class NeuronDevice(str):
    type = "neuron"


def best(x):
    return (x.T * 2).topk(3)


def assert_is_best(results, x):
    floats_first = sorted(results, key=lambda result: not result.is_floating_point())
    torch.testing.assert_close(floats_first, list(best(x)))


def program_of(fn, *args):
    (kernel,) = explain(fn, *args).kernels
    return kernel._launch.program


@pytest.fixture(params=[torch.device("xla"), NeuronDevice("neuron")], ids=str)
def runtime(request):
    return Runtimes(Options())[request.param]


@pytest.fixture
def launches(monkeypatch):
    """Stands in for the SDK, whose kernels take torch tensors and are parsed from their files."""
    seen, simulate = [], Kernel.__call__

    def call(kernel, *args):
        tensors = [x for x in args if torch.is_tensor(x)]
        assert "nisa.dma_copy" in inspect.getsource(kernel.function)
        assert all(x.is_contiguous() and x.dtype != torch.int64 for x in tensors)
        seen.append(kernel.cores)
        arrays = simulate(kernel, *(x.numpy() for x in tensors), *args[len(tensors) :])
        return tuple(map(torch.from_numpy, arrays))

    monkeypatch.setattr(Kernel, "__call__", call)
    monkeypatch.setattr(sdk, "what_to_install", lambda device_type: None)
    with simulated():
        yield seen


@pytest.mark.parametrize(
    ("chip", "setting", "cores"), [("trn2", None, 2), ("trn2", "1", 1), ("trn1", None, 1)]
)
def test_launch(runtime, launches, monkeypatch, chip, setting, cores):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", chip)
    monkeypatch.delenv("NEURON_LOGICAL_NC_CONFIG", raising=False)
    if setting:
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", setting)
    x = torch.randn(300, 20).T
    (launch,) = runtime.load([program_of(best, x)])
    assert_is_best(launch(x), x)
    assert launches == [cores]


@pytest.mark.parametrize("kind", [RuntimeError, IndexError, AssertionError])
def test_only_the_first_launch_can_fail_to_build(runtime, launches, kind):
    x = torch.randn(30, 20).T
    program = program_of(best, x)
    (launch,) = runtime.load([program])
    rejection = mock.patch.object(Kernel, "__call__", side_effect=kind("no such instruction"))
    with rejection, pytest.raises(BuildError, match="no such instruction") as raised:
        launch(x)
    assert raised.value.kernel == program.name
    assert_is_best(launch(x), x)
    with rejection, pytest.raises(kind) as raised:
        launch(x)
    assert raised.type is kind


def test_a_bad_index_fails_on_the_chip_and_the_host_reads_nothing(runtime, launches):
    table, rows = whole(50, 16), torch.tensor([3, 49, 0], dtype=torch.int32)
    program = program_of(lambda table, rows: table[rows].amax(1), table, rows)
    (launch,) = runtime.load([program])
    inputs = [table if x.dtype == table.dtype else rows for x in program.kernel.inputs]
    with mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError):
        results = launch(*inputs)
    torch.testing.assert_close(results, [table[rows].amax(1)])
    rows[1] = 50
    with pytest.raises(SimulationError, match="dma_copy"):
        launch(*inputs)


def test_a_missing_sdk_says_what_to_install(runtime):
    program = program_of(best, whole(5, 4))
    placeholders = {name: SimpleNamespace() for name in ("nki", "neuronxcc", "torch_neuronx")}
    with mock.patch.dict(sys.modules, placeholders), pytest.raises(BuildError) as raised:
        runtime.load([program])
    assert "nki, neuronx-cc, torch-neuronx" in str(raised.value)
    assert "pip install 'accel-backend[neuron]'" in str(raised.value)


@pytest.mark.parametrize(
    ("versions", "is_complete"),
    [
        ({"neuronx-cc": "2.27.5334.0", "torch-neuronx": "2.9.0.2.15.32035"}, True),
        ({"neuronx-cc": "2.27.5334.0", "libtorch-neuronx-lite": "2.12.0.1.0.1284"}, True),
        ({"neuronx-cc": "2.0.404830", "torch-neuronx": "2.9.0"}, True),
        ({"neuronx-cc": "2.27.5334.0", "libtorch-neuronx-lite": "0.0.1"}, False),
        ({"neuronx-cc": "1.0.post1", "torch-neuronx": "1.0"}, False),
    ],
)
def test_awss_releases_are_told_from_placeholders(versions, is_complete, tmp_path, monkeypatch):
    for name, version in versions.items():
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with simulated():
        assert (sdk.what_to_install("neuron") is None) == is_complete


def test_a_standalone_module_needs_only_nki(nki_runtime, tmp_path):
    x = torch.randperm(120).view(20, 6).bfloat16()
    source = Runtimes(Options(target="nki"))[x.device].standalone(program_of(best, x))
    assert "accel" not in source and "lowering" not in source
    (tmp_path / "kernel.py").write_text(source)
    assert_is_best(runpy.run_path(tmp_path / "kernel.py")["launch"](x), x)


def test_the_command_for_a_trn_instance_checks_and_times(capsys):
    assert neuron.main(["run", "moe_gate", "--device", "cpu", "--scale", "0.002"]) == 0
    assert capsys.readouterr().out.split()[-5:-3] == ["moe_gate", "right"]


def test_that_command_notices_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn, **_: lambda x: fn(x) + 1)
    assert neuron.main(["run", "amax_all", "--device", "cpu", "--scale", "0.001"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_that_command_outlives_eagers_failure(capsys, monkeypatch):
    def only_on_the_host(x):
        calls.append(x)
        if len(calls) > 1:
            raise RuntimeError("the compiler refuses sort")
        return x

    calls, workload = [], SimpleNamespace(build=lambda scale: (only_on_the_host, [torch.ones(4)]))
    monkeypatch.setitem(neuron.WORKLOADS, "amax_all", workload)
    monkeypatch.setattr(torch, "compile", lambda fn, **_: torch.clone)
    monkeypatch.setattr(neuron, "estimated_seconds", lambda *_, **__: 0.0)
    assert neuron.main(["run", "amax_all", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert out.split()[-4::3] == ["right", "fails"] and "refuses sort" in err
